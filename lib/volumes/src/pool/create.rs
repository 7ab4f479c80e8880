//! Makes a pool on a disk, and gives it further disks.
//!
//! A blank disk and one of format 1 are treated alike. No byte of a volume moves: each partition
//! becomes a volume whose map is its extent. The store is written where the old table has nothing,
//! which on a full disk is its first and last MiB. Then one update of the table commits it all, so
//! a power cut leaves the old format or the new.

use std::ops::Range;

use super::Pool;
use super::catalog::{Record, State};
use super::free::BLOCKS_PER_DISK;
use super::roots::{DISK_ENDS, Total, number};
use crate::disks::Disks;
use crate::format1::{self, Partition};
use crate::gpt::{ALIGNMENT, Gpt};
use crate::layout::Membership;
use crate::random::random_id;
use crate::store::{FIXED_PAGES, PAGE, Store};
use crate::{BLOCK, Error};

const STORE_BLOCKS: u64 = (FIXED_PAGES * PAGE as u64).div_ceil(BLOCK);
/// With fewer free blocks in a row than this, the records start out in the disk's margins.
const AMPLE: u64 = 4 * STORE_BLOCKS;

fn blocks_of(partition: &Partition) -> Range<u64> {
    partition.offset / BLOCK..(partition.offset + partition.bytes).div_ceil(BLOCK)
}

fn pages_within(bytes: &Range<u64>) -> Range<u64> {
    bytes.start.div_ceil(PAGE as u64)..bytes.end / PAGE as u64
}

impl Pool {
    /// The disk has a table of version 0 or 1.
    pub(crate) fn create(disk: Gpt) -> Result<Self, Error> {
        let (partitions, usable, margins) =
            (format1::partitions(&disk)?, disk.usable(), disk.margins());
        let (mut start, end) = (usable.start / BLOCK, usable.end / BLOCK);
        let gap_before = |next: Range<u64>| std::mem::replace(&mut start, next.end)..next.start;
        let taken = partitions.iter().map(blocks_of).chain(std::iter::once(end..end));
        let mut gaps = Vec::from_iter(taken.map(gap_before));
        let roomy = gaps.iter_mut().rfind(|gap| gap.end - gap.start >= AMPLE);
        let is_roomy = roomy.is_some();
        let store = roomy.map_or(pages_within(&margins[1]).start, |gap| {
            gap.end -= STORE_BLOCKS;
            gap.end * BLOCK / PAGE as u64
        });

        let membership = Membership { pool: random_id()?, index: 0, store };
        let store = Store::create(Disks::new(vec![disk]), membership.pool, store);
        let mut pool = Self::with(store, membership);
        pool.set_total(Total::Disks, 1)?;
        pool.set_total(Total::Blocks, end - usable.start / BLOCK)?;
        pool.store.set(pool.store.root(0), DISK_ENDS, usable.end)?;
        match is_roomy {
            true => pool.set_total(Total::PageBlocks, STORE_BLOCKS)?,
            false => pool.add_pages(pages_within(&margins[0]))?,
        }
        gaps.into_iter().try_for_each(|gap| pool.add_unused(gap).map(drop))?;
        (0..).zip(&partitions).try_for_each(|(extent, it)| pool.convert(extent, it))?;
        pool.store.checkpoint()?;
        pool.publish()?;
        Ok(pool)
    }

    fn convert(&mut self, extent: u8, partition: &Partition) -> Result<(), Error> {
        let Partition { owner, id, ref name, offset, bytes, origin, state } = *partition;
        let (account, blocks) = (self.open_account(owner)?, blocks_of(partition));
        let mut record = Record::new(account, id, name, bytes)?;
        record.root = self.map_extent(extent, blocks.clone())?;
        (record.origin, record.reserved, record.mapped) = (origin, true, record.blocks());
        self.charge(account, (record.mapped * BLOCK) as i64)?;
        self.place(&mut record)?;

        // The rest of its last block was free, and would show if the volume grew.
        let tail = (offset + bytes).next_multiple_of(self.sector_size());
        let zeros = self.buffer.take((blocks.end * BLOCK - tail) as usize);
        if !zeros.is_empty() {
            zeros.fill(0);
            self.store.disks.write(tail, zeros)?;
        }
        if state == format1::State::Scratch {
            return self.doom(record);
        }
        if self.by_name(owner, name)?.is_some() {
            return Err(Error::Damaged(format!(
                "two partitions of one Toolstack are called {name}"
            )));
        }
        if state == format1::State::Ready {
            (record.state, record.converted) = (State::Complete, record.mapped);
        }
        self.list(&mut record)
    }

    /// Gives the pool the blocks of the disks that are new to it or have grown.
    pub(super) fn take_up_disks(&mut self) -> Result<(), Error> {
        let (page, count) = (self.store.root(0), self.store.disks.all.len());
        for index in 0..count {
            let (end, known) = (
                self.store.disks.all[index].usable().end,
                number(self.store.get(page, DISK_ENDS + index)?)?,
            );
            if end < known {
                return Err(Error::Damaged("the pool's records describe a larger disk".into()));
            }
            // The store may lie in what was the disk's last MiB, which need not have been aligned.
            let start = if known == 0 { ALIGNMENT } else { known + 2 * ALIGNMENT };
            let base = index as u64 * BLOCKS_PER_DISK;
            if start < end && self.add_unused(base + start / BLOCK..base + end / BLOCK)? {
                self.add_to_total(Total::Blocks, ((end - start) / BLOCK) as i64)?;
                self.store.set(page, DISK_ENDS + index, end)?;
            }
        }
        self.set_total(Total::Disks, count as u64)
    }
}
