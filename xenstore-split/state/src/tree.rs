//! The nodes, by path, and where each domain is named. Trusts its callers to keep each parent's
//! list of children right.

use crate::domain::STORE;
use crate::ledger::Usage;
use alloc::collections::{BTreeMap, BTreeSet, btree_map};
use alloc::{boxed::Box, format, sync::Arc, vec::Vec};
use core::ops::Bound::{Excluded, Included};
use xenstore_wire::{DomId, Permission, path};

/// A slot in a half-empty B-tree, the node with a guest's longest list, and the headers of its
/// allocations.
const NODE_OVERHEAD: usize = 240;
/// A slot in the index of the places that name a domain.
const MENTION_OVERHEAD: usize = 64;
/// The longest list of children that a node keeps, in bytes.
const LIST_MAX: usize = 512;

/// The names of a node's children, NUL-terminated and in order of creation.
///
/// A directory that outgrows [`LIST_MAX`] gives its list up, so that adding or removing one child
/// costs the same however many there are. Its children are then found by their paths.
#[derive(Clone, Debug)]
pub(crate) struct Children(Option<Box<str>>);

impl Children {
    pub fn list(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub fn add(&mut self, name: &str) {
        let list = self.list().filter(|list| list.len() + name.len() < LIST_MAX);
        self.0 = list.map(|list| [list, name, "\0"].concat().into());
    }

    pub fn remove(&mut self, name: &str) {
        let is_other = |entry: &&str| entry.strip_suffix('\0') != Some(name);
        self.0 = self.list().map(|list| list.split_inclusive('\0').filter(is_other).collect());
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub value: Box<[u8]>,
    /// Never empty.
    pub permissions: Box<[Permission]>,
    /// Each child pays for its own name.
    pub children: Children,
    pub generation: u64,
    /// Whose quota the node counts toward.
    pub payer: DomId,
}

impl Node {
    pub fn new(permissions: &[Permission], payer: DomId) -> Self {
        let (value, children) = (Box::default(), Children(Some("".into())));
        Self { value, permissions: permissions.into(), children, generation: 0, payer }
    }

    pub fn owner(&self) -> DomId {
        self.permissions[0].domain
    }

    pub fn mentions(&self, domain: DomId) -> bool {
        self.payer == domain || self.permissions.iter().any(|entry| entry.domain == domain)
    }

    /// The domains under which the index has this node. A domain's home needs no entry, and of its
    /// directory in a backend only the top does.
    fn index_keys(&self, path: &str) -> Vec<DomId> {
        let (home, client) = (path::in_home(path), path::in_backend(path));
        let is_within = |id| [home, client].iter().flatten().any(|(owner, _)| *owner == id);
        let named = self.permissions.iter().map(|entry| entry.domain).chain([self.payer]);
        let mut keys = Vec::from_iter(named.filter(|id| *id != STORE && !is_within(*id)));
        keys.extend(client.filter(|(_, rest)| rest.is_empty()).map(|(id, _)| id));
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    pub fn usage(&self, path: &str) -> Usage {
        let name = path::split(path).map_or(0, |(_, name)| name.len());
        let overhead = NODE_OVERHEAD + MENTION_OVERHEAD * self.index_keys(path).len();
        Usage { nodes: 1, ..Usage::bytes(overhead + path.len() + name + self.value.len()) }
    }
}

/// The entries of `map` whose paths lie below `parent`, from `parent/first` on.
pub(crate) fn below<'a, V>(
    map: &'a BTreeMap<Arc<str>, V>,
    parent: &str,
    first: &str,
) -> btree_map::Range<'a, Arc<str>, V> {
    // '0' is the character after '/'.
    let (start, end) = (format!("{parent}/{first}"), format!("{parent}0"));
    map.range::<str, _>((Included(&*start), Excluded(&*end)))
}

pub(crate) struct Tree {
    nodes: BTreeMap<Arc<str>, Box<Node>>,
    /// See [`Node::index_keys`].
    index: BTreeSet<(DomId, Arc<str>)>,
    generation: u64,
}

impl Tree {
    pub fn new() -> Self {
        let skeleton = [("/", "local\0"), ("/local", "domain\0"), (path::HOMES, "")];
        let node = |children: &str| Node {
            children: Children(Some(children.into())),
            ..Node::new(&[Permission::owner(STORE)], STORE)
        };
        let nodes = skeleton.map(|(path, names)| (path.into(), node(names).into())).into();
        Self { nodes, index: BTreeSet::new(), generation: 0 }
    }

    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path).map(Box::as_ref)
    }

    /// The paths of all that lies below `path`, each after its parent.
    pub fn descendants<'a>(&'a self, path: &str) -> impl Iterator<Item = &'a Arc<str>> + use<'a> {
        below(&self.nodes, path, "").map(|(path, _)| path)
    }

    /// The names of a node's children. It steps over what lies below each.
    pub fn children(&self, path: &str) -> BTreeSet<&str> {
        let (mut names, mut rest) = (Vec::new(), below(&self.nodes, path, ""));
        while let Some((found, _)) = rest.next() {
            let name = &found[path.len() + 1..];
            match name.split_once('/') {
                None => names.push(name),
                Some((child, _)) => rest = below(&self.nodes, path, &format!("{child}0")),
            }
        }
        names.into_iter().collect()
    }

    /// Every node outside a domain's home that names the domain or lies in one of its directories
    /// in a backend.
    pub fn places_of(&self, domain: DomId) -> Vec<Arc<str>> {
        let mut places = Vec::new();
        let entries = self.index.range((domain, "".into())..);
        for (_, path) in entries.take_while(|(id, _)| *id == domain) {
            places.push(path.clone());
            if path::in_backend(path) == Some((domain, "")) {
                places.extend(self.descendants(path).cloned());
            }
        }
        places
    }

    /// Replaces or removes a node, as the next generation.
    pub fn put(&mut self, path: Arc<str>, mut node: Option<Box<Node>>) {
        self.generation += 1;
        if let Some(node) = &mut node {
            node.generation = self.generation;
        }
        self.replace(path, node);
    }

    /// Replaces or removes a node, which no transaction notices unless the generation differs.
    pub fn replace(&mut self, path: Arc<str>, node: Option<Box<Node>>) {
        for id in self.nodes.remove(&path).iter().flat_map(|old| old.index_keys(&path)) {
            self.index.remove(&(id, path.clone()));
        }
        if let Some(node) = node {
            self.index.extend(node.index_keys(&path).into_iter().map(|id| (id, path.clone())));
            self.nodes.insert(path, node);
        }
    }

    pub fn generation_of(&self, path: &str) -> Option<u64> {
        self.get(path).map(|node| node.generation)
    }
}
