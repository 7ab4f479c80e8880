//! The blocks and the pages that nothing uses.
//!
//! Blocks that have never been used are a short list of ranges, so a disk of any size joins at
//! once. Those that have been returned are bits in a bitmap, in which each further level has a bit
//! for every word of the level below that is not zero. Volumes get the lowest free blocks and pages
//! the highest, which keeps the rest in one piece.

use std::ops::Range;

use super::roots::{Array, Total, number};
use super::{Pool, damaged};
use crate::disks::OFFSET_BITS;
use crate::store::{PAGE, WORDS};
use crate::{BLOCK, Error, MAX_DISKS};

/// This root page has the number of ranges that have never been used, and then their ends.
const UNUSED: u64 = 1;
const MAX_UNUSED: usize = (WORDS - 1) / 2;
const LEVELS: usize = 5;
pub const BLOCKS_PER_DISK: u64 = (1 << OFFSET_BITS) / BLOCK;
pub const MAX_BLOCKS: u64 = MAX_DISKS as u64 * BLOCKS_PER_DISK;
const TOP_WORDS: u64 = MAX_BLOCKS >> (6 * LEVELS);
pub const PAGES_PER_BLOCK: u64 = BLOCK / PAGE as u64;
/// More pages are made when fewer than this are spare.
const STOCK: u64 = 48;
/// Only freeing may take the last of the spare pages, so that it works in a pool that is full.
const KEPT_FOR_FREEING: u64 = 24;
/// Up to this many blocks become pages at once.
const RESTOCK: u64 = 8;

impl Pool {
    fn unused(&mut self) -> Result<Vec<Range<u64>>, Error> {
        let page = self.store.root(UNUSED);
        let count = self.store.get(page, 0)?.min(MAX_UNUSED as u64) as usize;
        let range = |index| match self.store.get_many(page, 1 + 2 * index)? {
            [start, end] if start < end && end <= MAX_BLOCKS => Ok(start..end),
            _ => Err(damaged("a range of free blocks that is none")),
        };
        (0..count).map(range).collect()
    }

    fn set_unused(&mut self, mut ranges: Vec<Range<u64>>) -> Result<(), Error> {
        ranges.retain(|range| !range.is_empty());
        let ends = ranges.iter().flat_map(|range| [range.start, range.end]);
        let words = Vec::from_iter([ranges.len() as u64].into_iter().chain(ends));
        self.store.set_many(self.store.root(UNUSED), 0, &words)
    }

    /// Gives the pool blocks that are new to it, and says whether its list had room for them.
    pub(super) fn add_unused(&mut self, blocks: Range<u64>) -> Result<bool, Error> {
        let mut ranges = self.unused()?;
        ranges.push(blocks);
        let fits = ranges.len() <= MAX_UNUSED;
        if fits { self.set_unused(ranges).map(|()| true) } else { Ok(false) }
    }

    /// Finds the first bit of a level of the bitmap that is set, from `from` on.
    fn first_bit(&mut self, level: usize, from: u64) -> Result<Option<u64>, Error> {
        let mut index = from / 64;
        let mut word = self.read_one(Array::Free(level), index)? & u64::MAX << (from % 64);
        while word == 0 {
            let next = match level + 1 {
                LEVELS => Some(index + 1).filter(|next| *next < TOP_WORDS),
                above => self.first_bit(above, index + 1)?,
            };
            let Some(next) = next else { return Ok(None) };
            (index, word) = (next, self.read_one(Array::Free(level), next)?);
        }
        Ok(Some(index * 64 + u64::from(word.trailing_zeros())))
    }

    /// Finds up to `most` returned blocks in a row, from `from` on.
    fn returned(&mut self, from: u64, most: u64) -> Result<Option<Range<u64>>, Error> {
        if self.total(Total::Returned)? == 0 {
            return Ok(None);
        }
        let Some(start) = self.first_bit(0, from)? else { return Ok(None) };
        let mut end = start;
        loop {
            let ones = (self.read_one(Array::Free(0), end / 64)? >> (end % 64)).trailing_ones();
            end += u64::from(ones);
            if ones == 0 || end % 64 != 0 || end - start >= most {
                return Ok(Some(start..end.min(start + most)));
            }
        }
    }

    /// Sets or clears bits of the bitmap, which must all have the other value.
    fn flip(&mut self, level: usize, bits: Range<u64>, to_free: bool) -> Result<(), Error> {
        for index in bits.start / 64..bits.end.div_ceil(64) {
            let (low, high) = (bits.start.max(index * 64), bits.end.min(index * 64 + 64));
            let mask = u64::MAX >> (64 - (high - low)) << (low % 64);
            let old = self.read_one(Array::Free(level), index)?;
            if old & mask != if to_free { 0 } else { mask } {
                return Err(damaged("a block that is both free and in use"));
            }
            self.write(Array::Free(level), index, &[old ^ mask])?;
            if level + 1 < LEVELS && (old == 0 || old == mask) {
                self.flip(level + 1, index..index + 1, to_free)?;
            }
        }
        Ok(())
    }

    /// Finds the lowest free blocks, up to `most` in a row.
    pub(super) fn next_free(&mut self, most: u64) -> Result<Option<Range<u64>>, Error> {
        if let Some(blocks) = self.returned(0, most)? {
            return Ok(Some(blocks));
        }
        Ok(self.unused()?.first().map(|range| range.start..range.end.min(range.start + most)))
    }

    /// Finds `count` free blocks in a row on the first disk, or else says how many there are.
    pub(super) fn find_extent(&mut self, count: u64) -> Result<Result<Range<u64>, u64>, Error> {
        let mut unused = self.unused()?;
        unused.retain(|range| range.end <= BLOCKS_PER_DISK);
        if let Some(range) = unused.iter().rfind(|range| range.end - range.start >= count) {
            return Ok(Ok(range.end - count..range.end));
        }
        let mut largest = unused.iter().map(|range| range.end - range.start).max().unwrap_or(0);
        let mut from = 0;
        while let Some(range) = self.returned(from, count)?.filter(|it| it.end <= BLOCKS_PER_DISK) {
            // Blocks that were never used may follow.
            let next = unused.iter().find(|next| next.start == range.end);
            let length = next.map_or(range.end, |next| next.end) - range.start;
            if length >= count {
                return Ok(Ok(range.start..range.start + count));
            }
            (largest, from) = (largest.max(length), range.end);
        }
        Ok(Err(largest))
    }

    /// Takes blocks that one of the searches has just found.
    pub(super) fn take(&mut self, mut blocks: Range<u64>) -> Result<(), Error> {
        self.store.disks.address_of(blocks.start, blocks.end - blocks.start)?;
        if blocks.start < self.zeroed.end && self.zeroed.start < blocks.end {
            self.zeroed.start = blocks.end.min(self.zeroed.end);
        }
        let mut ranges = self.unused()?;
        if let Some(range) = ranges.iter_mut().find(|range| range.contains(&(blocks.end - 1))) {
            let within = blocks.start.max(range.start);
            *range =
                if within == range.start { blocks.end..range.end } else { range.start..within };
            blocks.end = within;
            self.set_unused(ranges)?;
        }
        if !blocks.is_empty() {
            self.add_to_total(Total::Returned, blocks.start as i64 - blocks.end as i64)?;
            self.flip(0, blocks, false)?;
        }
        Ok(())
    }

    pub(super) fn give_back(&mut self, blocks: Range<u64>) -> Result<(), Error> {
        self.restock()?;
        self.add_to_total(Total::Returned, (blocks.end - blocks.start) as i64)?;
        self.flip(0, blocks, true)
    }

    /// Makes sure of the spare pages for one write to an array, if any block is free.
    pub(super) fn restock(&mut self) -> Result<(), Error> {
        while self.total(Total::SparePages)? < STOCK {
            let blocks = match self.unused()?.last() {
                Some(range) => range.start.max(range.end.saturating_sub(RESTOCK))..range.end,
                None => match self.returned(0, RESTOCK)? {
                    Some(blocks) => blocks,
                    None => break,
                },
            };
            self.take(blocks.clone())?;
            self.add_to_total(Total::PageBlocks, (blocks.end - blocks.start) as i64)?;
            self.add_pages(blocks.start * PAGES_PER_BLOCK..blocks.end * PAGES_PER_BLOCK)?;
        }
        Ok(())
    }

    /// As [`Self::restock`], at the start of a change that frees nothing.
    pub(super) fn need_pages(&mut self) -> Result<(), Error> {
        self.restock()?;
        if self.total(Total::SparePages)? > KEPT_FOR_FREEING { Ok(()) } else { Err(no_pages()) }
    }

    /// Makes spare pages of places that have held none.
    pub(super) fn add_pages(&mut self, pages: Range<u64>) -> Result<(), Error> {
        pages.rev().try_for_each(|page| {
            self.store.begin_page(page);
            self.return_page(page)
        })
    }

    /// Returns a page of zeros.
    pub(super) fn take_page(&mut self) -> Result<u64, Error> {
        let page = self.total(Total::FirstSparePage)?;
        if page == 0 {
            return Err(no_pages());
        }
        let next = number(self.store.get(page, 0)?)?;
        self.set_total(Total::FirstSparePage, next)?;
        self.add_to_total(Total::SparePages, -1)?;
        self.store.set(page, 0, 0).map(|()| page)
    }

    /// The page must hold only zeros.
    pub(super) fn return_page(&mut self, page: u64) -> Result<(), Error> {
        let next = self.total(Total::FirstSparePage)?;
        self.store.set(page, 0, next)?;
        self.set_total(Total::FirstSparePage, page)?;
        self.add_to_total(Total::SparePages, 1)
    }
}

fn no_pages() -> Error {
    Error::Full { wanted: PAGE as u64, available: 0 }
}
