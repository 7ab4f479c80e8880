//! Watches, and the events that they queue. Trusts no path or token.
//!
//! No event is simply lost. When a client's queue is full, the watch is marked instead, and
//! fires once with its own path as soon as there is room.

use crate::ledger::Usage;
use crate::quota::{Quota, Refusal};
use crate::{Reason, Store};
use alloc::{collections::BTreeMap, collections::BTreeSet, string::String, vec::Vec};
use xenstore_wire::{DomId, Errno, path, terminated};

/// A slot in a half-empty B-tree, a list with room to grow, and three allocations' headers.
const WATCH_OVERHEAD: usize = 320;

/// Which watches hear of a change, beside those on the node itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Exact,
    Ancestors,
}

struct Watch {
    client: DomId,
    token: Vec<u8>,
    /// How much of a path its events leave out.
    prefix: usize,
    missed: bool,
}

impl Watch {
    fn usage(&self, path: &str) -> Usage {
        Usage::bytes(WATCH_OVERHEAD + path.len() + self.token.len())
    }

    fn event(&self, path: &str) -> Vec<u8> {
        terminated([path.get(self.prefix..).unwrap_or(path).as_bytes(), &self.token])
    }
}

#[derive(Default)]
pub(crate) struct Watches(BTreeMap<String, Vec<Watch>>);

/// The paths whose watches hear of a change at `path`.
fn watched(path: &str, reach: Reach) -> impl Iterator<Item = &str> {
    core::iter::successors(Some(path), move |path| match reach {
        Reach::Exact => None,
        Reach::Ancestors => Some(path::split(path)?.0),
    })
}

impl Watches {
    pub fn count(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    pub fn watchers(&self, path: &str, reach: Reach) -> BTreeSet<DomId> {
        let watches = watched(path, reach).filter_map(|path| self.0.get(path)).flatten();
        watches.map(|watch| watch.client).collect()
    }
}

impl Store {
    pub(crate) fn watch(
        &mut self,
        id: DomId,
        path: &str,
        token: &[u8],
        relative: bool,
    ) -> Result<(), Refusal> {
        let home = path::join(&path::home(id), "");
        let special = path.starts_with('@') && path.len() <= path::LENGTH_MAX;
        if !(special || path::is_valid(path)) || (relative && !path.starts_with(&home)) {
            return Err(Errno::Invalid.into());
        }
        let mut others = self.watches.0.get(path).into_iter().flatten();
        if others.any(|watch| watch.client == id && watch.token == token) {
            return Err(Errno::Exists.into());
        }
        let client = self.clients.get_mut(&id).ok_or(Errno::Absent)?;
        if client.connection.watches >= client.domain.role.limits().watches {
            return Err(Refusal::Over(id, Quota::Watches));
        }
        let prefix = if relative { home.len() } else { 0 };
        let mut watch = Watch { client: id, token: token.into(), prefix, missed: false };
        self.ledger.charge(id, watch.usage(path), false)?;
        client.connection.watches += 1;
        watch.missed = !client.connection.queue_event(watch.event(path));
        self.watches.0.entry(path.into()).or_default().push(watch);
        Ok(())
    }

    pub(crate) fn unwatch(&mut self, id: DomId, path: &str, token: &[u8]) -> Result<(), Refusal> {
        match self.drop_watches(id, |at, watch| at == path && watch.token == token) {
            0 => Err(Errno::Absent.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn unwatch_all(&mut self, id: DomId) {
        self.drop_watches(id, |_, _| true);
    }

    fn drop_watches(&mut self, id: DomId, which: impl Fn(&str, &Watch) -> bool) -> usize {
        let mut dropped = 0;
        self.watches.0.retain(|path, watches| {
            for watch in watches.extract_if(.., |watch| watch.client == id && which(path, watch)) {
                self.ledger.book(id, -watch.usage(path));
                dropped += 1;
            }
            watches.shrink_to(2 * watches.len());
            !watches.is_empty()
        });
        if let Some(client) = self.clients.get_mut(&id) {
            client.connection.watches -= dropped;
        }
        dropped
    }

    /// Queues an event about `path` for each matching watch of the clients in `audience`.
    pub(crate) fn fire(&mut self, path: &str, reach: Reach, audience: &BTreeSet<DomId>) {
        let mut behind = BTreeSet::new();
        for at in watched(path, reach).take_while(|_| !audience.is_empty()) {
            let watches = self.watches.0.get_mut(at).into_iter().flatten();
            for watch in watches.filter(|watch| !watch.missed && audience.contains(&watch.client)) {
                if let Some(client) = self.clients.get_mut(&watch.client)
                    && !client.connection.queue_event(watch.event(path))
                {
                    watch.missed = true;
                    behind.insert(watch.client);
                }
            }
        }
        behind.into_iter().for_each(|id| self.report(id, Reason::Over(Quota::UnreadEvents)));
    }

    /// Fires the client's watches that have missed an event, as far as its queue has room.
    pub(crate) fn catch_up(&mut self, id: DomId) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        for (path, watches) in &mut self.watches.0 {
            for watch in watches.iter_mut().filter(|watch| watch.client == id && watch.missed) {
                watch.missed = !client.connection.queue_event(watch.event(path));
            }
        }
    }
}
