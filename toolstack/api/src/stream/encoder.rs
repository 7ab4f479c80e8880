//! Writes volume streams.

use std::io::{self, Cursor, Read};

use super::blocks::{BLOCK, Fingerprint, MAX_RUN, Runs, is_zero};
use super::format::{Checksum, Header, MAGIC, Summary, VERSION, ZEROS};
use crate::extents::Piece;

/// So many bytes without an extent are worth an empty one, which shows progress and keeps the
/// connection from seeming idle.
const LONG_GAP: u64 = 16 << 20;

/// Is given ascending runs, each from a block's start and of at most [`MAX_RUN`] bytes. Whatever a
/// run has beyond the volume's size is left out.
pub struct Encoder {
    size: u64,
    /// That of the content, with the runs so far.
    fingerprint: Fingerprint,
    checksum: Checksum,
    /// Where the last extent began.
    told: u64,
    output: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    None,
    Zeros,
    Data,
}

impl Encoder {
    pub fn new(Header { size, base }: Header) -> Self {
        let fingerprint = base.map(|base| base.fingerprint).unwrap_or_default();
        let (checksum, output) = Default::default();
        let mut encoder = Self { size, fingerprint, checksum, told: 0, output };
        let base_size = base.map_or(0, |base| base.size_bytes);
        encoder.put([u64::from_be_bytes(MAGIC), VERSION, size, base_size, fingerprint.0]);
        encoder.put([encoder.checksum.value()]);
        encoder
    }

    /// Adds a run of a whole volume.
    pub fn content(&mut self, offset: u64, bytes: &[u8]) {
        self.change(offset, &[], bytes);
    }

    /// Adds the blocks in which a run differs from the base's. `old` goes on as zeros.
    pub fn change(&mut self, offset: u64, old: &[u8], new: &[u8]) {
        let new = &new[..self.size.saturating_sub(offset).min(new.len() as u64) as usize];
        if offset >= self.told + LONG_GAP && !new.is_empty() {
            self.put([offset, 0]);
            self.told = offset;
        }
        let old = |from: usize, to: usize| &old[from.min(old.len())..to.min(old.len())];
        let judge = |(index, block): (usize, &[u8])| {
            let before = old(index * BLOCK, index * BLOCK + block.len());
            let (common, rest) = block.split_at(before.len());
            match common == before && is_zero(rest) {
                true => Change::None,
                false if is_zero(block) => Change::Zeros,
                false => Change::Data,
            }
        };
        let (changes, mut end) = (Vec::from_iter(new.chunks(BLOCK).enumerate().map(judge)), 0);
        for alike in changes.chunk_by(PartialEq::eq) {
            let start = end;
            end = new.len().min(start + alike.len() * BLOCK);
            let (at, length) = (offset + start as u64, (end - start) as u64);
            match alike[0] {
                Change::None => continue,
                Change::Zeros => self.put([at, length | ZEROS]),
                Change::Data => {
                    self.put([at, length]);
                    self.put_bytes(at, &new[start..end]);
                }
            }
            self.fingerprint = self.fingerprint - Fingerprint::of(at, old(start, end));
            self.told = at;
        }
    }

    /// Returns the stream's next bytes, of which there may be none.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    /// Returns the stream's last bytes, and the content that it leads to.
    pub fn finish(mut self) -> (Vec<u8>, Summary) {
        self.put([self.size, 0, self.fingerprint.0]);
        self.put([self.checksum.value()]);
        (self.output, Summary { size_bytes: self.size, fingerprint: self.fingerprint })
    }

    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        numbers.iter().for_each(|number| self.checksum.add(*number));
        self.output.extend(numbers.map(u64::to_be_bytes).as_flattened());
    }

    fn put_bytes(&mut self, offset: u64, bytes: &[u8]) {
        let share = Fingerprint::of(offset, bytes);
        self.checksum.add(share.0);
        self.fingerprint = self.fingerprint + share;
        self.output.extend(bytes);
    }
}

/// Returns the parts of the stream of a whole volume. Its pieces ascend, and may have any shape.
pub fn encode(
    size: u64,
    mut pieces: impl Iterator<Item = io::Result<Piece>>,
) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut encoder = Some(Encoder::new(Header { size, base: None }));
    let mut runs = Runs::new(MAX_RUN as u64);
    let mut next = move || {
        let Some(mut open) = encoder.take() else { return Ok(None) };
        let emit = |offset, run: &[u8]| {
            open.content(offset, run);
            Ok(())
        };
        let Some((offset, bytes)) = pieces.next().transpose()? else {
            return runs.flush(emit).map(|()| Some(open.finish().0));
        };
        runs.push(offset, &bytes, emit)?;
        Ok(Some(encoder.insert(open).take()))
    };
    std::iter::from_fn(move || next().transpose())
}

/// Reads as the parts that an iterator returns, one after the other.
pub struct PieceReader<I> {
    parts: I,
    part: Cursor<Vec<u8>>,
}

impl<I> PieceReader<I> {
    pub fn new(parts: I) -> Self {
        Self { parts, part: Cursor::default() }
    }
}

impl<I: Iterator<Item = io::Result<Vec<u8>>>> Read for PieceReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.position() == self.part.get_ref().len() as u64 {
            let Some(part) = self.parts.next() else { break };
            self.part = Cursor::new(part?);
        }
        self.part.read(buffer)
    }
}
