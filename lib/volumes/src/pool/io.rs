//! Reads and writes volumes, a batch at a time. Trusts its caller for which volume a frontend has.
//!
//! A write to a block that is the volume's own goes to its place, and changes no record. Any other
//! gets a free block, and no map may lead there until the block holds nothing of its earlier user:
//!
//! | The write | Gets | And its batch |
//! |---|---|---|
//! | Goes to an unmapped block | A block that was zeroed and flushed beforehand | Writes the data and the log together, and flushes once |
//! | Covers a part of a shared block | A copy of that block | Flushes the data, writes the log, and flushes again |
//! | Covers a whole shared block | Any block | The same |
//!
//! On a drive that has no command for zeroing, an unmapped block is treated like a shared one.

use std::ops::Range;

use super::Pool;
use super::catalog::{Key, Record};
use crate::medium::Operation;
use crate::{BLOCK, Error};

/// This many free blocks are zeroed at once, on a drive that has a command for that.
const ZEROED_AHEAD: u64 = 64;
/// Fewer than this are not worth a flush of their own.
const FEWEST_ZEROED: u64 = 8;
/// A batch copies or zeroes about this many blocks at most.
const MAX_FILLS: usize = 16;

pub struct Io<'a> {
    pub volume: Key,
    pub write: bool,
    pub offset: u64,
    pub data: &'a mut [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A write is on the disk, and flushed.
    Done,
    /// A read has found no mapped block, and has left its buffer as it was.
    Zeros,
    /// It is not done, or not all of it. It can go first in the next batch.
    Later,
    /// It needs more room than its owner has. Some may come from volumes that are being freed.
    Full {
        is_freeing: bool,
    },
    Failed,
}

/// A part of a request, and its address unless it is unmapped.
struct Piece {
    address: Option<u64>,
    length: usize,
}

/// What a batch must do to its new blocks.
#[derive(Default)]
struct Plan {
    /// Each of these is filled from another block, or with zeros.
    fills: Vec<(u64, Option<u64>)>,
    /// Each of these keeps its earlier bytes until the one write that covers it is done.
    raw: Vec<u64>,
    /// Each of these may seem to be another volume's own, but is not until the commit.
    released: Vec<u64>,
}

impl Pool {
    /// Carries out requests in any order. After one that must wait, none of its volume is done.
    pub fn serve(&mut self, requests: &mut [Io]) -> Vec<Outcome> {
        let outcomes = self.try_serve(requests);
        outcomes.unwrap_or_else(|_| {
            self.undo(0);
            vec![Outcome::Failed; requests.len()]
        })
    }

    fn try_serve(&mut self, requests: &mut [Io]) -> Result<Vec<Outcome>, Error> {
        let mut written = Vec::from_iter(requests.iter().filter(|it| it.write).map(|it| it.volume));
        written.sort_unstable();
        written.dedup();
        self.drop_stamps(&written)?;

        let (mut plan, mut waiting) = (Plan::default(), Vec::new());
        let (mut outcomes, mut operations, mut parents) = (Vec::new(), Vec::new(), Vec::new());
        for (index, request) in requests.iter_mut().enumerate() {
            let placed = match waiting.contains(&request.volume) {
                true => Err(Outcome::Later),
                false => self.place_or_undo(request, &mut plan),
            };
            if let Err(Outcome::Later | Outcome::Full { .. }) = placed {
                waiting.push(request.volume);
            }
            outcomes.push(*placed.as_ref().err().unwrap_or(&Outcome::Done));
            let (write, mut rest) = (request.write, &mut *request.data);
            for Piece { address, length } in placed.unwrap_or_default() {
                let data;
                (data, rest) = rest.split_at_mut(length);
                let Some(offset) = address else {
                    data.fill(0);
                    continue;
                };
                operations.push(Operation { write, offset, data, succeeded: false });
                parents.push(index);
            }
        }
        for (index, succeeded) in parents.into_iter().zip(self.carry_out(&plan, operations)?) {
            if !succeeded {
                outcomes[index] = Outcome::Failed;
            }
        }
        Ok(outcomes)
    }

    /// A stamp must be gone from the disk before the content that it stands for changes.
    pub(super) fn drop_stamps(&mut self, volumes: &[Key]) -> Result<(), Error> {
        self.transaction(|pool| {
            for &key in volumes {
                // A volume that cannot be found fails its own requests, and no others.
                let found = pool.by_key(key).ok();
                if let Some(record) = found.filter(|it| it.stamp.is_some() && !it.read_only) {
                    pool.save(&Record { stamp: None, ..record })?;
                }
            }
            Ok(())
        })
    }

    fn place_or_undo(&mut self, request: &Io, plan: &mut Plan) -> Result<Vec<Piece>, Outcome> {
        let mut record = self.by_key(request.volume).map_err(|_| Outcome::Failed)?;
        let end = request.offset.checked_add(request.data.len() as u64);
        let end = end
            .filter(|end| *end <= record.blocks() * BLOCK && !(request.write && record.read_only));
        let range = request.offset..end.ok_or(Outcome::Failed)?;
        let marks = (self.store.mark(), plan.fills.len(), plan.raw.len());
        let refusal = match self.place_all(&mut record, request.write, range, plan) {
            Ok(Some(pieces)) => match pieces[..] {
                [Piece { address: None, .. }] => Outcome::Zeros,
                _ => return Ok(pieces),
            },
            Ok(None) => Outcome::Later,
            Err(error) => self.outcome_of(&error, record.account),
        };
        self.undo(marks.0);
        plan.fills.truncate(marks.1);
        plan.raw.truncate(marks.2);
        Err(refusal)
    }

    pub(super) fn outcome_of(&mut self, error: &Error, account: u64) -> Outcome {
        match (error, self.account(account)) {
            (Error::Full { .. }, Ok(account)) => {
                Outcome::Full { is_freeing: self.has_leftovers(&account) }
            }
            _ => Outcome::Failed,
        }
    }

    /// Finds or makes the places of a range of a volume. Returns `None` if it has to wait.
    fn place_all(
        &mut self,
        record: &mut Record,
        write: bool,
        range: Range<u64>,
        plan: &mut Plan,
    ) -> Result<Option<Vec<Piece>>, Error> {
        let (mut pieces, mut at) = (Vec::<Piece>::new(), range.start);
        let is_crowded = self.store.is_crowded() || plan.fills.len() >= MAX_FILLS;
        while at < range.end {
            let (block, length) = (at / BLOCK, (BLOCK - at % BLOCK).min(range.end - at));
            let place = match self.look_up(record.root, block, write)? {
                Some((found, _)) if plan.raw.contains(&found) => return Ok(None),
                Some((found, false)) if write && plan.released.contains(&found) => return Ok(None),
                Some((found, false)) => Some(found),
                None if !write => None,
                _ if is_crowded => return Ok(None),
                old => {
                    let (old, blocks) = (old.map(|it| it.0), block..range.end.div_ceil(BLOCK));
                    Some(self.provide(record, blocks, old, length == BLOCK, plan)?)
                }
            };
            let start = place.map(|place| self.store.disks.address_of(place, 1)).transpose()?;
            let address = start.map(|start| start + at % BLOCK);
            match pieces.last_mut() {
                Some(last) if last.address.map(|start| start + last.length as u64) == address => {
                    last.length += length as usize;
                }
                _ => pieces.push(Piece { address, length: length as usize }),
            }
            at += length;
        }
        Ok(Some(pieces))
    }

    /// Gives a volume a block of its own for the first of `blocks`, in the place of `old`, and plans
    /// what it is to hold. The unmapped ones that follow get theirs too, if those need no plan.
    fn provide(
        &mut self,
        record: &mut Record,
        blocks: Range<u64>,
        old: Option<u64>,
        is_whole: bool,
        plan: &mut Plan,
    ) -> Result<u64, Error> {
        self.need_pages()?;
        let free = self.zero_ahead(if old.is_none() { ZEROED_AHEAD } else { 1 })?;
        let (new, mut count) = (free.start, 1);
        if old.is_none() && !self.zeroed.is_empty() {
            while count < (blocks.end - blocks.start).min(free.end - new)
                && self.look_up(record.root, blocks.start + count, false)?.is_none()
            {
                count += 1;
            }
        } else if is_whole {
            plan.raw.push(new);
        } else {
            plan.fills.push((new, old));
        }
        self.admit(record.account, count * BLOCK)?;
        plan.released.extend(old);
        self.take(new..new + count)?;
        self.charge(record.account, (count * BLOCK) as i64)?;
        for (block, to) in blocks.zip(new..new + count) {
            self.need_pages()?;
            record.root = self.assign(record.account, record.root, block, to)?;
        }
        record.mapped += if old.is_none() { count } else { 0 };
        self.save(record).map(|()| new)
    }

    /// Returns the zeroed blocks that are left. If there are none it finds up to `most` free ones,
    /// and zeroes them if that is cheap.
    fn zero_ahead(&mut self, most: u64) -> Result<Range<u64>, Error> {
        if !self.zeroed.is_empty() {
            return Ok(self.zeroed.clone());
        }
        let free = self.next_free(most)?.ok_or(Error::Full { wanted: BLOCK, available: 0 })?;
        let count = free.end - free.start;
        if count >= FEWEST_ZEROED && self.store.disks.zero_quickly(free.start, count)? {
            self.store.disks.flush()?;
            self.zeroed = free.clone();
        }
        Ok(free)
    }

    /// Says which operations have succeeded.
    fn carry_out(
        &mut self,
        plan: &Plan,
        mut operations: Vec<Operation>,
    ) -> Result<Vec<bool>, Error> {
        if plan.fills.is_empty() && plan.raw.is_empty() {
            return self.store.commit_beside(operations);
        }
        let (disks, content) = (&mut self.store.disks, self.buffer.take(BLOCK as usize));
        for &(block, source) in &plan.fills {
            match source {
                Some(source) => disks.read(disks.address_of(source, 1)?, content)?,
                None => content.fill(0),
            }
            disks.write(disks.address_of(block, 1)?, content)?;
        }
        disks.run(&mut operations);
        if operations.iter().any(|it| it.write && !it.succeeded) {
            return Err(Error::Io("a new block could not be written".into()));
        }
        self.store.commit()?;
        Ok(operations.iter().map(|it| it.succeeded).collect())
    }
}
