//! Takes a stream apart as it arrives.

use alloc::vec::Vec;

use crate::*;

/// libxc puts at most 1,024 pages in a record.
pub const MAX_RECORD: usize = 8 + 1024 * (8 + PAGE);
/// A reader may pass over a record whose type has this bit.
const OPTIONAL: u32 = 1 << 31;
const VERIFY: u32 = 0xd;
const BROKEN: u64 = 0xd << 60;
/// libxl's records of a QEMU.
const EMULATOR: [u32; 2] = [2, 3];
const X86_PV: u32 = 1;

#[derive(Debug, PartialEq, Eq)]
pub enum Item<'a> {
    /// It is libxl's JSON, or else the text of a config file.
    Config { bytes: &'a [u8], is_json: bool },
    /// `pages` has a page for each frame that is neither a [`HOLE`] nor [`ZEROS`].
    Pages { frames: Vec<u64>, pages: &'a [u8] },
    /// One of libxc's other records, by its type.
    State(u32, &'a [u8]),
    /// Bytes that say nothing about the guest.
    Framing,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Parser {
    #[default]
    XlHeader,
    LibxlHeader,
    BeforeLibxc,
    LibxcHeader,
    Libxc,
    AfterLibxc,
    Ended,
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(core::array::from_fn(|index| bytes[at + index]))
}

fn require(holds: bool, error: Error) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(error) }
}

impl Parser {
    /// Returns the item that `bytes` start with and its length, unless they are too few.
    pub fn next<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<(Item<'a>, usize)>, Error> {
        let Some(length) = self.measure(bytes)?.filter(|length| *length <= bytes.len()) else {
            return Ok(None);
        };
        let (item, next) = self.parse(&bytes[..length])?;
        *self = next;
        Ok(Some((item, length)))
    }

    /// Is called when no more bytes come.
    pub fn finish(self) -> Result<(), Error> {
        require(self == Self::Ended, Error::CutShort)
    }

    fn measure(self, bytes: &[u8]) -> Result<Option<usize>, Error> {
        let stated = |at: usize, most| {
            let length = bytes.get(..at + 4).map(|bytes| word(bytes, at) as usize);
            require(length <= Some(most), Error::Damaged).map(|()| length)
        };
        Ok(match self {
            Self::XlHeader => {
                require(bytes.iter().zip(MAGIC).all(|(a, b)| a == b), Error::NotSaved)?;
                stated(44, 4 + MAX_CONFIG)?.map(|length| 48 + length)
            }
            Self::LibxlHeader => Some(16),
            Self::LibxcHeader => Some(40),
            Self::Ended => return require(bytes.is_empty(), Error::Damaged).map(|()| None),
            _ => stated(4, MAX_RECORD)?.map(|length| 8 + length.next_multiple_of(8)),
        })
    }

    fn parse(self, bytes: &[u8]) -> Result<(Item<'_>, Self), Error> {
        let next = match (self, word(bytes, 0)) {
            (Self::XlHeader, _) => return config(bytes).map(|item| (item, Self::LibxlHeader)),
            (Self::LibxlHeader, _) => {
                require(bytes.starts_with(LIBXL_HEADER), Error::Version)?;
                Self::BeforeLibxc
            }
            (Self::LibxcHeader, _) => {
                let is_known =
                    matches!(word(bytes, 12).swap_bytes(), 2 | 3) && word(bytes, 16) == 0;
                require(bytes.starts_with(LIBXC_MARKER) && is_known, Error::Version)?;
                require(word(bytes, 24) != X86_PV, Error::ClassicPv)?;
                require(
                    [24, 28].map(|at| word(bytes, at)) == [X86_HVM, PAGE.ilog2()],
                    Error::Damaged,
                )?;
                Self::Libxc
            }
            (_, OPTIONAL..) | (Self::Libxc, STATIC_DATA_END | VERIFY) => self,
            (Self::BeforeLibxc, LIBXC_CONTEXT) => Self::LibxcHeader,
            (Self::Libxc, END) => Self::AfterLibxc,
            (Self::Libxc, kind) => {
                let body = &bytes[8..][..word(bytes, 4) as usize];
                let item =
                    if kind == PAGE_DATA { pages(body) } else { Some(Item::State(kind, body)) };
                return Ok((item.ok_or(Error::Damaged)?, self));
            }
            (Self::AfterLibxc, END) => Self::Ended,
            (_, kind) if EMULATOR.contains(&kind) => return Err(Error::Hvm),
            _ => return Err(Error::Damaged),
        };
        Ok((Item::Framing, next))
    }
}

fn config(header: &[u8]) -> Result<Item<'_>, Error> {
    let flags = word(header, 36);
    require(
        word(header, 32) == BYTE_ORDER && flags & !CONFIG_IS_JSON == STREAM_V2,
        Error::Version,
    )?;
    let bytes = match header[48..].split_first_chunk() {
        Some((length, rest)) => rest.get(..u32::from_le_bytes(*length) as usize),
        None => Some(&[][..]),
    };
    Ok(Item::Config { bytes: bytes.ok_or(Error::Damaged)?, is_json: flags & CONFIG_IS_JSON != 0 })
}

fn pages(body: &[u8]) -> Option<Item<'_>> {
    let (head, rest) = body.split_first_chunk::<8>()?;
    let (list, pages) = rest.split_at_checked(8 * word(head, 0) as usize)?;
    let frame = |bytes: &[u8; 8]| match u64::from_le_bytes(*bytes) {
        frame if frame & FRAME_KIND == BROKEN => Some(frame | HOLE),
        frame => [0, ZEROS, HOLE].contains(&(frame & FRAME_KIND)).then_some(frame),
    };
    let frames: Vec<u64> = list.as_chunks().0.iter().map(frame).collect::<Option<_>>()?;
    let count = frames.iter().filter(|frame| *frame & FRAME_KIND == 0).count();
    (pages.len() == count * PAGE).then_some(Item::Pages { frames, pages })
}
