//! The pool's records: pages of numbers that change in transactions. Trusts nothing that fails its
//! checksum, and leaves it to its users to check what the numbers say.
//!
//! A commit writes one record to the [log], and the pages stay in memory. When the log is half full
//! or many pages have changed, a checkpoint writes them to their places and empties the log. So
//! opening the store reads at most the log, and its memory is the same for a pool of any size.

mod log;
mod page;

use std::collections::{BTreeMap, BTreeSet};

use log::{Change, Log};
pub use page::{PAGE, WORDS, Words};

use crate::Error;
use crate::disks::Disks;
use crate::medium::{Buffer, Operation};

/// The store starts with a page that has the log's sequence number, then has this many pages for
/// its user's roots, and then the log.
const ROOTS: u64 = 3;
pub const FIXED_PAGES: u64 = 1 + ROOTS + log::PAGES;
/// This many pages are cached besides those that have changed.
const CLEAN_PAGES: usize = 768;
const DIRTY_PAGES: usize = 256;
/// The rest of the log is room for the largest transaction.
const CHECKPOINT_AFTER: u64 = 56;
/// A transaction that has made this many changes takes on no further work.
const CROWDED: usize = 3000;
/// A checkpoint writes this many pages at once.
const STRETCH: usize = 16;
const INDEX_BITS: u32 = 9;
/// In place of a word's index, this says that the page is new and has only zeros.
const NEW: usize = (1 << INDEX_BITS) - 1;

struct Frame {
    words: Box<Words>,
    is_recent: bool,
}

/// What the open transaction has overwritten.
struct Undo {
    page: u64,
    index: usize,
    old: u64,
}

pub struct Store {
    pub disks: Disks,
    log: Log,
    cache: BTreeMap<u64, Frame>,
    /// The search for a page to drop from the cache goes on here.
    hand: u64,
    dirty: BTreeSet<u64>,
    /// These are the log's changes to pages that have not been needed yet.
    pending: BTreeMap<u64, Vec<(usize, u64)>>,
    undo: Vec<Undo>,
    buffer: Buffer,
    /// A page's copies have been found to differ.
    pub repaired: bool,
    /// A write has failed, so what the disk holds is known only by opening the store anew.
    pub is_lost: bool,
    pub commits: u64,
}

impl Store {
    fn new(disks: Disks, pool: u64, start: u64) -> Self {
        Self {
            disks,
            log: Log { pool, start: start + 1 + ROOTS, sequence: 0, used: 0 },
            cache: BTreeMap::new(),
            hand: 0,
            dirty: BTreeSet::new(),
            pending: BTreeMap::new(),
            undo: Vec::new(),
            buffer: Buffer::default(),
            repaired: false,
            is_lost: false,
            commits: 0,
        }
    }

    /// Makes a store whose roots are zeros. It is on the disk after [`Self::checkpoint`].
    pub fn create(disks: Disks, pool: u64, start: u64) -> Self {
        let mut store = Self::new(disks, pool, start);
        (start + 1..start + FIXED_PAGES).for_each(|page| store.begin_page(page));
        store
    }

    pub fn open(disks: Disks, pool: u64, start: u64) -> Result<Self, Error> {
        let mut store = Self::new(disks, pool, start);
        let header = store.read(start)?;
        store.log.sequence = header.0[0];
        let pending = &mut store.pending;
        let agreed = store.log.replay(&mut store.disks, &mut store.buffer, |changes| {
            for &[place, value] in changes {
                pending.entry(place >> INDEX_BITS).or_default().push((place as usize & NEW, value));
            }
        })?;
        store.repaired = !(header.1 && agreed);
        if store.repaired || store.log.used > CHECKPOINT_AFTER {
            store.checkpoint()?;
        }
        if store.repaired {
            // The log holds nothing that counts, so all of it can be written anew.
            (store.log.start..start + FIXED_PAGES).for_each(|page| store.begin_page(page));
            store.checkpoint()?;
        }
        Ok(store)
    }

    /// Returns the number of one of the pages that are always there.
    pub fn root(&self, index: u64) -> u64 {
        self.log.start - ROOTS + index
    }

    fn read(&mut self, page: u64) -> Result<(Box<Words>, bool), Error> {
        let bytes = self.buffer.take(PAGE);
        page::read(&mut self.disks, page, bytes)?;
        page::unseal(self.log.pool, page, bytes)
    }

    fn load(&mut self, page: u64) -> Result<Frame, Error> {
        let is_new = self.pending.get(&page).is_some_and(|changes| changes[0].0 == NEW);
        let (mut words, agreed) =
            if is_new { (Box::new([0; WORDS]), true) } else { self.read(page)? };
        let changes = self.pending.remove(&page).unwrap_or_default();
        if !agreed || !changes.is_empty() {
            self.dirty.insert(page);
        }
        self.repaired |= !agreed;
        for (index, value) in changes.into_iter().filter(|(index, _)| *index < WORDS) {
            words[index] = value;
        }
        Ok(Frame { words, is_recent: true })
    }

    /// Drops pages that are on the disk and have not been used since the last round.
    fn evict(&mut self) {
        while self.cache.len() >= CLEAN_PAGES + self.dirty.len() {
            let Some((&page, frame)) = self.cache.range_mut(self.hand..).next() else {
                self.hand = 0;
                continue;
            };
            self.hand = page.wrapping_add(1);
            if !std::mem::take(&mut frame.is_recent) && !self.dirty.contains(&page) {
                self.cache.remove(&page);
            }
        }
    }

    /// Calls `access` with the words of a page.
    fn with<T>(&mut self, page: u64, access: impl FnOnce(&mut Words) -> T) -> Result<T, Error> {
        if let Some(frame) = self.cache.get_mut(&page) {
            frame.is_recent = true;
            return Ok(access(&mut frame.words));
        }
        self.evict();
        let frame = self.load(page)?;
        Ok(access(&mut self.cache.entry(page).or_insert(frame).words))
    }

    pub fn get(&mut self, page: u64, index: usize) -> Result<u64, Error> {
        self.with(page, |words| words[index])
    }

    pub fn get_many<const N: usize>(&mut self, page: u64, first: usize) -> Result<[u64; N], Error> {
        self.with(page, |words| std::array::from_fn(|index| words[first + index]))
    }

    pub fn set(&mut self, page: u64, index: usize, value: u64) -> Result<(), Error> {
        self.set_many(page, index, &[value])
    }

    pub fn set_many(&mut self, page: u64, first: usize, values: &[u64]) -> Result<(), Error> {
        let mut undo = std::mem::take(&mut self.undo);
        let before = undo.len();
        let result = self.with(page, |words| {
            for (index, &value) in (first..).zip(values) {
                if words[index] != value {
                    undo.push(Undo {
                        page,
                        index,
                        old: std::mem::replace(&mut words[index], value),
                    });
                }
            }
        });
        if undo.len() > before {
            self.dirty.insert(page);
        }
        self.undo = undo;
        result
    }

    /// Makes a page of zeros in a place that has never had one.
    pub fn begin_page(&mut self, page: u64) {
        self.cache.insert(page, Frame { words: Box::new([0; WORDS]), is_recent: false });
        self.dirty.insert(page);
        self.undo.push(Undo { page, index: NEW, old: 0 });
    }

    /// Returns a point in the open transaction, for [`Self::undo`]. Its start is 0.
    pub fn mark(&self) -> usize {
        self.undo.len()
    }

    pub fn is_crowded(&self) -> bool {
        self.undo.len() >= CROWDED || self.dirty.len() >= 2 * DIRTY_PAGES && !self.undo.is_empty()
    }

    pub fn undo(&mut self, mark: usize) {
        for Undo { page, index, old } in self.undo.drain(mark..).rev() {
            if index == NEW {
                self.cache.remove(&page);
                self.dirty.remove(&page);
            } else if let Some(frame) = self.cache.get_mut(&page) {
                frame.words[index] = old;
            }
        }
    }

    /// Lists what the open transaction has changed in the end, with the new pages first.
    fn changes(&mut self) -> Vec<Change> {
        let mut undo = std::mem::take(&mut self.undo);
        undo.sort_by_key(|it| (it.index != NEW, it.page, it.index));
        undo.dedup_by_key(|it| (it.page, it.index));
        let change = |Undo { page, index, old }| {
            let value = *self.cache.get(&page)?.words.get(index).unwrap_or(&1);
            (value != old).then_some([page << INDEX_BITS | index as u64, value])
        };
        undo.into_iter().filter_map(change).collect()
    }

    /// Commits once all that has been written so far is safe.
    pub fn commit(&mut self) -> Result<(), Error> {
        let flushed = self.disks.flush();
        self.is_lost |= flushed.is_err();
        flushed?;
        self.commit_beside(Vec::new()).map(drop)
    }

    /// Commits while `operations` run, and flushes once for both. A power cut may leave either
    /// without the other. Says which of the operations have succeeded.
    pub fn commit_beside(&mut self, operations: Vec<Operation>) -> Result<Vec<bool>, Error> {
        if std::mem::replace(&mut self.is_lost, true) {
            return Err(Error::Io("an earlier write to the pool's records has failed".into()));
        }
        let (changes, count) = (self.changes(), operations.len());
        let mut operations: Vec<Operation> = operations;
        if !changes.is_empty() {
            let (address, bytes) = self.log.append(&changes, &mut self.buffer)?;
            operations.push(Operation::write(address, bytes));
            self.commits += 1;
        }
        self.disks.run(&mut operations);
        let mut results = Vec::from_iter(operations.into_iter().map(|it| it.succeeded));
        all_written(results.drain(count..))?;
        self.disks.flush()?;
        let changed = self.dirty.len() + self.pending.len();
        // The transaction is safe even if the checkpoint fails.
        self.is_lost = (self.log.used > CHECKPOINT_AFTER || changed > DIRTY_PAGES)
            && self.checkpoint().is_err();
        Ok(results)
    }

    /// Writes every page that has changed, and empties the log. A transaction may be open only in
    /// a store that is being made, since its changes would not be written all together.
    pub fn checkpoint(&mut self) -> Result<(), Error> {
        self.undo.clear();
        while let Some(&page) = self.pending.keys().next() {
            match self.get(page, 0) {
                // It stays damaged for whoever needs it, and harms no other page.
                Err(Error::Damaged(_)) => drop(self.pending.remove(&page)),
                other => drop(other?),
            }
        }
        for pages in Vec::from_iter(self.dirty.iter().copied()).chunks(STRETCH) {
            let places = self.buffer.take(pages.len() * PAGE).chunks_mut(PAGE);
            let mut operations = Vec::new();
            for (&page, bytes) in pages.iter().zip(places) {
                page::seal(self.log.pool, page, &self.cache[&page].words, bytes);
                operations.push(Operation::write(page.saturating_mul(PAGE as u64), bytes));
            }
            self.disks.run(&mut operations);
            all_written(operations.iter().map(|it| it.succeeded))?;
        }
        self.disks.flush()?;
        self.dirty.clear();

        let (header, mut words) = (self.root(0) - 1, [0; WORDS]);
        words[0] = self.log.sequence.wrapping_add(log::PAGES);
        let bytes = self.buffer.take(PAGE);
        page::seal(self.log.pool, header, &words, bytes);
        self.disks.write(header * PAGE as u64, bytes)?;
        self.disks.flush()?;
        (self.log.sequence, self.log.used) = (words[0], 0);
        self.evict();
        Ok(())
    }
}

fn all_written(mut results: impl Iterator<Item = bool>) -> Result<(), Error> {
    let failure = || Error::Io("the pool's records could not be written".into());
    results.all(|succeeded| succeeded).then_some(()).ok_or_else(failure)
}
