//! A volume's content without its zeros, as it travels with `extents=true`. It is checked by
//! SHA-256, and so is slower than a [volume stream](crate::stream).
//!
//! The stream is the volume's size, then extents, then the SHA-256 of all that. An extent is its
//! offset, its length and its bytes. They ascend, and whatever lies between them is zeros. An empty
//! one only shows progress; the one at the volume's size is the last. Numbers are 64-bit big-endian.

use std::collections::VecDeque;
use std::io::{self, Read};

use ring::digest::{Context, SHA256};

/// The most bytes in one extent.
pub const MAX_EXTENT: usize = 256 << 10;
const CHECKSUM_BYTES: usize = ring::digest::SHA256_OUTPUT_LEN;
/// Zeros are looked for in blocks of this size.
const BLOCK: usize = 4 << 10;
/// So many zeros are worth an empty extent, which keeps the connection from seeming idle.
const LONG_GAP: u64 = 16 << 20;

/// An offset and the bytes there.
pub type Piece = (u64, Vec<u8>);

/// Cuts `source` into pieces.
pub fn pieces(mut source: impl Read) -> impl Iterator<Item = io::Result<Piece>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let (start, mut bytes) = (offset, Vec::with_capacity(MAX_EXTENT));
        let read = source.by_ref().take(MAX_EXTENT as u64).read_to_end(&mut bytes);
        offset += bytes.len() as u64;
        read.map(|count| (count > 0).then_some((start, bytes))).transpose()
    })
}

/// The parts of a piece that are not zeros.
pub fn nonzero(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let is_zero = |block: &&[u8]| **block == [0; BLOCK][..block.len()];
    let mut end = 0;
    std::iter::from_fn(move || {
        let start =
            end + bytes[end..].chunks(BLOCK).take_while(is_zero).map(<[u8]>::len).sum::<usize>();
        let data =
            bytes[start..].chunks(BLOCK).take(MAX_EXTENT / BLOCK).take_while(|b| !is_zero(b));
        end = start + data.map(<[u8]>::len).sum::<usize>();
        (start < end).then(|| (offset + start as u64, &bytes[start..end]))
    })
}

/// Reads as the stream of a volume.
pub struct Encoder<I> {
    /// `None` after the last.
    pieces: Option<I>,
    size: u64,
    /// Where the last extent began.
    told: u64,
    hash: Context,
    ready: VecDeque<u8>,
}

impl<I: Iterator<Item = io::Result<Piece>>> Encoder<I> {
    /// The pieces must ascend and lie within `size`.
    pub fn new(size: u64, pieces: I) -> Self {
        let (hash, ready) = (Context::new(&SHA256), VecDeque::new());
        let mut encoder = Self { pieces: Some(pieces), size, told: 0, hash, ready };
        encoder.put(&size.to_be_bytes());
        encoder
    }

    fn put(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.ready.extend(bytes);
    }

    fn put_extent(&mut self, offset: u64, bytes: &[u8]) {
        self.put([offset, bytes.len() as u64].map(u64::to_be_bytes).as_flattened());
        self.put(bytes);
        self.told = offset;
    }
}

impl<I: Iterator<Item = io::Result<Piece>>> Read for Encoder<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(pieces) = self.pieces.as_mut().filter(|_| self.ready.is_empty()) {
            if let Some((offset, bytes)) = pieces.next().transpose()? {
                if offset >= self.told + LONG_GAP {
                    self.put_extent(offset, &[]);
                }
                nonzero(offset, &bytes).for_each(|(offset, data)| self.put_extent(offset, data));
            } else {
                self.pieces = None;
                self.put_extent(self.size, &[]);
                self.ready.extend(self.hash.clone().finish().as_ref());
            }
        }
        self.ready.read(buffer)
    }
}

/// Takes a stream apart, and trusts nothing in it.
pub struct Decoder<R> {
    stream: R,
    size: u64,
    /// Where the last extent ended.
    position: u64,
    hash: Context,
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the stream of extents {why}"))
}

impl<R: Read> Decoder<R> {
    pub fn new(stream: R) -> io::Result<Self> {
        let mut decoder = Self { stream, size: 0, position: 0, hash: Context::new(&SHA256) };
        decoder.size = decoder.number()?;
        Ok(decoder)
    }

    /// The volume's.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The next extent. Only `None` says that the stream was whole and had its checksum.
    pub fn extent(&mut self) -> io::Result<Option<Piece>> {
        let (offset, length) = (self.number()?, self.number()?);
        if length > MAX_EXTENT as u64 {
            return Err(invalid(&format!("has one of more than {MAX_EXTENT} bytes")));
        } else if offset < self.position || offset > self.size || length > self.size - offset {
            return Err(invalid("has one that is out of order or beyond the volume"));
        } else if offset < self.size {
            let mut bytes = vec![0; length as usize];
            self.fill(&mut bytes)?;
            self.position = offset + length;
            return Ok(Some((offset, bytes)));
        }
        let (found, mut stated) = (self.hash.clone().finish(), [0; CHECKSUM_BYTES]);
        self.fill(&mut stated)?;
        if found.as_ref() != stated {
            Err(invalid("does not have its SHA-256; did the source change meanwhile?"))
        } else if self.stream.read(&mut [0])? > 0 {
            Err(invalid("goes on after its end"))
        } else {
            Ok(None)
        }
    }

    fn number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_be_bytes(bytes))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.stream.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => invalid("is cut short"),
            _ => error,
        })?;
        self.hash.update(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(content: &[u8]) -> Vec<u8> {
        let mut stream = Vec::new();
        Encoder::new(content.len() as u64, pieces(content)).read_to_end(&mut stream).unwrap();
        stream
    }

    fn decode(stream: &[u8]) -> io::Result<Vec<Piece>> {
        let mut decoder = Decoder::new(stream)?;
        std::iter::from_fn(|| decoder.extent().transpose()).collect()
    }

    #[test]
    fn content_comes_back_and_its_zeros_do_not_travel() {
        let content = [vec![0; 5000], vec![1; 300_000], vec![0; 40 << 20], vec![2; 3]].concat();
        let (stream, mut copy) = (encode(&content), vec![0; content.len()]);
        assert!(stream.len() < 310_000, "{}", stream.len());
        for (offset, bytes) in decode(&stream).unwrap() {
            copy[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        assert!(copy == content);
    }

    #[test]
    fn no_cut_changed_or_longer_stream_is_taken_for_whole() {
        let stream = encode(b"a small volume");
        for at in 0..stream.len() {
            let mut changed = stream.clone();
            changed[at] ^= 1;
            assert!(decode(&stream[..at]).is_err() && decode(&changed).is_err(), "{at}");
        }
        assert!(decode(&[&stream[..], &[0]].concat()).is_err());
    }

    #[test]
    fn an_extent_stays_inside_the_volume_and_the_limit() {
        for (numbers, why) in [
            (&[8, 4, 5][..], "beyond the volume"),
            (&[8, u64::MAX, 2], "beyond the volume"),
            (&[8, 4, 0, 3, 0], "out of order"),
            (&[u64::MAX, 0, 1 << 40], "more than"),
        ] {
            let stream = Vec::from_iter(numbers.iter().flat_map(|n: &u64| n.to_be_bytes()));
            assert!(decode(&stream).unwrap_err().to_string().contains(why), "{numbers:?}");
        }
    }
}
