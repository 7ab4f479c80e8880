//! The monitor's rules: who may do what to a node, and who pays for it.
//! Trusts Xen's word on roles, owners and delegations.
//!
//! A node's permission list works as in any XenStore. Where dom0 would be above the lists
//! everywhere, here a service VM is above them only where it has authority.

use crate::client::Clients;
use crate::domain::{Domain, Role};
use crate::quota::Limits;
use crate::tree::Node;
use xenstore_wire::{DomId, path};

#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub read: bool,
    pub write: bool,
    /// May replace the permission list.
    pub own: bool,
}

/// The `G` of a path at or below `/local/domain/B/backend/<kind>/G`.
pub(crate) fn backend_client(path: &str) -> Option<DomId> {
    path::in_backend(path).map(|(client, _)| client)
}

/// One client among all.
#[derive(Clone, Copy)]
pub(crate) struct Viewer<'a> {
    pub me: &'a Domain,
    pub limits: &'a Limits,
    clients: &'a Clients,
}

impl<'a> Viewer<'a> {
    pub fn new(clients: &'a Clients, id: DomId) -> Option<Self> {
        clients.get(&id).map(|client| Self { me: &client.domain, limits: &client.limits, clients })
    }

    pub fn is_toolstack(self) -> bool {
        matches!(self.me.role, Role::Toolstack { .. })
    }

    fn other_is(self, id: DomId, rule: impl FnOnce(&Domain) -> bool) -> bool {
        self.is_toolstack() && self.clients.get(&id).is_some_and(|other| rule(&other.domain))
    }

    /// Whether this is a Toolstack, and `id` is itself or its guest.
    pub fn manages(self, id: DomId) -> bool {
        self.other_is(id, |it| id == self.me.id || it.role == Role::Guest { owner: self.me.id })
    }

    /// Whether `id` is a service VM that is delegated to this Toolstack.
    pub fn uses(self, id: DomId) -> bool {
        self.other_is(id, |other| other.delegates.contains(&self.me.id))
    }

    /// Whether it has every right at `path`, whatever the list says.
    pub fn has_authority(self, path: &str) -> bool {
        path::in_home(path).is_some_and(|(home, _)| {
            (home == self.me.id && !self.me.is_guest())
                || self.manages(home)
                || (self.uses(home) && backend_client(path).is_some_and(|id| self.manages(id)))
        })
    }

    fn reads_status(self, path: &str) -> bool {
        let is_host = self.me.role == Role::Toolstack { host: true };
        path::in_home(path).is_some_and(|(home, rest)| {
            path::is_within(rest, "status")
                && (self.uses(home) || (is_host && self.other_is(home, |it| !it.is_guest())))
        })
    }

    /// Its rights at `path`, where `node` is that node or else its nearest ancestor.
    pub fn rights(self, path: &str, node: &Node) -> Rights {
        if node.owner() == self.me.id || self.has_authority(path) {
            return Rights { read: true, write: true, own: true };
        }
        let entry = node.permissions.iter().find(|entry| entry.domain == self.me.id);
        let access = entry.unwrap_or(&node.permissions[0]).access;
        let read = access.reads() || self.reads_status(path);
        Rights { read, write: access.writes(), own: false }
    }

    /// Whether `path` is a directory on the way to a Toolstack's own nodes. It may list one,
    /// and sees only the children that it [`Self::is_shown`].
    pub fn passes_through(self, path: &str) -> bool {
        match path::in_home(path) {
            None => self.is_toolstack() && path::is_within(path::HOMES, path),
            Some((home, rest)) => {
                let leads_to_devices = path::is_within(rest, "backend")
                    && rest.bytes().filter(|&byte| byte == b'/').count() <= 1;
                self.uses(home) && (rest.is_empty() || leads_to_devices)
            }
        }
    }

    pub fn is_shown(self, path: &str) -> bool {
        self.has_authority(path) || self.reads_status(path) || self.passes_through(path)
    }

    /// Whether `path` is about a domain that this Toolstack is not related to. As in Xen, such a
    /// domain does not exist for it, and so looks the same as one of its own that has just gone.
    pub fn is_foreign(self, path: &str) -> bool {
        self.is_toolstack()
            && path::in_home(path)
                .is_some_and(|(home, _)| !self.uses(home) || backend_client(path).is_some())
    }

    pub fn may_give(self, path: &str, owner: DomId) -> bool {
        let in_its_home = path::in_home(path).is_some_and(|(home, _)| home == owner);
        self.manages(owner) || (self.uses(owner) && in_its_home && self.has_authority(path))
    }

    /// Who pays for a node that this client creates or gives to `owner`. `inherited` is the
    /// payer of its parent, or its own until now.
    ///
    /// A guest pays for its devices' nodes in a backend, and nobody can run up the bill of a
    /// backend that tenants share.
    pub fn payer(self, path: &str, owner: DomId, inherited: DomId) -> DomId {
        match backend_client(path) {
            Some(client) if self.manages(client) || inherited == client => client,
            _ if self.manages(owner) => owner,
            _ => self.me.id,
        }
    }
}
