//! Sets and removes watches, and queues their events. Trusts no path or token.
//!
//! No event is simply lost. When a client's queue is full, the watch is marked instead, and
//! fires once with its own path as soon as there is room.

use crate::notice::Reason;
use crate::quota::{Quota, Refusal};
use crate::store::Store;
use crate::watches::{Reach, Watch, watched};
use alloc::collections::BTreeSet;
use xenstore_wire::{DomId, Errno, path};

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
        if self.watches.at(path).iter().any(|watch| watch.client == id && watch.token == token) {
            return Err(Errno::Exists.into());
        }
        let client = self.clients.get_mut(&id).ok_or(Errno::Absent)?;
        if client.connection.watches >= client.limits.watches {
            return Err(Refusal::Over(id, Quota::Watches));
        }
        let prefix = if relative { home.len() } else { 0 };
        let mut watch = Watch { client: id, token: token.into(), prefix, missed: false };
        self.ledger.charge(id, watch.usage(path), false)?;
        client.connection.watches += 1;
        watch.missed = !client.connection.queue_event(watch.event(path));
        self.watches.add(path, watch);
        Ok(())
    }

    pub(crate) fn unwatch(&mut self, id: DomId, path: &str, token: &[u8]) -> Result<(), Refusal> {
        match self.drop_watches(id, path, Some(token)) {
            0 => Err(Errno::Absent.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn unwatch_all(&mut self, id: DomId) {
        for path in self.watches.paths_of(id) {
            self.drop_watches(id, &path, None);
        }
    }

    fn drop_watches(&mut self, id: DomId, path: &str, token: Option<&[u8]>) -> usize {
        let dropped = self.watches.remove(id, path, token);
        dropped.iter().for_each(|watch| self.ledger.book(id, -watch.usage(path)));
        if let Some(client) = self.clients.get_mut(&id) {
            client.connection.watches -= dropped.len();
        }
        dropped.len()
    }

    /// Queues an event about `path` for each matching watch of the clients in `audience`.
    pub(crate) fn fire(&mut self, path: &str, reach: Reach, audience: &BTreeSet<DomId>) {
        let mut behind = BTreeSet::new();
        for at in watched(path, reach).take_while(|_| !audience.is_empty()) {
            let watches = self.watches.at(at).iter_mut();
            for watch in watches.filter(|watch| !watch.missed && audience.contains(&watch.client)) {
                if let Some(client) = self.clients.get_mut(&watch.client)
                    && !client.connection.queue_event(watch.event(path))
                {
                    watch.missed = true;
                    behind.insert(watch.client);
                }
            }
        }
        self.due.extend(audience);
        behind.into_iter().for_each(|id| self.report(id, Reason::Over(Quota::UnreadEvents)));
    }

    /// Fires the client's watches that have missed an event, as far as its queue has room.
    pub(crate) fn catch_up(&mut self, id: DomId) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        for path in self.watches.paths_of(id) {
            let watches = self.watches.at(&path).iter_mut();
            for watch in watches.filter(|watch| watch.client == id && watch.missed) {
                watch.missed = !client.connection.queue_event(watch.event(&path));
            }
        }
        self.due.insert(id);
    }
}
