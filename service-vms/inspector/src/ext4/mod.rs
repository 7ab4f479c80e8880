//! Reads ext2, ext3 and ext4, as Linux would show them after it has replayed the journal.
//! `Documentation/filesystems/ext4` in Linux's source has the format.

mod attributes;
mod folder;
mod inode;
mod journal;
mod runs;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use crate::disk::{Error, Result, Version, le};
pub use inode::Inode;
use journal::Logged;
pub use runs::Run;

/// The bytes before the superblock are a boot loader's.
pub const BOOT_BYTES: u64 = 1024;
const SUPERBLOCK_BYTES: usize = 1024;
const ROOT: u32 = 2;

const HAS_JOURNAL: u64 = 0x4;
const FAST_COMMIT: u64 = 0x400;
const FILETYPE: u64 = 0x2;
const NEEDS_RECOVERY: u64 = 0x4;
const WIDE: u64 = 0x80;
/// These are also `extent`, `mmp`, `flex_bg`, `metadata_csum_seed` and `large_dir`.
const KNOWN: u64 = FILETYPE | NEEDS_RECOVERY | WIDE | 0x40 | 0x100 | 0x200 | 0x2000 | 0x4000;
const REFUSED: [(u64, &str); 7] = [
    (0x8, "the feature journal_dev"),
    (0x10, "the feature meta_bg"),
    (0x400, "the feature ea_inode"),
    (0x8000, "the feature inline_data"),
    (0x1_0000, "the feature encrypt"),
    (0x2_0000, "the feature casefold"),
    (!KNOWN, "an unknown feature"),
];

pub struct Filesystem<'a> {
    disk: &'a Version<'a>,
    area: Range<u64>,
    superblock: Vec<u8>,
    /// These are in bytes.
    block: u64,
    size: u64,
    /// These blocks have newer content in the journal.
    replayed: BTreeMap<u64, Logged>,
}

impl<'a> Filesystem<'a> {
    pub fn open(disk: &'a Version<'a>, area: &Range<u64>) -> Result<Self> {
        let (superblock, replayed) = Default::default();
        let size = area.end - area.start;
        let mut it = Self { disk, area: area.clone(), superblock, block: 1024, size, replayed };
        if size < BOOT_BYTES + SUPERBLOCK_BYTES as u64 {
            return Err(Error::NoFilesystem);
        }
        it.read_superblock()?;
        let (block, needs_recovery) = (it.block, it.field::<4>(0x60) & NEEDS_RECOVERY != 0);
        if it.field::<4>(0x5c) & HAS_JOURNAL != 0 {
            if needs_recovery && it.field::<4>(0x5c) & FAST_COMMIT != 0 {
                return Err(Error::Unsupported("fast commits to replay"));
            }
            it.replayed = journal::replay(&it, it.field::<4>(0xe0) as u32, needs_recovery)?;
            it.read_superblock()?;
        }
        if it.block == block { Ok(it) } else { Err(Error::Damaged("two sizes of block")) }
    }

    fn read_superblock(&mut self) -> Result<()> {
        self.superblock = self.read(BOOT_BYTES, SUPERBLOCK_BYTES)?;
        let features = self.field::<4>(0x60);
        if self.field::<2>(0x38) != 0xef53 {
            return Err(Error::NoFilesystem);
        } else if let Some((_, name)) = REFUSED.iter().find(|(bits, _)| features & bits != 0) {
            return Err(Error::Unsupported(name));
        } else if self.field::<4>(0x18) > 2
            || self.field::<4>(0x4c) != 1
            || features & FILETYPE == 0
        {
            return Err(Error::Unsupported("blocks of over 4 KiB, or a format from before 1999"));
        }
        self.block = 1024 << self.field::<4>(0x18);
        let high = if features & WIDE != 0 { self.field::<4>(0x150) } else { 0 };
        self.size = (high << 32 | self.field::<4>(0x4)).saturating_mul(self.block);
        let is_sound = self.size <= self.area.end - self.area.start
            && self.field::<4>(0x28) > 0
            && [(self.inode_bytes(), 128), (self.descriptor_bytes(), 32)].iter().all(
                |(size, least)| size.is_power_of_two() && (*least..=self.block).contains(size),
            );
        if is_sound { Ok(()) } else { Err(Error::Damaged("a superblock with impossible sizes")) }
    }

    fn field<const N: usize>(&self, at: usize) -> u64 {
        le::<N>(&self.superblock, at)
    }

    fn is_wide(&self) -> bool {
        self.field::<4>(0x60) & WIDE != 0
    }

    fn inode_bytes(&self) -> u64 {
        self.field::<2>(0x58)
    }

    fn descriptor_bytes(&self) -> u64 {
        if self.is_wide() { self.field::<2>(0xfe) } else { 32 }
    }

    /// Says where on the disk the filesystem starts.
    pub fn start(&self) -> u64 {
        self.area.start
    }

    pub fn end(&self) -> u64 {
        self.area.start + self.size
    }

    /// Returns the bytes of the disk that a run has.
    pub fn place(&self, run: &Run) -> Range<u64> {
        self.start() + run.place..self.start() + run.place + run.bytes
    }

    /// Returns the folder that Linux last had it on. That is empty if it has never been used.
    pub fn mounted_on(&self) -> &[u8] {
        self.superblock[0x88..0xc8].split(|byte| *byte == 0).next().unwrap_or_default()
    }

    pub fn is_replayed(&self, bytes: &Range<u64>) -> bool {
        self.replayed
            .range(bytes.start / self.block..bytes.end.div_ceil(self.block))
            .next()
            .is_some()
    }

    /// `offset` counts from the filesystem's start.
    pub fn read(&self, mut offset: u64, length: usize) -> Result<Vec<u8>> {
        let end = offset.checked_add(length as u64).filter(|end| *end <= self.size);
        let end = end.ok_or(Error::Damaged("a block beyond its end"))?;
        if !self.is_replayed(&(offset..end)) {
            return self.disk.read(self.start() + offset, length);
        }
        let mut bytes = Vec::new();
        while offset < end {
            let (number, within) = (offset / self.block, offset % self.block);
            let logged = self.replayed.get(&number);
            let place = logged.map_or(number * self.block, |logged| logged.place);
            let mut block = self.disk.read(self.start() + place, self.block as usize)?;
            logged.inspect(|logged| logged.restore(&mut block));
            let count = (self.block - within).min(end - offset);
            bytes.extend_from_slice(&block[within as usize..][..count as usize]);
            offset += count;
        }
        Ok(bytes)
    }

    fn read_block(&self, number: u64) -> Result<Vec<u8>> {
        self.read(number.saturating_mul(self.block), self.block as usize)
    }

    pub fn root(&self) -> Result<Inode> {
        Some(self.inode(ROOT)?).filter(Inode::is_folder).ok_or(Error::Damaged("no root folder"))
    }

    pub fn inode(&self, number: u32) -> Result<Inode> {
        let index = u64::from(number).checked_sub(1).filter(|index| *index < self.field::<4>(0));
        let index = index.ok_or(Error::Damaged("an inode beyond its tables"))?;
        let (group, slot) = (index / self.field::<4>(0x28), index % self.field::<4>(0x28));
        let descriptors = (BOOT_BYTES / self.block + 1) * self.block;
        let size = self.descriptor_bytes();
        let descriptor = self.read(descriptors + group * size, size as usize)?;
        let table = le::<4>(&descriptor, 0x28) << 32 | le::<4>(&descriptor, 0x8);
        let place = table.saturating_mul(self.block).saturating_add(slot * self.inode_bytes());
        Inode::new(number, self.read(place, self.inode_bytes() as usize)?)
    }
}
