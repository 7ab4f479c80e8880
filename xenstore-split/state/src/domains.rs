//! What the store does when a domain arrives, restarts, shuts down or goes. Trusts Xen's word on each.

use crate::client::Client;
use crate::connection::Connection;
use crate::domain::{Domain, Role, STORE};
use crate::draft::{Draft, View};
use crate::ledger::Full;
use crate::quota::Refusal;
use crate::rights::backend_client;
use crate::store::Store;
use crate::tree::Node;
use crate::watches::Reach;
use alloc::{collections::BTreeSet, string::String, string::ToString, sync::Arc, vec::Vec};
use xenstore_wire::{DomId, Errno, Permission, path};

fn is_home(path: &str) -> bool {
    matches!(path::in_home(path), Some((_, "")))
}

impl Store {
    /// Takes on a new client and makes its home.
    pub fn admit(&mut self, domain: Domain) -> Result<(), Full> {
        let id = domain.id;
        self.remove(id);
        let limits = self.ledger.open(id, domain.role).inspect_err(|Full| {
            if let Role::Guest { owner } = domain.role {
                self.turned_away.insert(id, owner);
            }
        })?;
        self.disown(id);
        let client = Client {
            domain,
            limits,
            connection: Connection::new(limits.unread_events),
            transactions: Default::default(),
            last_transaction: 0,
            rests_until: Default::default(),
            reported: Vec::new(),
        };
        self.clients.insert(id, client.into());
        self.due.insert(id);
        let home = Node::new(&[Permission::owner(id)], id);
        self.change(|view| view.attach(&path::home(id), home, Some(Reach::Ancestors)));
        self.write_facts(id);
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
            view.set(
                &path,
                Some(Node { value: name.as_bytes().into(), ..node }),
                Some(Reach::Ancestors),
            )
        });
    }

    /// A domain has shut down, and is not destroyed yet.
    pub fn shut_down(&mut self, id: DomId) {
        self.tell_owner(id, path::RELEASE_DOMAIN);
    }

    /// Removes a rolled-back Toolstack's own devices, so that their backends unmap its memory.
    pub fn unplug(&mut self, id: DomId) {
        if matches!(self.role(id), Some(Role::Toolstack { .. })) {
            self.detach_all(self.tree.places_of(id), |path, _| backend_client(path) == Some(id));
        }
    }

    /// Takes from a backend's home all that it may have kept of its last constraint group. The
    /// devices of its Toolstacks stay, since those are in no group.
    pub fn clear_home(&mut self, id: DomId) {
        let Some(client) = self.clients.get(&id) else { return };
        let toolstacks = client.domain.delegates.clone();
        let is_device = |path: &str| backend_client(path).is_some_and(|t| toolstacks.contains(&t));
        let in_home = |path: &str| path::in_home(path).is_some_and(|(home, _)| home == id);
        // The home itself, and the directories between it and those devices.
        let mut ways = BTreeSet::from([path::home(id)]);
        let mut paths = Vec::from_iter(self.tree.descendants(&path::home(id)).cloned());
        for path in paths.iter().filter(|path| is_device(path)) {
            let ancestors = path.match_indices('/').map(|(end, _)| &path[..end]);
            ways.extend(ancestors.filter(|it| in_home(it) && !is_device(it)).map(String::from));
        }
        paths.extend(self.tree.places_of(id));
        self.detach_all(paths, |path, node| match in_home(path) {
            true => !is_device(path) && !ways.contains(path),
            false => node.owner() == id,
        });
        self.change(|view| {
            ways.iter().try_for_each(|path| {
                let Some(node) = view.get(path)? else { return Ok(()) };
                let permissions = [Permission::owner(id)].into();
                view.set(path, Some(Node { value: Default::default(), permissions, ..node }), None)
            })
        });
        self.write_facts(id);
    }

    /// Forgets a domain with its home, its devices in every backend, and the nodes that it owns.
    pub fn remove(&mut self, id: DomId) {
        self.turned_away.remove(&id);
        if !self.clients.contains_key(&id) {
            return;
        }
        self.reset(id);
        let home = path::home(id);
        let paths = [home.as_str().into()].into_iter().chain(self.tree.places_of(id)).collect();
        self.detach_all(paths, |path, node| {
            path == home
                || (node.owner() == id && !is_home(path))
                || backend_client(path) == Some(id)
        });
        self.disown(id);
        self.tell_owner(id, path::RELEASE_DOMAIN);
        self.clients.remove(&id);
        self.due.remove(&id);
        self.ledger.close(id);
    }

    fn role(&self, id: DomId) -> Option<Role> {
        self.clients.get(&id).map(|client| client.domain.role)
    }

    /// Removes the chosen nodes among `paths`, each with all that is below it.
    fn detach_all(&mut self, paths: Vec<Arc<str>>, is_chosen: impl Fn(&str, &Node) -> bool) {
        self.change(|view| {
            for path in &paths {
                if view.peek(path).is_some_and(|node| is_chosen(path, node)) {
                    view.detach(path)?;
                }
            }
            Ok(())
        });
    }

    /// Puts `name` and `domid` in a home that lacks them.
    fn write_facts(&mut self, id: DomId) {
        let Some(client) = self.clients.get(&id) else { return };
        let facts = [("name", client.domain.name.clone()), ("domid", id.to_string())];
        self.change(|view| {
            facts.into_iter().try_for_each(|(name, value)| {
                let node = Node::new(&[Permission::owner(STORE), Permission::read(id)], id);
                let path = path::join(&path::home(id), name);
                view.attach(&path, Node { value: value.as_bytes().into(), ..node }, None)
            })
        });
    }

    /// Takes an id out of every permission list, so that its next bearer inherits nothing.
    fn disown(&mut self, id: DomId) {
        for path in self.tree.places_of(id) {
            let Some(old) = self.tree.get(&path).filter(|node| node.mentions(id)) else { continue };
            let heir = |domain| if domain == id { STORE } else { domain };
            let owner = Permission { domain: heir(old.owner()), ..old.permissions[0] };
            let others = old.permissions[1..].iter().copied().filter(|entry| entry.domain != id);
            let permissions = [owner].into_iter().chain(others).collect();
            let new = Node { permissions, payer: heir(old.payer), ..old.clone() };
            self.ledger.book(old.payer, -old.usage(&path));
            self.ledger.book(new.payer, new.usage(&path));
            self.tree.replace(path, Some(new.into()));
        }
        for holder in &self.transacting {
            let client = self.clients.get_mut(holder);
            let drafts = client.into_iter().flat_map(|client| client.transactions.values_mut());
            for draft in drafts.filter(|draft| draft.mentions(id)) {
                draft.doomed.get_or_insert(Errno::Conflict);
            }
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
        if let Some(Role::Guest { owner }) = self.role(id) {
            self.fire(event, Reach::Exact, &[owner].into());
        }
    }
}
