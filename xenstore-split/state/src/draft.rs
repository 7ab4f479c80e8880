//! Drafts of changes to the tree, and their commit. Trusts its callers to have checked rights.
//!
//! Every request works on a draft: its transaction's, or one that is committed at once. A draft
//! copies a node when it first uses it, and conflicts if any such node has changed by the commit:
//!
//! | The transaction | Meanwhile        | Commit                            |
//! |-----------------|------------------|-----------------------------------|
//! | writes `/x/a`   | `/x/b` written   | succeeds                          |
//! | reads `/x/b`    | `/x/b` rewritten | conflicts                         |
//! | misses `/x/n`   | `/x/n` created   | conflicts                         |
//! | creates `/x/1`  | `/x/2` created   | conflicts: both change `/x`'s list |

use crate::Store;
use crate::ledger::Usage;
use crate::quota::{Quota, Refusal};
use crate::rights::Viewer;
use crate::tree::{NODE_OVERHEAD, Node, Tree};
use crate::watches::Reach;
use alloc::{collections::BTreeMap, string::String};
use xenstore_wire::{DomId, Errno, path};

/// A draft's record and the first B-tree node of its entries.
pub(crate) const DRAFT_OVERHEAD: usize = 2048;

struct Entry {
    /// The node's generation when the draft first used it; `None` if it was absent.
    seen: Option<u64>,
    node: Option<Node>,
    changed: bool,
    fires: Option<Reach>,
}

fn copy_size(path: &str, node: Option<&Node>) -> usize {
    let content = node.map_or(0, |node| node.value.len() + node.children.len());
    NODE_OVERHEAD + path.len() + content
}

#[derive(Default)]
pub(crate) struct Draft {
    entries: BTreeMap<String, Entry>,
    /// The memory that the entries take.
    pub size: usize,
    /// What the commit will fail with, whatever else happens.
    pub doomed: Option<Errno>,
}

impl Draft {
    pub fn mentions(&self, domain: DomId) -> bool {
        self.entries.values().filter_map(|entry| entry.node.as_ref()).any(|n| n.mentions(domain))
    }
}

/// How far a transaction's draft may grow.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub holder: DomId,
    pub entries: usize,
    pub size: usize,
}

/// The tree as seen through a draft.
pub(crate) struct View<'a> {
    pub tree: &'a Tree,
    pub draft: &'a mut Draft,
    pub bounds: Option<Bounds>,
}

impl View<'_> {
    /// Looks at a node without depending on it.
    pub fn peek(&self, path: &str) -> Option<&Node> {
        match self.draft.entries.get(path) {
            Some(entry) => entry.node.as_ref(),
            None => self.tree.nodes.get(path),
        }
    }

    /// Makes the commit depend on a node, or on its absence.
    pub fn get(&mut self, path: &str) -> Result<Option<Node>, Refusal> {
        let node = self.peek(path).cloned();
        if !self.draft.entries.contains_key(path) {
            self.store(path, node.clone())?;
        }
        Ok(node)
    }

    /// Replaces or removes a node. `fires` says which watches hear of it at the commit.
    pub fn set(
        &mut self,
        path: &str,
        node: Option<Node>,
        fires: Option<Reach>,
    ) -> Result<(), Refusal> {
        let entry = self.store(path, node)?;
        entry.changed = true;
        entry.fires = entry.fires.max(fires);
        Ok(())
    }

    fn store(&mut self, path: &str, mut node: Option<Node>) -> Result<&mut Entry, Refusal> {
        let Draft { entries, size, .. } = &mut *self.draft;
        let before = entries.get(path).map(|entry| copy_size(path, entry.node.as_ref()));
        let grown = *size - before.unwrap_or(0) + copy_size(path, node.as_ref());
        if let Some(bounds) = self.bounds {
            if before.is_none() && entries.len() >= bounds.entries {
                return Err(Refusal::Over(bounds.holder, Quota::TransactionNodes));
            }
            if grown > bounds.size {
                return Err(Refusal::Over(bounds.holder, Quota::Memory));
            }
        }
        *size = grown;
        if let Some(node) = &mut node {
            node.children.shrink_to_fit();
        }
        let seen = self.tree.generation_of(path);
        let unused = Entry { seen, node: None, changed: false, fires: None };
        let entry = entries.entry(path.into()).or_insert(unused);
        entry.node = node;
        Ok(entry)
    }
}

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
            if let Some(old) = self.tree.nodes.get(path) {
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
                let after = draft.entries.get(path).and_then(|entry| entry.node.as_ref());
                let mut versions = self.tree.nodes.get(path).into_iter().chain(after);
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
