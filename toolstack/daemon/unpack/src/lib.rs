//! Finds the ELF file in a kernel image and streams it out, in bounded memory.
//!
//! The image is a tenant's. The Toolstack runs [`unpack`] in a confined process, and the Builder
//! checks the ELF file itself.

mod lz4;

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

/// How much of an image's start [`Payload::find`] needs.
pub const HEADER_BYTES: usize = 0x250;
/// How much of a payload's start [`Packing::of`] needs.
pub const MAGIC_BYTES: usize = 6;
/// The largest dictionary or window that a packed kernel may ask for.
const MAX_WINDOW: u32 = 128 << 20;
/// What one block of LZ4's legacy format unpacks to, at most.
const LZ4_BLOCK: usize = 8 << 20;
const LZ4_MAGIC: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is not a kernel; give a bzImage (vmlinuz) or an ELF file with a PVH entry point")]
    NoKernel,
    #[error("is a bzImage from before Linux 2.6.26, which cannot boot as PVH; use a newer kernel")]
    TooOld,
    #[error("is cut short: it has {has} bytes and its header needs {needs}; import it again")]
    Truncated { has: u64, needs: u64 },
    #[error("is packed with {0}, which Xoar does not unpack; use gzip, xz, zstd or lz4")]
    Unsupported(&'static str),
}

/// Where the ELF file, packed or not, lies in an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Payload {
    pub offset: u64,
    pub length: u64,
}

impl Payload {
    /// Follows a bzImage's header (Linux's `Documentation/x86/boot.rst`). Any other image is its
    /// own payload.
    pub fn find(header: &[u8; HEADER_BYTES], image_length: u64) -> Result<Self, Error> {
        let word = |at: usize| {
            u64::from(u32::from_le_bytes(std::array::from_fn(|index| header[at + index])))
        };
        if &header[0x202..0x206] != b"HdrS" {
            return Ok(Self { offset: 0, length: image_length });
        }
        if word(0x206) & 0xffff < 0x208 {
            return Err(Error::TooOld);
        }
        let setup_sectors = match header[0x1f1] {
            0 => 4,
            count => u64::from(count),
        };
        let payload = Self { offset: (setup_sectors + 1) * 512 + word(0x248), length: word(0x24c) };
        match payload.offset + payload.length {
            needs if needs > image_length => Err(Error::Truncated { has: image_length, needs }),
            _ => Ok(payload),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    None,
    Gzip,
    Xz,
    Zstd,
    Lz4,
}

impl Packing {
    pub fn of(magic: &[u8]) -> Result<Self, Error> {
        match magic {
            [0x7f, b'E', b'L', b'F', ..] => Ok(Self::None),
            [0x1f, 0x8b, ..] => Ok(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Ok(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Ok(Self::Zstd),
            _ if magic.starts_with(&LZ4_MAGIC) => Ok(Self::Lz4),
            [b'B', b'Z', b'h', ..] => Err(Error::Unsupported("bzip2")),
            [0x89, b'L', b'Z', b'O', ..] => Err(Error::Unsupported("lzo")),
            [0x5d, 0, 0, ..] => Err(Error::Unsupported("lzma")),
            _ => Err(Error::NoKernel),
        }
    }
}

/// Unpacks a payload. Linux appends the unpacked length to it, which is skipped.
pub fn unpack<'a>(mut packed: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    // The longest header of a zstd frame.
    let mut start = Vec::new();
    packed.by_ref().take(18).read_to_end(&mut start)?;
    let packing = Packing::of(&start).map_err(io::Error::other)?;
    let packed = BufReader::with_capacity(256 << 10, io::Cursor::new(start.clone()).chain(packed));
    let stream: Box<dyn Read> = match packing {
        Packing::None => Box::new(packed),
        Packing::Gzip => Box::new(flate2::bufread::GzDecoder::new(packed)),
        Packing::Xz => {
            let limit_kib = (MAX_WINDOW >> 10) + 1024;
            Box::new(lzma_rust2::XzReader::new_mem_limit(packed, false, limit_kib))
        }
        Packing::Zstd => {
            // A decoder that is used a second time reserves its whole window at once, and only
            // the part that the kernel fills takes memory. A new one doubles and copies.
            let mut decoder = FrameDecoder::new();
            decoder.set_max_window_size(MAX_WINDOW.into());
            decoder.init(start.as_slice()).map_err(io::Error::other)?;
            Box::new(StreamingDecoder::new_with_decoder(packed, decoder).map_err(io::Error::other)?)
        }
        Packing::Lz4 => return Ok(Box::new(Lz4Legacy::new(packed))),
    };
    Ok(Box::new(BufReader::with_capacity(1 << 20, stream)))
}

/// The framing of `lz4 -l`: a magic number, then blocks that each follow their length.
struct Lz4Legacy<R> {
    source: R,
    packed: Vec<u8>,
    block: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl<R: Read> Lz4Legacy<R> {
    fn new(source: R) -> Self {
        Self { source, packed: Vec::new(), block: vec![0; LZ4_BLOCK], unread: 0..0 }
    }

    /// Reads up to `length` bytes into `packed`.
    fn fill(&mut self, length: usize) -> io::Result<usize> {
        self.packed.clear();
        self.packed.reserve_exact(length);
        self.source.by_ref().take(length as u64).read_to_end(&mut self.packed)
    }

    /// Returns false at the end.
    fn next_block(&mut self) -> io::Result<bool> {
        self.fill(4)?;
        let length = match <[u8; 4]>::try_from(self.packed.as_slice()) {
            Ok(LZ4_MAGIC) => return Ok(true),
            Ok(length) => u32::from_le_bytes(length) as usize,
            Err(_) => return Ok(false),
        };
        match self.fill(length.min(LZ4_BLOCK + LZ4_BLOCK / 255 + 16))? {
            // That was no block's length, but the one that Linux appends.
            0 => return Ok(false),
            read if read < length => return Err(io::ErrorKind::UnexpectedEof.into()),
            _ => {}
        }
        let unpacked = lz4::decode(&self.packed, &mut self.block);
        self.unread = 0..unpacked.ok_or_else(|| io::Error::other("an LZ4 block is malformed"))?;
        Ok(true)
    }
}

impl<R: Read> BufRead for Lz4Legacy<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && self.next_block()? {}
        Ok(&self.block[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl<R: Read> Read for Lz4Legacy<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// The commands in Linux's `scripts/Makefile.lib` and `scripts/xz_wrap.sh`, at lower effort.
    const PACKERS: [&str; 4] = [
        "gzip -n -1",
        "xz --check=crc32 --x86 --lzma2=preset=0,dict=32MiB",
        "zstd -q -1 --long=27",
        "lz4 -l -1",
    ];

    /// Longer than one LZ4 block.
    fn elf() -> Vec<u8> {
        let mut elf = b"\x7fELF".to_vec();
        elf.resize(LZ4_BLOCK + 70_000, 0);
        for (index, byte) in elf.iter_mut().enumerate().skip(4).step_by(997) {
            *byte = (index / 3) as u8;
        }
        elf
    }

    fn pack(command: &str, elf: &[u8]) -> Vec<u8> {
        let mut words = command.split(' ');
        let mut child = Command::new(words.next().unwrap())
            .args(words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || input.write_all(elf).unwrap());
            child.wait_with_output().unwrap().stdout
        })
    }

    fn unpacked(payload: &[u8]) -> io::Result<Vec<u8>> {
        let mut elf = Vec::new();
        unpack(payload)?.read_to_end(&mut elf).map(|_| elf)
    }

    fn bzimage_header(version: u16, offset: u32, length: u32) -> [u8; HEADER_BYTES] {
        let mut header = [0; HEADER_BYTES];
        header[0x1f1] = 3;
        header[0x202..0x206].copy_from_slice(b"HdrS");
        header[0x206..0x208].copy_from_slice(&version.to_le_bytes());
        header[0x248..0x24c].copy_from_slice(&offset.to_le_bytes());
        header[0x24c..0x250].copy_from_slice(&length.to_le_bytes());
        header
    }

    #[test]
    fn each_packing_gives_the_elf_file_back_and_half_of_one_is_an_error() {
        let elf = elf();
        for command in PACKERS {
            let mut payload = pack(command, &elf);
            assert!(unpacked(&payload[..payload.len() / 2]).is_err(), "{command}");
            payload.extend((elf.len() as u32).to_le_bytes());
            assert!(unpacked(&payload).unwrap() == elf, "{command}");
        }
    }

    #[test]
    fn a_window_over_the_limit_is_refused() {
        assert!(unpacked(&pack("zstd -q -1 --long=30", &elf())).is_err());
    }

    #[test]
    fn a_bzimage_header_is_followed_and_checked() {
        let header = bzimage_header(0x20f, 100, 5000);
        assert_eq!(Payload::find(&header, 9000), Ok(Payload { offset: 2148, length: 5000 }));
        assert_eq!(Payload::find(&header, 7000), Err(Error::Truncated { has: 7000, needs: 7148 }));
        assert_eq!(Payload::find(&bzimage_header(0x207, 0, 0), 9000), Err(Error::TooOld));
        assert!(Payload::find(&bzimage_header(0x20f, u32::MAX, u32::MAX), 9000).is_err());
    }

    #[test]
    fn other_files_are_refused_by_name() {
        assert_eq!(Packing::of(b"hello\n"), Err(Error::NoKernel));
        assert_eq!(Packing::of(b""), Err(Error::NoKernel));
        assert_eq!(Packing::of(b"BZh91A"), Err(Error::Unsupported("bzip2")));
    }
}
