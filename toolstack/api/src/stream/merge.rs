//! Makes one content of a whole volume's stream and the differences that follow it, in one pass
//! over each. It trusts none of them.

use std::io::{self, Read};

use super::blocks::{Fingerprint, MAX_RUN};
use super::decoder::{Decoder, Extent, expect_end};
use super::format::Summary;
use crate::extents::Piece;

/// Returns the pieces of the last content that may be other than zeros. It ends without an error
/// only if each stream was whole, and if together they give the content that the last one names.
pub struct Merge<R> {
    /// The oldest comes first. Each has a name for its errors.
    layers: Vec<(String, Decoder<R>)>,
    size: u64,
    position: u64,
    fingerprint: Fingerprint,
    expected: Option<Summary>,
}

fn about(name: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{name}: {error}"))
}

impl<R: Read> Merge<R> {
    pub fn new(streams: impl IntoIterator<Item = (String, R)>) -> io::Result<Self> {
        let open = |(name, stream): (String, R)| match Decoder::new(stream) {
            Ok(decoder) => Ok((name, decoder)),
            Err(error) => Err(about(&name, error)),
        };
        let layers: Vec<_> = streams.into_iter().map(open).collect::<io::Result<_>>()?;
        let size = layers.last().map_or(0, |(_, last)| last.header().size);
        Ok(Self { layers, size, position: 0, fingerprint: Fingerprint::default(), expected: None })
    }

    /// Also refuses streams that are sound, and lead to another content.
    pub fn expecting(self, content: Summary) -> Self {
        Self { expected: Some(content), ..self }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn piece(&mut self) -> io::Result<Option<Piece>> {
        // The next bytes of a layer that is at zeros come no sooner than their end.
        let next_bytes = |(_, layer): &(String, Decoder<R>)| {
            layer.current().map(|it| if it.bytes.is_some() { it.range.start } else { it.range.end })
        };
        let first = self.layers.iter().filter_map(next_bytes).min();
        let start = first.unwrap_or(self.size).max(self.position);
        if start >= self.size {
            return self.check().map(|()| None);
        }
        let end = self.size.min(start + MAX_RUN as u64);
        let mut piece = vec![0; (end - start) as usize];
        for (name, layer) in &mut self.layers {
            while let Some(Extent { range, bytes }) = layer.current() {
                let (from, to) = (range.start.max(start), range.end.min(end));
                if from < to {
                    let place = &mut piece[(from - start) as usize..(to - start) as usize];
                    let skipped = (from - range.start) as usize;
                    match bytes {
                        Some(bytes) => place.copy_from_slice(&bytes[skipped..][..place.len()]),
                        None => place.fill(0),
                    }
                }
                if range.end > end {
                    break;
                }
                layer.extent().map_err(|error| about(name, error))?;
            }
        }
        self.position = end;
        self.fingerprint = self.fingerprint + Fingerprint::of(start, &piece);
        Ok(Some((start, piece)))
    }

    fn check(&mut self) -> io::Result<()> {
        let merged = Summary { size_bytes: self.size, fingerprint: self.fingerprint };
        let (mut before, count) = (None, self.layers.len());
        for (number, (name, mut layer)) in (1..).zip(self.layers.drain(..)) {
            let content = layer.finish().map_err(|error| about(&name, error))?;
            let is_right = content == merged && self.expected.is_none_or(|it| it == content);
            if layer.header().base != before.replace(content) || number == count && !is_right {
                return Err(about(
                    &name,
                    io::Error::other("it does not belong to the other files"),
                ));
            }
            expect_end(layer.into_inner()).map_err(|error| about(&name, error))?;
        }
        Ok(())
    }
}

impl<R: Read> Iterator for Merge<R> {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.piece().transpose()
    }
}
