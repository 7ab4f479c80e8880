//! Takes blocks away from volumes that are deleted or discard them, a little at a time.
//!
//! A block that loses its last reference is zeroed, and only then becomes free. So the map that
//! still has it is all the record of progress that a rollback needs.

use std::ops::Range;

use super::catalog::{Key, Record, State};
use super::map::{Entry, MAX_HEIGHT};
use super::roots::{FAN_OUT, SPAN, Total};
use super::shares::Account;
use super::{Io, Outcome, Pool, damaged};
use crate::medium::Buffer;
use crate::{BLOCK, Error};

/// One step zeroes at most this many blocks.
pub const STEP: u64 = 256;
/// It also visits at most this many nodes.
const NODES: u32 = 16;
/// A discard may have to copy nodes before it frees anything, and may exceed a share by this much.
const GRACE: u64 = 1 << 20;
const EVERYTHING: u64 = SPAN[MAX_HEIGHT];

struct Cut {
    account: u64,
    blocks: Range<u64>,
    /// If so, shared nodes are dropped without counting their blocks.
    is_deleted: bool,
    unmapped: u64,
    has_begun: bool,
    freed: Vec<u64>,
    nodes: u32,
}

impl Pool {
    /// Unmaps blocks below an entry whose first block is `base`, and returns what takes its place.
    fn cut(&mut self, entry: Entry, base: u64, cut: &mut Cut) -> Result<Entry, Error> {
        let (height, end) = (entry.height(), base + SPAN[entry.height()]);
        if entry == Entry::Empty || end <= cut.blocks.start || cut.blocks.end <= base {
            return Ok(entry);
        }
        let is_covered = cut.blocks.start <= base && end <= cut.blocks.end;
        if is_covered && (cut.is_deleted || height <= 1) && self.is_shared(entry)? {
            cut.has_begun = true;
            if height == 0 {
                cut.unmapped += 1;
            } else if !cut.is_deleted {
                let children = self.children(entry, height)?;
                cut.unmapped += children.iter().filter(|word| **word != 0).count() as u64;
                cut.nodes = cut.nodes.saturating_sub(1);
            }
            return self.drop_reference(entry).map(|()| Entry::Empty);
        }
        if let Entry::Block(block) = entry {
            (cut.unmapped, cut.has_begun) = (cut.unmapped + 1, true);
            cut.freed.push(block);
            return Ok(Entry::Empty);
        }
        cut.nodes = cut.nodes.saturating_sub(1);
        let (page, span) = (self.own(cut.account, entry)?, SPAN[height - 1]);
        let node = Entry::Node { page, height };
        let mut words = self.children(node, height)?;
        for slot in cut.blocks.start.saturating_sub(base) / span..FAN_OUT {
            let word = &mut words[slot as usize];
            if *word != 0 {
                *word =
                    self.cut(Entry::decode(*word, height - 1)?, base + slot * span, cut)?.encode();
                let is_tired = cut.nodes == 0 || self.store.is_crowded();
                if cut.freed.len() as u64 >= STEP || is_tired && height > 1 && cut.has_begun {
                    break;
                }
            }
        }
        self.store.set_many(page, 0, &words)?;
        if words.iter().any(|word| *word != 0) {
            return Ok(node);
        }
        self.free_node(cut.account, page).map(|()| Entry::Empty)
    }

    /// Unmaps some of `blocks`, from their start. The caller saves the record.
    fn cut_some(&mut self, record: &mut Record, blocks: Range<u64>) -> Result<u64, Error> {
        let (account, is_deleted) = (record.account, record.state == State::Deleted);
        let mut cut = Cut {
            account,
            blocks,
            is_deleted,
            unmapped: 0,
            has_begun: false,
            freed: Vec::new(),
            nodes: NODES,
        };
        record.root = self.cut(record.root, 0, &mut cut)?;
        cut.freed.sort_unstable();
        for row in cut.freed.chunk_by(|one, next| one + 1 == *next) {
            self.store.disks.zero(row[0], row.len() as u64)?;
            self.give_back(row[0]..row[0] + row.len() as u64)?;
        }
        self.charge(account, -(cut.freed.len() as i64) * BLOCK as i64)?;
        let unmapped = if record.root == Entry::Empty {
            record.mapped
        } else {
            cut.unmapped.min(record.mapped)
        };
        record.mapped -= unmapped;
        Ok(unmapped)
    }

    /// Makes a range of a volume read as zeros, and frees the blocks that it covers. Call it again
    /// while it returns [`Outcome::Later`].
    pub fn discard(&mut self, volume: Key, range: Range<u64>) -> Outcome {
        match self.by_key(volume) {
            Ok(record) if !record.read_only && !record.plain && range.start <= range.end => {
                let outcome = self.try_discard(volume, range);
                outcome.unwrap_or_else(|error| self.outcome_of(&error, record.account))
            }
            _ => Outcome::Failed,
        }
    }

    fn try_discard(&mut self, volume: Key, range: Range<u64>) -> Result<Outcome, Error> {
        self.drop_stamps(&[volume])?;
        let mut record = self.by_key(volume)?;
        let end = if range.end >= record.bytes { EVERYTHING * BLOCK } else { range.end };
        let whole = range.start.div_ceil(BLOCK)..end / BLOCK;
        if let Some(first) =
            self.first_mapped(record.root, whole.start..whole.end.max(whole.start))?
        {
            // A leaf that the range covers can be dropped as it is.
            let start = whole.start.max(first - first % FAN_OUT);
            self.transaction(|pool| {
                let before = pool.account(record.account)?;
                pool.cut_some(&mut record, start..whole.end)?;
                let space = pool.space(before.owner)?;
                if space.used > before.used {
                    pool.need_pages()?;
                    if space.used > space.share + GRACE {
                        return Err(Error::Full { wanted: space.used - before.used, available: 0 });
                    }
                }
                pool.save(&record)
            })?;
            if self.first_mapped(record.root, start..whole.end)?.is_some() {
                return Ok(Outcome::Later);
            }
        }
        let head = range.start..end.min(whole.start.saturating_mul(BLOCK));
        for edge in [(whole.end * BLOCK).max(head.end)..end, head] {
            if !edge.is_empty() && self.look_up(record.root, edge.start / BLOCK, false)?.is_some() {
                let mut zeros = Buffer::default();
                let data = zeros.take((edge.end - edge.start) as usize);
                match self.serve(&mut [Io { volume, write: true, offset: edge.start, data }])[0] {
                    Outcome::Done => record = self.by_key(volume)?,
                    other => return Ok(other),
                }
            }
        }
        Ok(Outcome::Done)
    }

    /// Gives up the map of a record that has a slot and no name.
    pub(super) fn doom(&mut self, record: Record) -> Result<(), Error> {
        if record.root == Entry::Empty || self.is_shared(record.root)? {
            self.drop_reference(record.root)?;
            return self.free_slot(record.slot);
        }
        let mut account = self.account(record.account)?;
        self.save(&Record { state: State::Deleted, next: account.deleted, ..record })?;
        account.deleted = record.slot + 1;
        account.freeing += record.mapped * BLOCK;
        self.save_account(&account)
    }

    pub(super) fn has_leftovers(&self, account: &Account) -> bool {
        account.deleted != 0 && !self.stuck.contains_key(&account.index)
    }

    /// Whether any deleted volume still has blocks.
    pub fn is_freeing(&mut self) -> Result<bool, Error> {
        Ok(self.accounts()?.iter().any(|account| self.has_leftovers(account)))
    }

    /// Frees a little of a deleted volume, if there is one. The owners take turns.
    pub fn reclaim(&mut self) -> Result<(), Error> {
        let mut accounts = self.accounts()?;
        accounts.retain(|account| self.has_leftovers(account));
        let next = accounts.iter().find(|account| account.index >= self.turn);
        let Some(&account) = next.or(accounts.first()) else { return Ok(()) };
        self.turn = account.index + 1;
        let result = self.transaction(|pool| {
            let mut record = pool.record(account.deleted - 1)?;
            if record.state != State::Deleted || record.account != account.index {
                return Err(damaged("a volume among the deleted ones"));
            }
            let unmapped = pool.cut_some(&mut record, 0..EVERYTHING)?;
            let mut account = pool.account(account.index)?;
            account.freeing = account.freeing.saturating_sub(unmapped * BLOCK);
            if record.root != Entry::Empty {
                pool.save(&record)?;
            } else {
                account.deleted = record.next;
                pool.free_slot(record.slot)?;
                if record.plain {
                    pool.set_total(Total::UpdatesSlot, 0)?;
                }
            }
            pool.save_account(&account)
        });
        result.inspect_err(|error| _ = self.stuck.insert(account.index, error.clone()))
    }
}
