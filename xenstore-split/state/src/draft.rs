//! Drafts of changes to the tree. Trusts its callers to have checked rights.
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

use crate::quota::{Quota, Refusal};
use crate::tree::{Node, Tree, below};
use crate::watches::Reach;
use alloc::{boxed::Box, collections::BTreeMap, string::String, sync::Arc};
use xenstore_wire::{DomId, Errno};

/// A draft's record and the first B-tree node of its entries.
pub(crate) const DRAFT_OVERHEAD: usize = 1280;
/// An entry's slot in a half-empty B-tree, and its copy of a node.
const ENTRY_OVERHEAD: usize = 296;
/// The work of finding one child by its path, in the bytes that [`Draft::walked`] counts.
const CHILD_WORK: usize = 32;

pub(crate) struct Entry {
    /// The node's generation when the draft first used it; `None` if it was absent.
    pub seen: Option<u64>,
    pub node: Option<Box<Node>>,
    pub changed: bool,
    pub fires: Option<Reach>,
}

fn copy_size(path: &str, node: Option<&Node>) -> usize {
    let content =
        node.map_or(0, |node| node.value.len() + node.children.list().map_or(0, str::len));
    ENTRY_OVERHEAD + path.len() + content
}

#[derive(Default)]
pub(crate) struct Draft {
    pub entries: BTreeMap<Arc<str>, Entry>,
    /// The memory that the entries take.
    pub size: usize,
    /// The work of listing large directories, which takes time and no memory.
    pub walked: usize,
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
            Some(entry) => entry.node.as_deref(),
            None => self.tree.get(path),
        }
    }

    /// The NUL-terminated names of a node's children.
    pub fn children(&mut self, path: &str) -> String {
        if let Some(list) = self.peek(path).map_or(Some(""), |node| node.children.list()) {
            return list.into();
        }
        let mut names = self.tree.children(path);
        for (found, entry) in below(&self.draft.entries, path, "") {
            match (&found[path.len() + 1..], &entry.node) {
                (name, Some(_)) if !name.contains('/') => names.insert(name),
                (name, _) => names.remove(name),
            };
        }
        let list = String::from_iter(names.iter().flat_map(|name| [name, "\0"]));
        self.draft.walked += list.len() + CHILD_WORK * names.len();
        list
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

    fn store(&mut self, path: &str, node: Option<Node>) -> Result<&mut Entry, Refusal> {
        let Draft { entries, size, .. } = &mut *self.draft;
        let before = entries.get(path).map(|entry| copy_size(path, entry.node.as_deref()));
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
        let seen = self.tree.generation_of(path);
        let unused = Entry { seen, node: None, changed: false, fires: None };
        let entry = entries.entry(path.into()).or_insert(unused);
        entry.node = node.map(Box::new);
        Ok(entry)
    }
}
