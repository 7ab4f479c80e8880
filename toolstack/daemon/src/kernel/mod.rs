//! A kernel image as the ELF file that the Builder asks for, a range at a time.
//!
//! Debian's kernel unpacks to half of this VM's memory, so it is streamed and never kept.

pub mod confined;
mod unpack;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use crate::builder::Source;
use crate::error::{Error, Result, refusal};
use confined::Unpacker;
use unpack::{HEADER_BYTES, MAGIC_BYTES, Packing, Payload};

/// The most that a kernel may unpack to.
const MAX_ELF_BYTES: u64 = 512 << 20;

/// An ELF file in a tenant's image.
pub struct Elf<'a> {
    name: &'a str,
    image: &'a File,
    payload: Payload,
    packed: bool,
    /// Exact, except for a packed file that is no bzImage: then it is a limit.
    size: u64,
    /// The unpacker, and how much it has given.
    stream: Option<(Unpacker, u64)>,
}

/// Looks at an image's headers. `memory` is the guest's, in bytes.
pub fn open<'a>(name: &'a str, image: &'a File, length: u64, memory: u64) -> Result<Elf<'a>> {
    let refuse = |why: unpack::Error| refusal!(Invalid, "`{name}` {why}");
    let mut header = [0; HEADER_BYTES];
    image.read_exact_at(&mut header[..length.min(HEADER_BYTES as u64) as usize], 0)?;
    let payload = Payload::find(&header, length).map_err(refuse)?;
    if payload.length < MAGIC_BYTES as u64 {
        return Err(refuse(unpack::Error::NoKernel));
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
    Ok(Elf { name, image, payload, packed, size, stream: None })
}

impl Elf<'_> {
    /// Gives the whole image of `length` bytes as it is, for the shim to unpack inside the guest.
    pub fn leave_packed(&mut self, length: u64) {
        (self.packed, self.size, self.payload.offset) = (false, length, 0);
    }

    /// The whole file, which may have `limit` bytes.
    pub fn into_bytes(mut self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.packed {
            // Only the pages that are written take memory, and they are never moved.
            bytes.reserve_exact(limit as usize + 1);
            let unpacker = Unpacker::start(self.image, self.payload)?;
            unpacker.take(limit + 1).read_to_end(&mut bytes).map_err(|e| self.damaged(e))?;
        } else if self.size <= limit {
            bytes.resize(self.size as usize, 0);
            self.read_at(0, &mut bytes)?;
        }
        match bytes.len() as u64 {
            size if (1..=limit).contains(&size) => Ok(bytes),
            _ => Err(refusal!(TooLarge, "`{}` unpacks to more than {limit} bytes", self.name)),
        }
    }

    fn damaged(&self, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                refusal!(Invalid, "`{}` is cut short; import it again", self.name)
            }
            _ => refusal!(Invalid, "cannot unpack `{}`: {error}", self.name),
        }
    }

    /// Going back starts over. The Builder does so once, after it has read the notes.
    fn unpack(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (unpacker, position) = match &mut self.stream {
            Some(stream) if stream.1 <= offset => stream,
            stream => {
                // The old one's memory is needed for the new one.
                *stream = None;
                stream.insert((Unpacker::start(self.image, self.payload)?, 0))
            }
        };
        skip(unpacker, offset - *position)?;
        unpacker.read_exact(buffer)?;
        *position = offset + buffer.len() as u64;
        Ok(())
    }
}

/// Returns how many bytes there were, up to `count`.
fn skip(stream: &mut impl Read, count: u64) -> io::Result<u64> {
    if count == 0 {
        return Ok(0);
    }
    io::copy(&mut io::BufReader::with_capacity(1 << 20, stream.take(count)), &mut io::sink())
}

impl Source for Elf<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self.packed {
            self.unpack(offset, buffer).map_err(|error| self.damaged(error))
        } else {
            Ok(self.image.read_exact_at(buffer, self.payload.offset + offset)?)
        }
    }

    /// Unpacks the rest, which checks the checksum and that there is an end.
    fn finish(&mut self) -> Result<()> {
        let Some((mut unpacker, position)) = self.stream.take() else { return Ok(()) };
        let room = self.size.saturating_sub(position);
        if skip(&mut unpacker, room + 1).map_err(|error| self.damaged(error))? > room {
            let (name, size) = (self.name, self.size);
            return Err(refusal!(
                Invalid,
                "`{name}` unpacks to more than its limit of {size} bytes"
            ));
        }
        Ok(())
    }
}
