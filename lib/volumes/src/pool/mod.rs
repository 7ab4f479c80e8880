//! The thin pool: volumes that map their blocks to those of the disks, and share them.
//! Trusts its caller for who is asking, and checks whatever it reads from its store.
//!
//! | Module | Keeps |
//! |---|---|
//! | `roots` | The pool's totals, and the sparse arrays on which the others build |
//! | `free` | The blocks and the pages that nothing uses |
//! | `references` | How often each block and each node of a map is shared |
//! | `map` | Each volume's tree of blocks |
//! | `catalog` | The volumes' records, and the index of their names |
//! | `shares` | What each Toolstack uses, and what it may |
//!
//! Each public method ends with its transaction committed or undone.

mod catalog;
mod copies;
mod create;
mod direct;
mod free;
mod io;
mod map;
mod ranges;
mod reclaim;
mod references;
mod requests;
mod reserve;
mod roots;
mod shares;
mod sizes;

use std::collections::BTreeMap;
use std::ops::Range;

pub use catalog::Key;
pub use direct::Extent;
pub use io::{Io, Outcome};
pub use requests::{Host, Progress, Use};
use roots::Total;
pub use shares::Policy;

use crate::Error;
use crate::disks::Disks;
use crate::gpt::Gpt;
use crate::layout::Membership;
use crate::medium::Buffer;
use crate::store::Store;

pub struct Pool {
    store: Store,
    /// This is what the first disk says of the pool.
    membership: Membership,
    pub policy: Policy,
    /// These free blocks are known to hold zeros on the disk.
    zeroed: Range<u64>,
    /// This has room for one block.
    buffer: Buffer,
    /// The next step of reclaiming starts its search at this account.
    turn: u64,
    /// The deleted volumes of these accounts could not be freed, and are left alone.
    stuck: BTreeMap<u64, Error>,
}

fn damaged(what: &str) -> Error {
    Error::Damaged(format!("the pool's records have {what}"))
}

impl Pool {
    fn with(store: Store, membership: Membership) -> Self {
        let (policy, buffer, stuck) = Default::default();
        Self { store, membership, policy, zeroed: 0..0, buffer, turn: 0, stuck }
    }

    /// Opens the pool of these disks, which are in the order of their indices. It finishes the
    /// addition of a disk, and takes up the room by which one has grown.
    pub(crate) fn assemble(disks: Vec<Gpt>, membership: Membership) -> Result<Self, Error> {
        let present = disks.len() as u64;
        let store = Store::open(Disks::new(disks), membership.pool, membership.store)?;
        let mut pool = Self::with(store, membership);
        if pool.total(Total::Disks)? > present {
            return Err(Error::MissingDisk(present + 1));
        }
        pool.transaction(Self::take_up_disks)?;
        pool.publish()?;
        Ok(pool)
    }

    pub(crate) fn membership(&self) -> (Membership, usize) {
        (self.membership, self.store.disks.all.len())
    }

    /// Commits what `work` changes, or undoes it if it fails.
    fn transaction<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = work(self);
        if result.is_err() {
            self.undo(0);
        } else if self.store.mark() > 0 {
            self.store.commit()?;
        }
        result
    }

    fn undo(&mut self, mark: usize) {
        if self.store.mark() > mark {
            self.store.undo(mark);
            // Blocks before these may be free again, and a free range is taken only from its ends.
            self.zeroed = 0..0;
        }
    }

    /// Makes the first disk's partitions agree with the records.
    fn publish(&mut self) -> Result<(), Error> {
        let updates = self.updates_partition()?;
        let published = self.membership.publish(&mut self.store.disks.all[0], updates);
        self.store.is_lost |= published.is_err();
        published
    }

    /// Whether a write has failed in such a way that the pool must be opened anew.
    pub fn is_lost(&self) -> bool {
        self.store.is_lost
    }

    /// This rises with every change to the pool's records.
    pub fn commits(&self) -> u64 {
        self.store.commits
    }

    /// This is the largest sector of any of its disks.
    pub fn sector_size(&self) -> u64 {
        self.store.disks.all.iter().map(|disk| disk.medium.sector_size()).max().unwrap_or(512)
    }

    /// Returns the parts that were found damaged and have been written anew. Each is given once.
    pub fn take_repairs(&mut self) -> Vec<&'static str> {
        let disks = self.store.disks.all.iter_mut();
        let mut parts = Vec::from_iter(disks.flat_map(|disk| disk.repaired.drain(..)));
        if self.store.repaired && !self.store.is_lost {
            self.store.is_lost = self.store.checkpoint().is_err();
            self.store.repaired = false;
            parts.push("a copy of the pool's records");
        }
        parts
    }
}
