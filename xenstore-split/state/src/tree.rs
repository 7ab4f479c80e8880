//! The nodes, by path. Trusts its callers to keep each parent's list of children right.

use crate::STORE;
use crate::ledger::Usage;
use alloc::{collections::BTreeMap, string::String, vec, vec::Vec};
use xenstore_wire::{DomId, Permission, path};

/// A slot in a half-empty B-tree, the longest permission list, and four allocations' headers.
pub(crate) const NODE_OVERHEAD: usize = 352;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub value: Vec<u8>,
    /// Never empty.
    pub permissions: Vec<Permission>,
    /// NUL-terminated names, in order of creation. Each child pays for its own.
    pub children: String,
    pub generation: u64,
    /// Whose quota the node counts toward.
    pub payer: DomId,
}

impl Node {
    pub fn new(permissions: Vec<Permission>, payer: DomId) -> Self {
        Self { value: Vec::new(), permissions, children: String::new(), generation: 0, payer }
    }

    pub fn owner(&self) -> DomId {
        self.permissions[0].domain
    }

    pub fn children(&self) -> impl Iterator<Item = &str> {
        self.children.split_terminator('\0')
    }

    pub fn mentions(&self, domain: DomId) -> bool {
        self.payer == domain || self.permissions.iter().any(|entry| entry.domain == domain)
    }

    pub fn usage(&self, path: &str) -> Usage {
        let name = path::split(path).map_or(0, |(_, name)| name.len());
        Usage { nodes: 1, ..Usage::bytes(NODE_OVERHEAD + path.len() + name + self.value.len()) }
    }
}

pub(crate) struct Tree {
    pub nodes: BTreeMap<String, Node>,
    generation: u64,
}

impl Tree {
    pub fn new() -> Self {
        let skeleton = [("/", "local\0"), ("/local", "domain\0"), (path::HOMES, "")];
        let node = |children: &str| Node {
            children: children.into(),
            ..Node::new(vec![Permission::owner(STORE)], STORE)
        };
        Self {
            nodes: skeleton.map(|(path, names)| (path.into(), node(names))).into(),
            generation: 0,
        }
    }

    /// Replaces or removes a node, as the next generation.
    pub fn put(&mut self, path: String, node: Option<Node>) {
        self.generation += 1;
        match node {
            Some(node) => self.nodes.insert(path, Node { generation: self.generation, ..node }),
            None => self.nodes.remove(&path),
        };
    }

    pub fn generation_of(&self, path: &str) -> Option<u64> {
        self.nodes.get(path).map(|node| node.generation)
    }
}
