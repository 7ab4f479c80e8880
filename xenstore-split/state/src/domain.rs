//! What the store knows of a domain. All of it is Xen's word.

use alloc::{string::String, vec::Vec};
use xenstore_wire::DomId;

/// Owns the nodes that the store makes for itself. No client has this id.
pub(crate) const STORE: DomId = 0;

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
