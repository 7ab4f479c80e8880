//! What a table needs of a disk.

use std::io::{Read, Result, Seek, SeekFrom, Write};

/// The most that is read or written at once.
pub(crate) const CHUNK: u64 = 256 << 10;

/// A disk. Offsets and lengths are multiples of its sector size.
///
/// When power fails, each sector written since the last flush is either old or new.
pub trait Medium {
    fn bytes(&mut self) -> Result<u64>;
    fn sector_size(&self) -> u64;
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()>;
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn flush(&mut self) -> Result<()>;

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

/// A disk image with 512-byte sectors, such as a `File`.
pub struct Image<F>(pub F);

impl<F: Read + Write + Seek> Medium for Image<F> {
    fn bytes(&mut self) -> Result<u64> {
        self.0.seek(SeekFrom::End(0))
    }

    fn sector_size(&self) -> u64 {
        512
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.seek(SeekFrom::Start(offset))?;
        self.0.read_exact(buffer)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.seek(SeekFrom::Start(offset))?;
        self.0.write_all(bytes)
    }

    fn flush(&mut self) -> Result<()> {
        self.0.flush()
    }
}
