//! The format of the volume that holds a Toolstack's stored guests and revocations.
//!
//! The volume is two halves with the same content: `xoarkept`, the version and the JSON's length as
//! little-endian 32-bit numbers, the JSON's SHA-256, and the JSON. They are written one after the
//! other, so a power cut leaves one whole. BlkBack is trusted to store them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ring::digest::{SHA256, digest};
use xoar_api::MAX_STORED_BYTES;

use super::Kept;
use crate::error::{Result, refusal};

pub const BYTES: u64 = 2 * HALF;
const HALF: u64 = 2 << 20;
const MAGIC: &[u8; 8] = b"xoarkept";
const VERSION: u32 = 2;
const HEADER: usize = 48;
const _: () = assert!(HEADER + MAX_STORED_BYTES <= HALF as usize);

enum Half {
    Whole(Kept),
    Blank,
    Torn,
    Foreign,
}

pub struct KeptFile {
    file: File,
    /// Where the half starts that is known to be whole. It is written last.
    whole: u64,
}

impl KeptFile {
    pub fn open(file: File) -> Result<(Self, Kept)> {
        let (whole, kept) = match (read(&file, 0)?, read(&file, HALF)?) {
            (Half::Whole(kept), _) => (0, kept),
            (_, Half::Whole(kept)) => (HALF, kept),
            (Half::Blank, Half::Blank | Half::Torn) => (0, Kept::default()),
            _ => return Err(refusal!(Internal, "it is damaged, or holds other data")),
        };
        Ok((Self { file, whole }, kept))
    }

    pub fn save(&mut self, kept: &Kept) -> Result<()> {
        let json = crate::json::json(kept);
        if json.len() > MAX_STORED_BYTES {
            let limit = MAX_STORED_BYTES >> 10;
            return Err(refusal!(Exhausted, "stored guests may take {limit} KiB; forget some"));
        }
        let (length, hash) = ((json.len() as u32).to_le_bytes(), digest(&SHA256, &json));
        let half = [MAGIC, &VERSION.to_le_bytes()[..], &length, hash.as_ref(), &json].concat();
        for start in [HALF - self.whole, self.whole] {
            self.file.write_all_at(&half, start)?;
            self.file.sync_data()?;
            self.whole = start;
        }
        Ok(())
    }
}

fn read(file: &File, start: u64) -> Result<Half> {
    let mut header = [0; HEADER];
    file.read_exact_at(&mut header, start)?;
    let number = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| header[at + index]));
    let (version, length) = (number(8), number(12) as usize);
    if !header.starts_with(MAGIC) {
        return Ok(if header == [0; HEADER] { Half::Blank } else { Half::Foreign });
    }
    if version > VERSION {
        return Err(refusal!(
            Unsupported,
            "it has format {version} and this Toolstack reads {VERSION}; boot a newer image"
        ));
    }
    let mut json = vec![0; length.min(MAX_STORED_BYTES)];
    file.read_exact_at(&mut json, start + HEADER as u64)?;
    let is_whole = digest(&SHA256, &json).as_ref() == &header[16..];
    let mut kept: Option<Kept> = serde_json::from_slice(&json).ok().filter(|_| is_whole);
    // Format 1 has no header for its list of revocations, which is whole.
    if let (1, Some(kept)) = (version, &mut kept) {
        kept.list = Some(Default::default());
    }
    Ok(kept.map_or(Half::Torn, Half::Whole))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first half of a volume in format 1.
    const SAMPLE: &[u8] = include_bytes!("../../samples/kept-1.bin");
    const SAMPLE_2: &[u8] = include_bytes!("../../samples/kept-2.bin");

    fn volume(halves: [&[u8]; 2]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(BYTES).unwrap();
        file.write_all_at(halves[0], 0).unwrap();
        file.write_all_at(halves[1], HALF).unwrap();
        file
    }

    fn guests(halves: [&[u8]; 2]) -> std::result::Result<usize, String> {
        KeptFile::open(volume(halves)).map(|(_, kept)| kept.guests.len()).map_err(|e| e.to_string())
    }

    #[test]
    fn the_samples_open_whole_and_the_newest_is_what_is_written() {
        let [old, new] = [SAMPLE, SAMPLE_2].map(|it| KeptFile::open(volume([it, b""])).unwrap().1);
        for kept in [&old, &new] {
            let web = &kept.guests["web"];
            assert!(web.autostart && web.order == 7 && web.overrides == ["memory=64"]);
            assert!(web.config.contains("kernel = 'vmlinuz'") && kept.revoked.len() == 1);
            assert!(kept.list.is_some());
        }

        let (mut fresh, blank) = KeptFile::open(volume([b"", b""])).unwrap();
        assert!(blank.list.is_none());
        fresh.save(&new).unwrap();
        for start in [0, HALF] {
            let mut written = vec![0; SAMPLE_2.len()];
            fresh.file.read_exact_at(&mut written, start).unwrap();
            assert_eq!(written, SAMPLE_2);
        }
    }

    #[test]
    fn a_torn_half_gives_way_to_the_other_and_is_written_first() {
        let torn = &SAMPLE[..SAMPLE.len() - 1];
        assert_eq!(guests([torn, SAMPLE]), Ok(1));
        assert_eq!(guests([SAMPLE, torn]), Ok(1));
        assert_eq!(guests([b"", torn]), Ok(0));
        assert_eq!(KeptFile::open(volume([torn, SAMPLE])).unwrap().0.whole, HALF);
    }

    #[test]
    fn a_newer_format_and_other_data_are_refused() {
        let newer = [&SAMPLE[..8], &[3], &SAMPLE[9..]].concat();
        assert!(guests([SAMPLE, &newer]).unwrap_err().contains("has format 3"));
        assert!(guests([b"", b"a tenant's disk"]).unwrap_err().contains("other data"));
    }
}
