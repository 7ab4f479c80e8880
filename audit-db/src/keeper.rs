//! Keeps the records of a host that has no database, in the spool that a shipper later empties.
//!
//! Nothing may stop such a host from running guests. So a full spool gives up its oldest records,
//! and with no disk the records wait in memory. It trusts the disk as far as [`crate::spool`] does.

use std::collections::VecDeque;

use crate::Record;
use crate::shipper::{BATCH, Backlog, Error, Ring};
use crate::spool::Spool;

/// The most records that wait in memory for a disk.
pub const MAX_IN_MEMORY: usize = 4096;

/// The records are in order: those of the spool, those in memory, and those in Xen's ring.
#[derive(Default)]
pub struct Keeper {
    spool: Option<Spool>,
    memory: VecDeque<Record>,
    acknowledged: u64,
    /// How many records the last round left in the ring.
    left: usize,
    /// How many this keeper has given up. It keeps a reader's place while the oldest go.
    given_up: u64,
}

impl Keeper {
    pub fn use_spool(&mut self, spool: Spool) {
        self.spool = Some(spool);
    }

    /// How many records it has.
    pub fn waiting(&self) -> usize {
        self.spool.as_ref().map_or(0, Spool::len) + self.memory.len() + self.left
    }

    /// How many records of its boot came before the oldest that it has.
    pub fn dropped(&self) -> u64 {
        let spooled = self.spool.as_ref().and_then(Spool::first_sequence);
        spooled.or(self.memory.front().map(|it| it.sequence)).map_or(0, |it| it.saturating_sub(1))
    }

    /// Empties the ring into the spool. A disk that is `held` would block, and is not touched.
    pub fn keep(&mut self, ring: &mut impl Ring, held: bool) -> Result<Backlog, Error> {
        let stored = if held { Ok(Backlog::InRing) } else { self.store(ring) };
        if !matches!(stored, Ok(Backlog::Spooled)) {
            self.remember(ring)?;
        }
        stored
    }

    fn store(&mut self, ring: &mut impl Ring) -> Result<Backlog, Error> {
        let Some(spool) = &mut self.spool else { return Ok(Backlog::InRing) };
        let mut add = |records: &[Record]| {
            self.given_up += spool.make_room(records.len())? as u64;
            spool.add(records)
        };
        while !self.memory.is_empty() {
            let added = add(self.memory.make_contiguous())?;
            self.memory.drain(..added);
        }
        loop {
            let records = ring.read(self.acknowledged).map_err(Error::Ring)?;
            self.left = records.len();
            match records[..add(&records)?].last() {
                Some(last) => self.acknowledged = last.sequence,
                None => return Ok(Backlog::Spooled),
            }
        }
    }

    /// Takes only whole batches, because the ring outlasts a rollback and this memory does not.
    fn remember(&mut self, ring: &mut impl Ring) -> Result<(), Error> {
        loop {
            let records = ring.read(self.acknowledged).map_err(Error::Ring)?;
            self.left = records.len();
            let Some(last) = records.get(BATCH - 1..).and_then(<[_]>::last) else { return Ok(()) };
            self.acknowledged = last.sequence;
            self.memory.extend(records);
            let excess = self.memory.len().saturating_sub(MAX_IN_MEMORY);
            self.memory.drain(..excess);
            // While the spool has records, these were not the oldest, and a reader is before them.
            if self.spool.as_ref().is_none_or(Spool::is_empty) {
                self.given_up += excess as u64;
            }
        }
    }

    /// At most `limit` records from the place `from` on, and the next place unless they are the last.
    pub fn read(
        &mut self,
        ring: &mut impl Ring,
        from: u64,
        limit: usize,
    ) -> Result<(Vec<Record>, Option<u64>), Error> {
        let index = usize::try_from(from.saturating_sub(self.given_up)).unwrap_or(usize::MAX);
        let place = |index: usize| self.given_up + index as u64;
        let spooled = self.spool.as_ref().map_or(0, Spool::len);
        if let Some(spool) = self.spool.as_ref().filter(|_| index < spooled) {
            let end = spooled.min(index + limit);
            return Ok((spool.records(index..end)?, Some(place(end))));
        }
        let in_ring = ring.read(self.acknowledged).map_err(Error::Ring)?;
        let mut rest = self.memory.iter().chain(&in_ring).skip(index - spooled);
        let records = Vec::from_iter(rest.by_ref().take(limit).cloned());
        Ok((records, rest.next().map(|_| place(index + limit))))
    }
}
