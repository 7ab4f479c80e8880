//! A kernel image as the ELF file that the Builder asks for, a range at a time.
//!
//! Debian's kernel unpacks to half of this VM's memory, so it is streamed.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use kernel_unpack::{HEADER_BYTES, MAGIC_BYTES, Packing, Payload};

use super::confined::{Unpacker, read_fully};
use crate::error::{Error, Result};

/// The most that a kernel may unpack to.
const MAX_ELF_BYTES: u64 = 512 << 20;

/// An ELF file in a tenant's image.
pub struct Elf {
    name: String,
    image: File,
    payload: Payload,
    packed: bool,
    size: u64,
    /// This is false for a packed file that is no bzImage, whose size is only a limit.
    exact: bool,
    /// The unpacker, and how much it has given.
    stream: Option<(Unpacker, u64)>,
}

impl Elf {
    /// Looks at an image's headers. `memory` is the guest's, in bytes.
    pub fn open(name: &str, image: &File, length: u64, memory: u64) -> Result<Self> {
        let refuse = |cause| Error::NotAKernel { name: name.into(), cause };
        let mut header = [0; HEADER_BYTES];
        image.read_exact_at(&mut header[..length.min(HEADER_BYTES as u64) as usize], 0)?;
        let payload = Payload::find(&header, length).map_err(refuse)?;
        if payload.length < MAGIC_BYTES as u64 {
            return Err(refuse(kernel_unpack::Error::NoKernel));
        }
        let mut magic = [0; MAGIC_BYTES];
        image.read_exact_at(&mut magic, payload.offset)?;
        let packed = Packing::of(&magic).map_err(refuse)? != Packing::None;
        let size = if !packed {
            payload.length
        } else if payload.offset == 0 {
            memory.min(MAX_ELF_BYTES)
        } else {
            // Linux appends the unpacked length.
            let mut stated = [0; 4];
            image.read_exact_at(&mut stated, payload.offset + payload.length - 4)?;
            u64::from(u32::from_le_bytes(stated)).min(MAX_ELF_BYTES)
        };
        let exact = !packed || payload.offset > 0;
        Ok(Self {
            name: name.into(),
            image: image.try_clone()?,
            payload,
            packed,
            size,
            exact,
            stream: None,
        })
    }

    /// Takes the whole image of `length` bytes, as it is.
    pub fn raw(name: &str, image: &File, length: u64) -> Result<Self> {
        let (image, payload) = (image.try_clone()?, Payload { offset: 0, length });
        Ok(Self {
            name: name.into(),
            image,
            payload,
            packed: false,
            size: length,
            exact: true,
            stream: None,
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_size_exact(&self) -> bool {
        self.exact
    }

    /// Returns the whole file, which may have `limit` bytes.
    pub fn into_bytes(mut self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.packed {
            // Only the pages that are written take memory, and they are never moved.
            bytes.reserve_exact(limit as usize + 1);
            let unpacker = Unpacker::start(&self.image, self.payload)?;
            unpacker.take(limit + 1).read_to_end(&mut bytes).map_err(|e| self.damaged(e))?;
        } else if self.size <= limit {
            bytes.resize(self.size as usize, 0);
            self.read(0, &mut bytes)?;
        }
        match bytes.len() as u64 {
            0 if self.packed => Err(self.cut_short()),
            size if (1..=limit).contains(&size) => Ok(bytes),
            _ => Err(Error::KernelTooLarge { name: self.name, limit }),
        }
    }

    fn cut_short(&self) -> Error {
        Error::KernelCutShort(self.name.clone())
    }

    fn damaged(&self, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => self.cut_short(),
            _ => Error::KernelDamaged { name: self.name.clone(), cause: error },
        }
    }

    /// Says where reading must start to come to `offset`. Going back in a packed file starts over.
    pub fn start_for(&mut self, offset: u64) -> u64 {
        self.stream.take_if(|(_, position)| *position > offset);
        match &self.stream {
            _ if !self.packed => offset,
            stream => stream.as_ref().map_or(0, |(_, position)| *position),
        }
    }

    /// Fills `buffer` up to the file's end, and says how much. `offset` is one from
    /// [`Self::start_for`], or the end of the last read.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let count = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if self.packed {
            return self.unpack(&mut buffer[..count]).map_err(|error| self.damaged(error));
        }
        self.image.read_exact_at(&mut buffer[..count], self.payload.offset + offset)?;
        Ok(count)
    }

    fn unpack(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (unpacker, position) = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert((Unpacker::start(&self.image, self.payload)?, 0)),
        };
        let count = read_fully(unpacker, buffer)?;
        *position += count as u64;
        Ok(count)
    }

    /// Unpacks the rest, which checks the checksum and that there is an end.
    pub fn finish(&mut self) -> Result<()> {
        let Some((mut unpacker, position)) = self.stream.take() else { return Ok(()) };
        let room = self.size.saturating_sub(position);
        if skip(&mut unpacker, room + 1).map_err(|error| self.damaged(error))? > room {
            return Err(Error::KernelOverLimit { name: self.name.clone(), limit: self.size });
        }
        Ok(())
    }
}

/// Returns how many bytes there were, up to `count`.
fn skip(stream: &mut impl Read, count: u64) -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(1 << 20, stream.take(count)), &mut io::sink())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_kernel_may_fill_its_guests_memory_and_at_most_512_mib() {
        let image = tempfile::tempfile().unwrap();
        image.write_all_at(b"\x1f\x8b gzip", 0).unwrap();
        let limit = |memory| Elf::open("vmlinuz", &image, 7, memory).unwrap().size;
        assert_eq!([64 << 20, 1 << 40].map(limit), [64 << 20, 512 << 20]);
    }
}
