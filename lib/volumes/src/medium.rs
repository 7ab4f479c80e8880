//! What a pool needs of a disk.

use std::fs::File;
use std::io::{Result, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

/// The most that is read or written at once.
pub(crate) const CHUNK: u64 = 256 << 10;

/// One of many reads and writes that may run at once.
pub struct Operation<'a> {
    pub write: bool,
    pub offset: u64,
    pub data: &'a mut [u8],
    pub succeeded: bool,
}

impl<'a> Operation<'a> {
    pub(crate) fn write(offset: u64, data: &'a mut [u8]) -> Self {
        Self { write: true, offset, data, succeeded: false }
    }
}

/// Memory that starts at a page, so that a disk can use it without a copy.
#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    /// The bytes are whatever their last user left.
    pub fn take(&mut self, length: usize) -> &mut [u8] {
        const PAGE: usize = 4096;
        if self.0.len() < length + PAGE {
            self.0 = vec![0; length + PAGE];
        }
        let start = self.0.as_ptr().align_offset(PAGE);
        &mut self.0[start..][..length]
    }
}

/// A disk. Offsets and lengths are multiples of its sector size.
///
/// When power fails, each sector written since the last flush is either old or new.
pub trait Medium {
    fn bytes(&mut self) -> Result<u64>;
    fn sector_size(&self) -> u64;
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn flush(&mut self) -> Result<()>;

    /// Carries out operations in any order, and marks those that succeed. The data of each starts
    /// at a multiple of 512 in memory.
    fn run(&mut self, operations: &mut [&mut Operation]) {
        for Operation { write, offset, data, succeeded } in operations {
            let result =
                if *write { self.write_at(*offset, data) } else { self.read_at(*offset, data) };
            *succeeded = result.is_ok();
        }
    }

    /// Returns its file, if other threads may read and write that directly.
    fn file(&self) -> Option<Arc<File>> {
        None
    }

    /// Zeroes a range if the drive has a command for that, and says whether it has.
    fn zero_quickly(&mut self, _offset: u64, _bytes: u64) -> bool {
        false
    }

    /// As [`Self::read_at`], for a range that may start and end inside a sector.
    fn read_part(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (start, skipped, mut whole) = around(offset, buffer.len(), self.sector_size());
        self.read_at(start, &mut whole)?;
        buffer.copy_from_slice(&whole[skipped..][..buffer.len()]);
        Ok(())
    }

    /// As [`Self::write_at`], for a range that may start and end inside a sector. Nothing else may
    /// write to those sectors meanwhile.
    fn write_part(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (start, skipped, mut whole) = around(offset, bytes.len(), self.sector_size());
        self.read_at(start, &mut whole)?;
        whole[skipped..][..bytes.len()].copy_from_slice(bytes);
        self.write_at(start, &whole)
    }

    /// Writes only where there are no zeros yet, which keeps a file sparse.
    fn zero(&mut self, offset: u64, bytes: u64) -> Result<()> {
        let mut buffer = vec![0; CHUNK as usize];
        for (offset, length) in chunks(offset, bytes) {
            self.read_at(offset, &mut buffer[..length])?;
            if !is_zero(&buffer[..length]) {
                buffer.fill(0);
                self.write_at(offset, &buffer[..length])?;
            }
        }
        Ok(())
    }
}

/// The whole sectors around a range: their offset, the range's offset in them, and room for them.
fn around(offset: u64, length: usize, sector: u64) -> (u64, usize, Vec<u8>) {
    let skipped = (offset % sector) as usize;
    let room = vec![0; (skipped + length).next_multiple_of(sector as usize)];
    (offset - skipped as u64, skipped, room)
}

/// The offset and length of each chunk in a range.
pub(crate) fn chunks(offset: u64, bytes: u64) -> impl Iterator<Item = (u64, usize)> {
    let starts = (0..bytes).step_by(CHUNK as usize);
    starts.map(move |done| (offset + done, CHUNK.min(bytes - done) as usize))
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|page| page == &[0; 4096][..page.len()])
}

/// A disk that is a file, or any device that needs no alignment in memory.
#[derive(Clone)]
pub struct Image {
    file: Rc<File>,
    sector_size: u64,
}

impl Image {
    pub fn new(file: File, sector_size: u64) -> Self {
        Self { file: file.into(), sector_size }
    }
}

impl Medium for Image {
    fn bytes(&mut self) -> Result<u64> {
        (&*self.file).seek(SeekFrom::End(0))
    }

    fn sector_size(&self) -> u64 {
        self.sector_size
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// The lab's files need not outlast the machine that they are on.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
