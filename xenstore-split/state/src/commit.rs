//! Applies a draft to the tree, bills it and announces it. Trusts its callers to have checked rights.

use crate::draft::Draft;
use crate::ledger::Usage;
use crate::quota::Refusal;
use crate::rights::Viewer;
use crate::store::Store;
use alloc::collections::BTreeMap;
use xenstore_wire::{DomId, Errno, path};

impl Store {
    /// Applies all of a draft that `actor` made, or none of it.
    pub(crate) fn commit(&mut self, actor: DomId, draft: Draft) -> Result<(), Refusal> {
        if let Some(errno) = draft.doomed {
            return Err(errno.into());
        }
        if draft.entries.iter().any(|(path, entry)| entry.seen != self.tree.generation_of(path)) {
            return Err(Errno::Conflict.into());
        }
        self.pay_for(actor, &draft)?;
        self.announce(&draft);
        for (path, entry) in draft.entries.into_iter().filter(|(_, entry)| entry.changed) {
            self.tree.put(path, entry.node);
        }
        Ok(())
    }

    fn pay_for(&mut self, actor: DomId, draft: &Draft) -> Result<(), Refusal> {
        let mut changes = BTreeMap::<DomId, Usage>::new();
        for (path, entry) in draft.entries.iter().filter(|(_, entry)| entry.changed) {
            if let Some(old) = self.tree.get(path) {
                *changes.entry(old.payer).or_default() += -old.usage(path);
            }
            if let Some(new) = &entry.node {
                *changes.entry(new.payer).or_default() += new.usage(path);
            }
        }
        let by_guest = self.clients.get(&actor).is_some_and(|client| client.domain.is_guest());
        for (&payer, &change) in &changes {
            if let Err(refusal) = self.ledger.charge(payer, change, !by_guest && payer != actor) {
                changes.range(..payer).for_each(|(&paid, &change)| self.ledger.book(paid, -change));
                return Err(refusal);
            }
        }
        Ok(())
    }

    /// Tells each watcher that can read a changed node or its parent, before or after.
    fn announce(&mut self, draft: &Draft) {
        for (path, entry) in &draft.entries {
            let Some(reach) = entry.fires.filter(|_| entry.seen.is_some() || entry.node.is_some())
            else {
                continue;
            };
            let readable = |viewer: Viewer, path: &str| {
                let after = draft.entries.get(path).and_then(|entry| entry.node.as_deref());
                let mut versions = self.tree.get(path).into_iter().chain(after);
                versions.any(|node| viewer.rights(path, node).read)
            };
            let parent = path::split(path).map_or("/", |(parent, _)| parent);
            let mut audience = self.watches.watchers(path, reach);
            audience.retain(|&id| {
                Viewer::new(&self.clients, id)
                    .is_some_and(|viewer| readable(viewer, path) || readable(viewer, parent))
            });
            self.fire(path, reach, &audience);
        }
    }
}
