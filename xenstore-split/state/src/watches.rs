//! The watches, by path and by client.

use crate::ledger::Usage;
use alloc::{collections::BTreeMap, collections::BTreeSet, sync::Arc, vec::Vec};
use xenstore_wire::{DomId, path, terminated};

/// Slots in two half-empty B-trees, a list with room to grow, and three allocations' headers.
const WATCH_OVERHEAD: usize = 320;

/// Which watches hear of a change, beside those on the node itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Exact,
    Ancestors,
}

pub(crate) struct Watch {
    pub client: DomId,
    pub token: Vec<u8>,
    /// How much of a path its events leave out.
    pub prefix: usize,
    pub missed: bool,
}

impl Watch {
    pub fn usage(&self, path: &str) -> Usage {
        Usage::bytes(WATCH_OVERHEAD + path.len() + self.token.len())
    }

    pub fn event(&self, path: &str) -> Vec<u8> {
        terminated([path.get(self.prefix..).unwrap_or(path).as_bytes(), &self.token])
    }
}

#[derive(Default)]
pub(crate) struct Watches {
    by_path: BTreeMap<Arc<str>, Vec<Watch>>,
    by_client: BTreeSet<(DomId, Arc<str>)>,
}

/// The paths whose watches hear of a change at `path`.
pub(crate) fn watched(path: &str, reach: Reach) -> impl Iterator<Item = &str> {
    core::iter::successors(Some(path), move |path| match reach {
        Reach::Exact => None,
        Reach::Ancestors => Some(path::split(path)?.0),
    })
}

impl Watches {
    pub fn count(&self) -> usize {
        self.by_path.values().map(Vec::len).sum()
    }

    pub fn watchers(&self, path: &str, reach: Reach) -> BTreeSet<DomId> {
        let watches = watched(path, reach).filter_map(|path| self.by_path.get(path)).flatten();
        watches.map(|watch| watch.client).collect()
    }

    pub fn at(&mut self, path: &str) -> &mut [Watch] {
        self.by_path.get_mut(path).map_or(&mut [], Vec::as_mut_slice)
    }

    /// The paths that a client watches.
    pub fn paths_of(&self, client: DomId) -> Vec<Arc<str>> {
        let entries = self.by_client.range((client, "".into())..);
        entries.take_while(|(id, _)| *id == client).map(|(_, path)| path.clone()).collect()
    }

    pub fn add(&mut self, path: &str, watch: Watch) {
        let entry = self.by_path.entry(path.into());
        self.by_client.insert((watch.client, entry.key().clone()));
        entry.or_insert_with(|| Vec::with_capacity(1)).push(watch);
    }

    /// Takes out a client's watches on `path`: the one with `token`, or else all.
    pub fn remove(&mut self, client: DomId, path: &str, token: Option<&[u8]>) -> Vec<Watch> {
        let Some(watches) = self.by_path.get_mut(path) else { return Vec::new() };
        let is_meant = |it: &mut Watch| it.client == client && token.is_none_or(|t| t == it.token);
        let removed = watches.extract_if(.., is_meant).collect();
        watches.shrink_to(2 * watches.len());
        if watches.iter().all(|watch| watch.client != client) {
            self.by_client.remove(&(client, path.into()));
        }
        if watches.is_empty() {
            self.by_path.remove(path);
        }
        removed
    }
}
