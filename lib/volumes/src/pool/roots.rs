//! The pool's first page, which has its totals and the roots of its arrays.
//!
//! An array has any number of words, which are zero until they are set. It is a tree of pages that
//! grows at its root, so a short array is one page.

use super::{Pool, damaged};
use crate::store::WORDS;
use crate::{Error, MAX_DISKS};

/// No count, size or address that the pool stores has more bits, so no sum of them overflows.
const NUMBER_BITS: u32 = 54;
pub const FAN_OUT: u64 = WORDS as u64;
const HEIGHT_BITS: u32 = 3;
const MAX_HEIGHT: usize = 6;
/// A tree of each height has this many leaves.
pub const SPAN: [u64; MAX_HEIGHT + 1] = {
    let (mut spans, mut height) = ([1; MAX_HEIGHT + 1], 1);
    while height <= MAX_HEIGHT {
        spans[height] = FAN_OUT.pow(height as u32);
        height += 1;
    }
    spans
};

/// Each is the index of its word.
#[derive(Clone, Copy)]
pub enum Total {
    Disks,
    /// All disks together have this many blocks.
    Blocks,
    /// This many of those hold pages.
    PageBlocks,
    /// This many pages are the nodes of maps, which their owners pay for.
    MapPages,
    /// All accounts together use this many bytes.
    Used,
    SparePages,
    FirstSparePage,
    Accounts,
    Slots,
    /// A link to a slot is its number plus one, and 0 is none.
    FirstFreeSlot,
    /// This links to the volume that is a partition, until its last block is free.
    UpdatesSlot,
    /// This many blocks are in the bitmap of free ones.
    Returned,
}

const ARRAYS: usize = 16;
/// From this word on, each disk has the offset up to which the pool has taken it up.
pub const DISK_ENDS: usize = 64;
const _: () = assert!(DISK_ENDS + MAX_DISKS <= WORDS);

#[derive(Clone, Copy)]
pub enum Array {
    Accounts,
    Records,
    Buckets,
    /// This has for each account the pages that its maps have had and do not have now.
    FormerMapPages,
    /// These have a level of the bitmap of free blocks, of which there are at most 8.
    Free(usize),
    /// These have a kind of thing that is shared, of which there are at most 8.
    FewReferences(usize),
    ManyReferences(usize),
}

impl Array {
    fn word(self) -> usize {
        ARRAYS
            + match self {
                Self::Accounts => 0,
                Self::Records => 1,
                Self::Buckets => 2,
                Self::FormerMapPages => 3,
                Self::Free(level) => 8 + level,
                Self::FewReferences(kind) => 16 + kind,
                Self::ManyReferences(kind) => 24 + kind,
            }
    }
}

pub fn number(word: u64) -> Result<u64, Error> {
    if word >> NUMBER_BITS == 0 { Ok(word) } else { Err(damaged("a number that is too large")) }
}

impl Pool {
    pub(super) fn total(&mut self, total: Total) -> Result<u64, Error> {
        number(self.store.get(self.store.root(0), total as usize)?)
    }

    pub(super) fn set_total(&mut self, total: Total, value: u64) -> Result<(), Error> {
        self.store.set(self.store.root(0), total as usize, value)
    }

    pub(super) fn add_to_total(&mut self, total: Total, amount: i64) -> Result<(), Error> {
        let value = self.total(total)?.saturating_add_signed(amount);
        self.set_total(total, value)
    }

    /// Returns an array's top page and its height, which is 0 while it has no page.
    fn top(&mut self, array: Array) -> Result<(u64, usize), Error> {
        let root = number(self.store.get(self.store.root(0), array.word())?)?;
        let height = root as usize % (1 << HEIGHT_BITS);
        if height > MAX_HEIGHT {
            return Err(damaged("an array that is too tall"));
        }
        Ok((root >> HEIGHT_BITS, height))
    }

    /// Reads words of an array that lie in one page.
    pub(super) fn read<const N: usize>(
        &mut self,
        array: Array,
        index: u64,
    ) -> Result<[u64; N], Error> {
        let (mut page, height) = self.top(array)?;
        if height == 0 || index >= SPAN[height] {
            return Ok([0; N]);
        }
        for level in (1..height).rev() {
            page = self.store.get(page, (index / SPAN[level] % FAN_OUT) as usize)?;
            if page == 0 {
                return Ok([0; N]);
            }
        }
        self.store.get_many(page, (index % FAN_OUT) as usize)
    }

    pub(super) fn read_one(&mut self, array: Array, index: u64) -> Result<u64, Error> {
        self.read(array, index).map(|[word]| word)
    }

    /// Writes words of an array that lie in one page. It takes no block for the pages that it may
    /// need, so that it cannot change the bitmap of free blocks under its caller.
    pub(super) fn write(&mut self, array: Array, index: u64, words: &[u64]) -> Result<(), Error> {
        let needed = (1..=MAX_HEIGHT).find(|height| index < SPAN[*height]);
        let needed = needed.ok_or_else(|| damaged("an index that is too large"))?;
        let (mut page, mut height) = self.top(array)?;
        while height < needed {
            let below = std::mem::replace(&mut page, self.take_page()?);
            self.store.set(page, 0, below)?;
            height = if height == 0 { needed } else { height + 1 };
            self.store.set(
                self.store.root(0),
                array.word(),
                page << HEIGHT_BITS | height as u64,
            )?;
        }
        for level in (1..height).rev() {
            let (above, slot) = (page, (index / SPAN[level] % FAN_OUT) as usize);
            page = self.store.get(above, slot)?;
            if page == 0 {
                page = self.take_page()?;
                self.store.set(above, slot, page)?;
            }
        }
        self.store.set_many(page, (index % FAN_OUT) as usize, words)
    }
}
