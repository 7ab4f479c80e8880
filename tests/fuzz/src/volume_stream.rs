//! A volume stream that a client sends. Its extents come in order, and within the size that it states.

use xoar_api::stream::{BLOCK, Decoder, Encoder, Fingerprint, Header, Summary};

pub fn extents(input: &[u8]) {
    let Ok(mut stream) = Decoder::new(input) else { return };
    let (size, mut end) = (stream.header().size, 0);
    while let Ok(Some(extent)) = stream.extent() {
        let range = extent.range;
        assert!(range.start >= end && range.start % BLOCK as u64 == 0 && range.end <= size);
        assert!(extent.bytes.is_none_or(|bytes| bytes.len() as u64 == range.end - range.start));
        end = range.end;
    }
}

/// One is a whole volume, and the other a difference with zeros and bytes.
pub fn seeds() -> Vec<Vec<u8>> {
    let (old, new) = ([1; BLOCK], [&[0; BLOCK][..], b"end"].concat());
    let base = Summary { size_bytes: BLOCK as u64, fingerprint: Fingerprint::of(0, &old) };
    let encode = |(base, old): (Option<Summary>, &[u8])| {
        let mut encoder = Encoder::new(Header { size: new.len() as u64, base });
        encoder.change(0, old, &new);
        encoder.finish().0
    };
    [(None, &[][..]), (Some(base), &old)].map(encode).into()
}
