//! Checks a kernel's ELF headers, 32-bit or 64-bit, and finds its PVH entry point.
//! Trusts no byte of the file.

use crate::error::Error;
use crate::fields::Reader;
use crate::images::{Images, Part};
use crate::platform::{PAGE, Platform};

const MAX_HEADERS: usize = 32;
/// Only this much of each note segment is searched.
const MAX_NOTES: usize = 8192;
/// The start info follows the kernel, and Linux reads it with only the first gibibyte mapped.
const MAX_END: u64 = (1 << 30) - PAGE;
const PT_LOAD: u32 = 1;
const PT_NOTE: u32 = 4;
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub offset: u64,
    /// Physical.
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
}

/// A kernel whose segments lie within its file and the first gibibyte, and do not overlap.
#[derive(Debug)]
pub struct Kernel {
    pub entry: u32,
    segments: [Segment; MAX_HEADERS],
    count: usize,
}

struct Header {
    /// The size of an address: 4 or 8.
    word: usize,
    entry: u64,
    table: u64,
    count: usize,
}

impl Kernel {
    pub fn read(images: &mut impl Images, platform: Platform) -> Result<Self, Error> {
        let mut buffer = [0; MAX_NOTES];
        let size = images.size(Part::Kernel);
        let start = &mut buffer[..size.min(64) as usize];
        let Header { word, entry, table, count } =
            images.read_kernel(0, start)?.validate(header)?;

        let entry_size = program_header_size(word);
        within(table, (count * entry_size) as u64, size)?;
        let mut headers = [0; MAX_HEADERS * program_header_size(8)];
        let headers = images.read_kernel(table, &mut headers[..count * entry_size])?;

        let mut kernel = Self { entry: 0, segments: Default::default(), count: 0 };
        // hvmloader has no note.
        let mut entry = (platform == Platform::Hvm).then_some(entry);
        for index in 0..count {
            let (kind, segment) = headers.validate(|headers| {
                let header = program_header(&headers[index * entry_size..], word);
                let (kind, segment) = header.ok_or(Error::Truncated)?;
                if matches!(kind, PT_LOAD | PT_NOTE) && segment.file_size > 0 {
                    within(segment.offset, segment.file_size, size)?;
                }
                Ok((kind, segment))
            })?;
            if kind == PT_LOAD {
                kernel.add(segment).ok_or(Error::BadSegment(index as u32))?;
            } else if kind == PT_NOTE && entry.is_none() && segment.file_size > 0 {
                let notes = &mut buffer[..segment.file_size.min(MAX_NOTES as u64) as usize];
                let notes = images.read_kernel(segment.offset, notes)?;
                entry = notes.validate(|notes| pvh_entry(notes).ok_or(())).ok();
            }
        }
        let entry = entry.ok_or(Error::NotPvh)?;
        let holds_entry = |s: &Segment| (s.address..s.address + s.file_size).contains(&entry);
        kernel.entry = entry as u32;
        if kernel.segments().iter().any(holds_entry) { Ok(kernel) } else { Err(Error::BadEntry) }
    }

    fn add(&mut self, new: Segment) -> Option<()> {
        if new.memory_size == 0 && new.file_size == 0 {
            return Some(());
        }
        let end = new.address.checked_add(new.memory_size).filter(|end| *end <= MAX_END)?;
        let apart =
            |old: &Segment| end <= old.address || old.address + old.memory_size <= new.address;
        (new.file_size <= new.memory_size && self.segments().iter().all(apart)).then(|| {
            self.segments[self.count] = new;
            self.count += 1;
        })
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments[..self.count]
    }

    /// The first address above the kernel.
    pub fn end(&self) -> u64 {
        self.segments().iter().map(|s| s.address + s.memory_size).max().unwrap_or(0)
    }
}

fn within(offset: u64, size: u64, file_size: u64) -> Result<(), Error> {
    offset.checked_add(size).filter(|end| *end <= file_size).map(drop).ok_or(Error::Truncated)
}

const fn program_header_size(word: usize) -> usize {
    8 + 6 * word
}

fn header(bytes: &[u8]) -> Result<Header, Error> {
    let word = match bytes.strip_prefix(b"\x7fELF").ok_or(Error::NotElf)? {
        [class @ (1 | 2), 1, ..] => 4 * usize::from(*class),
        [] | [_] => return Err(Error::Truncated),
        _ => return Err(Error::NotX86),
    };
    let field = |offset: usize, size| {
        bytes.get(offset..).and_then(|rest| Reader(rest).number(size)).ok_or(Error::Truncated)
    };
    let (machine, table) = (field(18, 2)?, field(24 + word, word)?);
    let (entry_size, count) = (field(30 + 3 * word, 2)?, field(32 + 3 * word, 2)? as usize);
    match count {
        _ if !matches!(machine, 3 | 62) => Err(Error::NotX86),
        _ if entry_size != program_header_size(word) as u64 => Err(Error::NotElf),
        0..=MAX_HEADERS => Ok(Header { word, entry: field(24, word)?, table, count }),
        _ => Err(Error::TooManySegments),
    }
}

fn program_header(bytes: &[u8], word: usize) -> Option<(u32, Segment)> {
    let mut fields = Reader(bytes);
    // In a 64-bit file the flags share the first word with the type.
    let kind = fields.number(word)? as u32;
    let mut next = || fields.number(word);
    let (offset, _virtual) = (next()?, next()?);
    Some((kind, Segment { offset, address: next()?, file_size: next()?, memory_size: next()? }))
}

fn pvh_entry(notes: &[u8]) -> Option<u64> {
    let mut notes = Reader(notes);
    loop {
        let (name_size, size, kind) = (notes.u32()? as usize, notes.u32()? as usize, notes.u32()?);
        let name = &notes.bytes(name_size.next_multiple_of(4))?[..name_size];
        let value = notes.bytes(size.next_multiple_of(4))?;
        if name == b"Xen\0" && kind == XEN_ELFNOTE_PHYS32_ENTRY && matches!(size, 4 | 8) {
            return Reader(value).number(size);
        }
    }
}
