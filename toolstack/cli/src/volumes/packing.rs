//! The compressors that disk images come packed with. The libraries trust nothing in a file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use ruzstd::decoding::StreamingDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};

/// What `zstd --long=31` needs.
const MAX_ZSTD_WINDOW: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    Gzip,
    Xz,
    Zstd,
    Bzip2,
    Lz4,
    Lz4Legacy,
    Lzma,
    Lzip,
}

impl Packing {
    pub fn of(file: &File) -> io::Result<Option<Self>> {
        let mut magic = [0; 6];
        file.read_at(&mut magic, 0)?;
        Ok(Some(match magic {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0xfd, b'7', b'z', b'X', b'Z', 0] => Self::Xz,
            // `pzstd` starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Self::Bzip2,
            [0x04, 0x22, 0x4d, 0x18, ..] => Self::Lz4,
            [0x02, 0x21, 0x4c, 0x18, ..] => Self::Lz4Legacy,
            [0x5d, 0, 0, ..] => Self::Lzma,
            [b'L', b'Z', b'I', b'P', ..] => Self::Lzip,
            _ => return Ok(None),
        }))
    }

    /// Whether a file's name that ends so says that it is packed.
    pub fn is_ending(ending: &str) -> bool {
        ["gz", "gzip", "tgz", "xz", "txz", "zst", "zstd", "bz2", "bzip2", "lz4", "lzma", "lz"]
            .contains(&ending)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Xz => "xz",
            Self::Zstd => "zstd",
            Self::Bzip2 => "bzip2",
            Self::Lz4 | Self::Lz4Legacy => "lz4",
            Self::Lzma => "lzma",
            Self::Lzip => "lzip",
        }
    }

    /// Unpacks every stream of `file`, and checks the checksums that it has.
    pub fn unpack(self, mut file: &File, sink: &mut impl Write) -> io::Result<()> {
        file.rewind()?;
        let mut packed = BufReader::with_capacity(256 << 10, file);
        while !packed.fill_buf()?.is_empty() {
            let mut pour = |stream: &mut dyn Read| io::copy(stream, sink).map(drop);
            let source = &mut packed;
            match self {
                Self::Gzip => pour(&mut flate2::bufread::GzDecoder::new(source)),
                Self::Xz => pour(&mut lzma_rust2::XzReader::new(source, true)),
                Self::Zstd => unpack_zstd_frame(source, sink),
                Self::Bzip2 => pour(&mut bzip2::bufread::BzDecoder::new(source)),
                // The library takes a file that ends between two blocks for a whole one.
                Self::Lz4 => pour(&mut lz4_flex::frame::FrameDecoder::new(source.chain(CutShort))),
                Self::Lz4Legacy => pour(&mut lz4_flex::frame::FrameDecoder::new(source)),
                Self::Lzma => {
                    pour(&mut lzma_rust2::LzmaReader::new_mem_limit(source, u32::MAX, None)?)
                }
                Self::Lzip => pour(&mut lzma_rust2::LzipReader::new(source)),
            }?;
        }
        Ok(())
    }
}

/// Fails whoever reads it.
struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("it is cut short"))
    }
}

fn unpack_zstd_frame(source: &mut impl Read, sink: &mut impl Write) -> io::Result<()> {
    let mut frame = match StreamingDecoder::new_with_max_window_size(&mut *source, MAX_ZSTD_WINDOW)
    {
        Ok(frame) => frame,
        Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
            length,
            ..
        })) => {
            return io::copy(&mut source.chain(CutShort).take(length.into()), &mut io::sink())
                .map(drop);
        }
        Err(error) => return Err(io::Error::other(error)),
    };
    io::copy(&mut frame, sink)?;
    match frame.decoder.get_checksum_from_data() {
        stated @ Some(_) if stated != frame.decoder.get_calculated_checksum() => {
            Err(io::Error::other("it fails its checksum"))
        }
        _ => Ok(()),
    }
}
