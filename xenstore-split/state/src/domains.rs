//! What the store does when a domain arrives, shuts down or goes. Trusts Xen's word on each.

use crate::connection::Connection;
use crate::draft::{Draft, View};
use crate::quota::Refusal;
use crate::rights::backend_client;
use crate::tree::Node;
use crate::watches::Reach;
use crate::{Client, Full, STORE, Store};
use alloc::{string::String, string::ToString, vec, vec::Vec};
use xenstore_wire::{DomId, Errno, Permission, path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Guest {
        owner: DomId,
    },
    /// `host` is the one with the host-wide controls.
    Toolstack {
        host: bool,
    },
    /// A backend, or any other service VM.
    Service,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    pub id: DomId,
    pub name: String,
    pub role: Role,
    /// The Toolstacks that a service VM is delegated to.
    pub delegates: Vec<DomId>,
}

impl Domain {
    pub(crate) fn is_guest(&self) -> bool {
        matches!(self.role, Role::Guest { .. })
    }
}

fn is_home(path: &str) -> bool {
    matches!(path::in_home(path), Some((_, "")))
}

impl Store {
    /// Takes on a new client and makes its home.
    pub fn admit(&mut self, domain: Domain) -> Result<(), Full> {
        let (id, limits) = (domain.id, domain.role.limits());
        self.remove(id);
        if let Err(full) = self.ledger.open(id, limits) {
            if let Role::Guest { owner } = domain.role {
                self.turned_away.insert(id, owner);
            }
            return Err(full);
        }
        self.disown(id);
        let facts = [("name", domain.name.clone()), ("domid", id.to_string())];
        let client = Client {
            domain,
            connection: Connection::new(limits.unread_events),
            transactions: Default::default(),
            last_transaction: 0,
            rests_until: Default::default(),
            reported: Vec::new(),
        };
        self.clients.insert(id, client);
        self.change(|view| {
            let (home, fires) = (path::home(id), Some(Reach::Ancestors));
            view.attach(&home, Node::new(vec![Permission::owner(id)], id), fires)?;
            facts.into_iter().try_for_each(|(name, value)| {
                let node = Node::new(vec![Permission::owner(STORE), Permission::read(id)], id);
                view.attach(&path::join(&home, name), Node { value: value.into(), ..node }, None)
            })
        });
        self.tell_owner(id, path::INTRODUCE_DOMAIN);
        Ok(())
    }

    /// Follows Xen's name for a domain.
    pub fn rename(&mut self, id: DomId, name: &str) {
        let renamed = self.clients.get_mut(&id).filter(|client| client.domain.name != name);
        let Some(client) = renamed else { return };
        client.domain.name = name.into();
        self.change(|view| {
            let path = path::join(&path::home(id), "name");
            let Some(node) = view.get(&path)? else { return Ok(()) };
            view.set(&path, Some(Node { value: name.into(), ..node }), Some(Reach::Ancestors))
        });
    }

    /// A domain has shut down, and is not destroyed yet.
    pub fn shut_down(&mut self, id: DomId) {
        self.tell_owner(id, path::RELEASE_DOMAIN);
    }

    /// Forgets a domain with its home, its devices in every backend, and the nodes that it owns.
    pub fn remove(&mut self, id: DomId) {
        self.turned_away.remove(&id);
        if !self.clients.contains_key(&id) {
            return;
        }
        self.reset(id);
        let home = path::home(id);
        self.change(|view| {
            let tree = view.tree;
            for (path, node) in &tree.nodes {
                let is_its = *path == home
                    || (node.owner() == id && !is_home(path))
                    || backend_client(path) == Some(id);
                if is_its && view.peek(path).is_some() {
                    view.detach(path)?;
                }
            }
            Ok(())
        });
        self.disown(id);
        self.tell_owner(id, path::RELEASE_DOMAIN);
        self.clients.remove(&id);
        self.ledger.close(id);
    }

    /// Takes an id out of every permission list, so that its next bearer inherits nothing.
    fn disown(&mut self, id: DomId) {
        for node in self.tree.nodes.values_mut().filter(|node| node.mentions(id)) {
            if node.owner() == id {
                node.permissions[0].domain = STORE;
            }
            if node.payer == id {
                node.payer = STORE;
            }
            node.permissions.retain(|entry| entry.domain != id);
        }
        let drafts = self.clients.values_mut().flat_map(|client| client.transactions.values_mut());
        for draft in drafts.filter(|draft| draft.mentions(id)) {
            draft.doomed.get_or_insert(Errno::Conflict);
        }
    }

    /// Makes a change of the store's own.
    fn change(&mut self, work: impl FnOnce(&mut View) -> Result<(), Refusal>) {
        let mut draft = Draft::default();
        let outcome = work(&mut View { tree: &self.tree, draft: &mut draft, bounds: None });
        let outcome = outcome.and_then(|()| self.commit(STORE, draft));
        debug_assert_eq!(outcome, Ok(()), "removals and new homes always fit");
    }

    fn tell_owner(&mut self, id: DomId, event: &str) {
        if let Some(Role::Guest { owner }) = self.clients.get(&id).map(|it| it.domain.role) {
            self.fire(event, Reach::Exact, &[owner].into());
        }
    }
}
