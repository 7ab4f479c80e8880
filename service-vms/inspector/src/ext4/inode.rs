//! The fields of an inode.

use alloc::vec::Vec;

use crate::disk::{Error, Result, le};

/// Every inode has this many bytes, and may have more.
const OLD_BYTES: usize = 128;
/// These flags say how an inode is stored: `index`, `huge_file` and `extents`.
const LAYOUT_FLAGS: u64 = 0x1000 | 0x4_0000 | EXTENTS;
const EXTENTS: u64 = 0x8_0000;
/// These are `encrypt`, `ea_inode`, `inline_data` and `casefold`.
const REFUSED_FLAGS: u64 = 0x800 | 0x20_0000 | 0x1000_0000 | 0x4000_0000;

const FOLDER: u64 = 4;
const FILE: u64 = 8;
const LINK: u64 = 10;

pub struct Inode {
    pub number: u32,
    bytes: Vec<u8>,
}

impl Inode {
    pub(super) fn new(number: u32, bytes: Vec<u8>) -> Result<Self> {
        let inode = Self { number, bytes };
        if le::<2>(&inode.bytes, 0x1a) == 0 || inode.kind() == 0 {
            return Err(Error::Damaged("a name for a deleted file"));
        } else if inode.flags() & REFUSED_FLAGS != 0 {
            return Err(Error::Unsupported("a file that is encrypted, or lies in its inode"));
        }
        Ok(inode)
    }

    fn kind(&self) -> u64 {
        le::<2>(&self.bytes, 0) >> 12
    }

    fn flags(&self) -> u64 {
        le::<4>(&self.bytes, 0x20)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FOLDER
    }

    pub fn is_link(&self) -> bool {
        self.kind() == LINK
    }

    pub(super) fn has_extents(&self) -> bool {
        self.flags() & EXTENTS != 0
    }

    /// Returns its kind and mode, its owner, its group, and the flags of `chattr`.
    pub fn rights(&self) -> [u64; 4] {
        let id = |low, high| le::<2>(&self.bytes, high) << 16 | le::<2>(&self.bytes, low);
        [le::<2>(&self.bytes, 0), id(0x2, 0x78), id(0x18, 0x7a), self.flags() & !LAYOUT_FLAGS]
    }

    pub fn size(&self) -> u64 {
        le::<4>(&self.bytes, 0x6c) << 32 | le::<4>(&self.bytes, 0x4)
    }

    /// Returns the two fields of its `mtime`.
    pub fn modified(&self) -> [u64; 2] {
        [le::<4>(&self.bytes, 0x10), le::<4>(&self.bytes[..self.fields_end()], 0x88)]
    }

    fn fields_end(&self) -> usize {
        (OLD_BYTES + le::<2>(&self.bytes, 0x80) as usize).min(self.bytes.len())
    }

    /// Returns the room for the root of its map.
    pub(super) fn map(&self) -> &[u8] {
        &self.bytes[0x28..0x64]
    }

    /// Returns what it has there in place of a map: a short link's target, or a device's numbers.
    pub fn held(&self) -> Option<&[u8]> {
        match self.kind() {
            FOLDER | FILE => None,
            LINK => self.map().get(..self.size() as usize).filter(|it| it.len() < self.map().len()),
            _ => Some(&self.map()[..8]),
        }
    }

    /// Returns the room behind its fields, which may have attributes.
    pub(super) fn spare(&self) -> &[u8] {
        &self.bytes[self.fields_end()..]
    }

    pub(super) fn attribute_block(&self, is_wide: bool) -> u64 {
        (if is_wide { le::<2>(&self.bytes, 0x76) << 32 } else { 0 }) | le::<4>(&self.bytes, 0x68)
    }
}
