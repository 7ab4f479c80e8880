//! Keeps each client within its quotas, and all of them within the store's memory.
//! Trusts its callers to give back what they took.
//!
//! A client is admitted only if its reservation and its buffers fit, so those are always there
//! for it. Between its reservation and its limit it borrows from one common pool.

use crate::domain::Role;
use crate::quota::{KIB, Limits, Quota, Refusal};
use alloc::collections::BTreeMap;
use xenstore_wire::DomId;

/// One request being read, one reply being sent, the replies behind it, and the client's record.
const BUFFERS: usize = 14 * KIB;

/// What its service VMs may still add for a guest that has used everything up, so that they can
/// close its devices.
const GRACE: Usage = Usage { nodes: 24, bytes: 8 * KIB as isize };

/// The reservations of all clients would exceed the store's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("XenStore has no room for another domain; give xenstore-state more memory")]
pub struct Full;

/// An amount in use, or a change to it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub nodes: isize,
    pub bytes: isize,
}

impl Usage {
    pub fn bytes(bytes: usize) -> Self {
        Self { nodes: 0, bytes: bytes as isize }
    }
}

impl core::ops::Neg for Usage {
    type Output = Self;

    fn neg(self) -> Self {
        Self { nodes: -self.nodes, bytes: -self.bytes }
    }
}

impl core::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.nodes += other.nodes;
        self.bytes += other.bytes;
    }
}

/// The memory that a client must be sure of.
fn admission(limits: Limits) -> usize {
    limits.reserved + limits.unread_events + BUFFERS + GRACE.bytes as usize
}

struct Account {
    limits: Limits,
    used: Usage,
}

impl Account {
    fn borrowed(&self) -> isize {
        (self.used.bytes - self.limits.reserved as isize).max(0)
    }
}

pub(crate) struct Ledger {
    accounts: BTreeMap<DomId, Account>,
    heap: usize,
    unreserved: usize,
    /// What is left to borrow. Grace can take it below zero.
    pool: isize,
}

impl Ledger {
    pub fn new(heap: usize) -> Self {
        // A sixth stays free for fragmentation and for the request being served.
        let (unreserved, pool) = (heap / 4 * 3, heap as isize / 12);
        Self { accounts: BTreeMap::new(), heap, unreserved, pool }
    }

    /// Opens an account, and returns its limits.
    pub fn open(&mut self, domain: DomId, role: Role) -> Result<Limits, Full> {
        let limits = Limits::of(role, self.heap);
        self.unreserved = self.unreserved.checked_sub(admission(limits)).ok_or(Full)?;
        self.accounts.insert(domain, Account { limits, used: Usage::default() });
        Ok(limits)
    }

    pub fn close(&mut self, domain: DomId) {
        if let Some(account) = self.accounts.remove(&domain) {
            self.unreserved += admission(account.limits);
            self.pool += account.borrowed();
        }
    }

    /// How many more bytes `domain` can have now. Negative if it is over.
    pub fn room(&self, domain: DomId) -> isize {
        self.accounts.get(&domain).map_or(0, |account| {
            let Limits { reserved, memory, .. } = account.limits;
            let ceiling = reserved as isize + (self.pool + account.borrowed()).max(0);
            ceiling.min(memory as isize) - account.used.bytes
        })
    }

    /// Books a change unless it grows past a limit. `for_guest` says that a service VM acts.
    pub fn charge(&mut self, payer: DomId, change: Usage, for_guest: bool) -> Result<(), Refusal> {
        if let Some(Account { limits, used }) = self.accounts.get(&payer) {
            let grace = if for_guest { GRACE } else { Usage::default() };
            if change.nodes > (limits.nodes as isize + grace.nodes - used.nodes).max(0) {
                return Err(Refusal::Over(payer, Quota::Nodes));
            }
            if change.bytes > (self.room(payer) + grace.bytes).max(0) {
                return Err(Refusal::Over(payer, Quota::Memory));
            }
        }
        self.book(payer, change);
        Ok(())
    }

    /// Books a change that is known to fit.
    pub fn book(&mut self, payer: DomId, change: Usage) {
        if let Some(account) = self.accounts.get_mut(&payer) {
            self.pool += account.borrowed();
            account.used += change;
            self.pool -= account.borrowed();
        }
    }
}
