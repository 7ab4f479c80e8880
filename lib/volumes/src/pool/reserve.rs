//! Gives reserved volumes all of their blocks, zeroed, a little at a time. What a volume has so far
//! is all the record of progress that a rollback needs.

use std::ops::Range;

use super::Pool;
use super::catalog::Record;
use super::reclaim::STEP;
use super::roots::Total;
use crate::gpt::ENTRIES;
use crate::{BLOCK, Error};

/// The extents before this one are those of converted volumes.
const UPDATES_EXTENT: u8 = ENTRIES as u8;

impl Pool {
    /// Takes a reserved volume a step towards having that many blocks. The caller saves the record.
    pub(super) fn fill(&mut self, record: &mut Record, blocks: u64) -> Result<(), Error> {
        let (mut step, account) = (STEP.min(blocks.saturating_sub(record.mapped)), record.account);
        if record.plain {
            let start = self.extent(UPDATES_EXTENT)?.start + record.mapped;
            record.mapped += step;
            return if step > 0 { self.store.disks.zero(start, step) } else { Ok(()) };
        }
        if step > 0 {
            self.admit(account, (blocks - record.mapped) * BLOCK)?;
        }
        while step > 0 && !self.store.is_crowded() {
            self.need_pages()?;
            let free = self.next_free(step)?.ok_or(Error::Full { wanted: BLOCK, available: 0 })?;
            self.take(free.clone())?;
            self.store.disks.zero(free.start, free.end - free.start)?;
            for block in free {
                self.charge(account, BLOCK as i64)?;
                record.root = self.assign(account, record.root, record.mapped, block)?;
                (record.mapped, step) = (record.mapped + 1, step - 1);
            }
        }
        Ok(())
    }

    /// Gives a record that has a slot its blocks in one piece, which are not zeroed yet.
    pub(super) fn make_plain(&mut self, record: &mut Record) -> Result<(), Error> {
        let wanted = record.blocks() * BLOCK;
        self.admit(record.account, wanted)?;
        let blocks = match self.find_extent(record.blocks())? {
            Ok(blocks) => blocks,
            Err(largest) => {
                let owner = self.account(record.account)?.owner;
                let free = self.space(owner)?.free;
                return Err(Error::NoSpace { wanted, largest: largest * BLOCK, free });
            }
        };
        self.take(blocks.clone())?;
        self.charge(record.account, wanted as i64)?;
        (record.root, record.plain) = (self.map_extent(UPDATES_EXTENT, blocks)?, true);
        self.set_total(Total::UpdatesSlot, record.slot + 1)
    }

    /// Returns the bytes of the first disk that are to be a partition.
    pub(super) fn updates_partition(&mut self) -> Result<Option<Range<u64>>, Error> {
        let Some(slot) = self.total(Total::UpdatesSlot)?.checked_sub(1) else { return Ok(None) };
        let (record, start) = (self.record(slot)?, self.extent(UPDATES_EXTENT)?.start * BLOCK);
        Ok((record.is_listed() && record.is_zeroed()).then_some(start..start + record.bytes))
    }
}
