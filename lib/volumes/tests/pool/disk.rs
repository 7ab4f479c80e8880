//! A sparse disk in memory that records its writes and flushes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use volumes::Medium;

use crate::MIB;

const PIECE: usize = 4096;
/// This is what an earlier user has left on a disk.
pub const STALE: u8 = 0xee;

#[derive(Clone)]
pub enum Step {
    /// The disk's number, the offset and the bytes.
    Write(usize, u64, Rc<[u8]>),
    Flush(usize),
}

/// Its clones are the same disk.
#[derive(Clone)]
pub struct Disk {
    /// A piece that is not here holds zeros, or with `is_used` stale bytes unless it is at an end.
    pub pieces: Rc<RefCell<BTreeMap<u64, Rc<[u8; PIECE]>>>>,
    pub is_used: bool,
    pub size: u64,
    /// Several disks may share this.
    pub steps: Rc<RefCell<Vec<Step>>>,
    pub is_recording: bool,
    pub number: usize,
    pub read_bytes: Rc<Cell<u64>>,
    pub sector: u64,
    pub has_write_zeroes: bool,
    /// The offset of a bad sector.
    pub unreadable: Option<u64>,
    /// Writes to these bytes fail.
    pub unwritable: Rc<RefCell<Range<u64>>>,
}

impl Disk {
    pub fn blank(mib: u64) -> Self {
        let (pieces, steps, read_bytes, unwritable) = Default::default();
        Self {
            pieces,
            is_used: false,
            size: mib * MIB,
            steps,
            is_recording: true,
            number: 0,
            read_bytes,
            sector: 512,
            has_write_zeroes: true,
            unreadable: None,
            unwritable,
        }
    }

    /// Blank at both ends, and full of an earlier user's bytes in between.
    pub fn used(mib: u64) -> Self {
        Self { is_used: true, ..Self::blank(mib) }
    }

    /// It is too large to record what is written to it.
    pub fn large(gib: u64) -> Self {
        Self { is_recording: false, ..Self::blank(gib << 10) }
    }

    pub fn sample(name: &str, sector: u64) -> Self {
        let sample = format!("{}/tests/samples/{name}", env!("CARGO_MANIFEST_DIR"));
        let xz = std::process::Command::new("xz").args(["-dc", &sample]).output();
        let bytes = xz.unwrap().stdout;
        let disk = Self { sector, size: bytes.len() as u64, ..Self::blank(0) };
        disk.put(0, &bytes);
        disk
    }

    /// Returns another disk with the same bytes.
    pub fn copy(&self) -> Self {
        let (pieces, steps) = (Rc::new(self.pieces.borrow().clone().into()), Rc::default());
        Self { pieces, steps, ..self.clone() }
    }

    fn unwritten(&self, offset: u64) -> u8 {
        if self.is_used && (MIB..self.size - MIB).contains(&offset) { STALE } else { 0 }
    }

    /// Calls `each` with the offset of every piece in a range, and the range's parts in both.
    fn parts(offset: u64, length: usize, mut each: impl FnMut(u64, Range<usize>, Range<usize>)) {
        let mut done = 0;
        while done < length {
            let skipped = (offset as usize + done) % PIECE;
            let count = (PIECE - skipped).min(length - done);
            each(
                offset + done as u64 - skipped as u64,
                skipped..skipped + count,
                done..done + count,
            );
            done += count;
        }
    }

    pub fn get(&self, offset: u64, length: usize) -> Vec<u8> {
        let (mut bytes, pieces) = (vec![0; length], self.pieces.borrow());
        Self::parts(offset, length, |start, inner, outer| match pieces.get(&start) {
            Some(piece) => bytes[outer].copy_from_slice(&piece[inner]),
            None => bytes[outer].fill(self.unwritten(start)),
        });
        bytes
    }

    /// Writes from outside, with no record.
    pub fn put(&self, offset: u64, bytes: &[u8]) {
        let mut pieces = self.pieces.borrow_mut();
        Self::parts(offset, bytes.len(), |start, inner, outer| {
            let piece =
                pieces.entry(start).or_insert_with(|| Rc::new([self.unwritten(start); PIECE]));
            Rc::make_mut(piece)[inner].copy_from_slice(&bytes[outer]);
        });
    }

    pub fn flip(&self, offset: u64) {
        self.put(offset, &[self.get(offset, 1)[0] ^ 1 << (offset % 8)]);
    }

    /// Returns the offsets of the pieces that have been written and are as `wanted`.
    pub fn find(&self, wanted: impl Fn(&[u8]) -> bool) -> Vec<u64> {
        self.pieces
            .borrow()
            .iter()
            .filter(|(_, piece)| wanted(&piece[..]))
            .map(|(at, _)| *at)
            .collect()
    }

    /// Whether nothing has been written since the steps were last taken.
    pub fn is_untouched(&self) -> bool {
        self.steps.borrow().iter().all(|step| matches!(step, Step::Flush(_)))
    }

    fn record(&self, step: impl FnOnce() -> Step) {
        if self.is_recording {
            self.steps.borrow_mut().push(step());
        }
    }
}

impl Medium for Disk {
    fn bytes(&mut self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn sector_size(&self) -> u64 {
        self.sector
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        assert!((offset | end).is_multiple_of(self.sector) && end <= self.size);
        if self.unreadable.is_some_and(|bad| (offset..end).contains(&bad)) {
            return Err(io::Error::other("a bad sector"));
        }
        self.read_bytes.set(self.read_bytes.get() + buffer.len() as u64);
        buffer.copy_from_slice(&self.get(offset, buffer.len()));
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        assert!((offset | end).is_multiple_of(self.sector) && end <= self.size);
        if self.unwritable.borrow().contains(&offset) {
            return Err(io::Error::other("a bad sector"));
        }
        self.put(offset, bytes);
        self.record(|| Step::Write(self.number, offset, bytes.into()));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.record(|| Step::Flush(self.number));
        Ok(())
    }

    fn zero_quickly(&mut self, offset: u64, bytes: u64) -> bool {
        self.has_write_zeroes && self.zero(offset, bytes).is_ok()
    }

    fn zero(&mut self, offset: u64, bytes: u64) -> io::Result<()> {
        if self.is_recording || self.is_used {
            return self.write_at(offset, &vec![0; bytes as usize]);
        }
        let mut pieces = self.pieces.borrow_mut();
        pieces.extract_if(offset..offset + bytes, |_, _| true).for_each(drop);
        Ok(())
    }
}
