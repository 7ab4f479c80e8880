//! XenStore-State: the tree, everything that spans requests, and the monitor that checks each
//! access.
//!
//! Trusts what Xen says about domains, and neither a client nor XenStore-Logic. It cuts each
//! client's bytes into messages and never looks inside one. Its caller moves bytes between the
//! rings and [`Store`], reports Xen's domains, and carries jobs to Logic.
#![no_std]

extern crate alloc;

mod connection;
mod counters;
mod domains;
mod draft;
mod ledger;
mod nodes;
mod quota;
mod requests;
mod rights;
mod tree;
mod turns;
mod watches;

use alloc::{collections::BTreeMap, string::String, vec::Vec};
use connection::Connection;
use core::time::Duration;
use draft::Draft;
use ledger::Ledger;
use tree::Tree;
use watches::Watches;
use xenstore_wire::DomId;

pub use connection::RingFault;
pub use domains::{Domain, Role};
pub use quota::Quota;

/// Owns the nodes that the store makes for itself. No client has this id.
const STORE: DomId = 0;

/// A line for the log. Each kind is reported once for each client, so none can flood it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} (domain {domain}): {reason}")]
pub struct Notice {
    pub domain: DomId,
    pub name: String,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("refused, over its quota \"{0}\"")]
    Over(Quota),
    #[error("its ring is ignored from now on: {0}")]
    Ring(RingFault),
    #[error("XenStore-Logic failed on its request, which was answered with EIO")]
    LogicFailed,
}

/// The reservations of all clients would exceed the store's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("XenStore has no room for another domain; give xenstore-state more memory")]
pub struct Full;

struct Client {
    domain: Domain,
    connection: Connection,
    transactions: BTreeMap<u32, Draft>,
    last_transaction: u32,
    /// It gets no turn before this time.
    rests_until: Duration,
    /// Each with how often it has happened.
    reported: Vec<(Reason, u64)>,
}

type Clients = BTreeMap<DomId, Client>;

pub struct Store {
    clients: Clients,
    tree: Tree,
    watches: Watches,
    ledger: Ledger,
    /// The guests that there was no room for, with their Toolstacks.
    turned_away: BTreeMap<DomId, DomId>,
    last_served: DomId,
    requests: u64,
    /// The bytes of nodes that the current request has gone through.
    work: usize,
    notices: Vec<Notice>,
}

impl Store {
    /// An empty store that never needs more than `heap` bytes.
    pub fn new(heap: usize) -> Self {
        Self {
            clients: Clients::new(),
            tree: Tree::new(),
            watches: Watches::default(),
            ledger: Ledger::new(heap),
            turned_away: BTreeMap::new(),
            last_served: STORE,
            requests: 0,
            work: 0,
            notices: Vec::new(),
        }
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        core::mem::take(&mut self.notices)
    }

    fn report(&mut self, domain: DomId, reason: Reason) {
        let Some(client) = self.clients.get_mut(&domain) else { return };
        if let Some((_, count)) = client.reported.iter_mut().find(|(known, _)| *known == reason) {
            *count += 1;
        } else {
            client.reported.push((reason, 1));
            self.notices.push(Notice { domain, name: client.domain.name.clone(), reason });
        }
    }
}
