//! The quotas of each role, and the refusals that name them.

use crate::domain::Role;
use xenstore_wire::{DomId, Errno};

pub(crate) const KIB: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Quota {
    #[error("nodes")]
    Nodes,
    #[error("memory")]
    Memory,
    #[error("value size")]
    ValueSize,
    #[error("permissions")]
    Permissions,
    #[error("watches")]
    Watches,
    #[error("transactions")]
    Transactions,
    #[error("transaction nodes")]
    TransactionNodes,
    #[error("unread replies")]
    UnreadReplies,
    #[error("unread events")]
    UnreadEvents,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub nodes: usize,
    /// Bytes of nodes, watches and open transactions: always available, and at most.
    pub reserved: usize,
    pub memory: usize,
    pub value_size: usize,
    pub permissions: usize,
    pub watches: usize,
    pub transactions: usize,
    pub transaction_nodes: usize,
    /// Bytes of messages that may wait for the client before its events are collapsed.
    pub unread_events: usize,
}

const GUEST: Limits = Limits {
    nodes: 1000,
    reserved: 38 * KIB,
    memory: 512 * KIB,
    value_size: 2048,
    permissions: 5,
    watches: 128,
    transactions: 10,
    transaction_nodes: 1024,
    unread_events: 8 * KIB,
};

const SERVICE: Limits = Limits {
    nodes: 4000,
    reserved: 192 * KIB,
    memory: 1024 * KIB,
    value_size: 4096,
    permissions: 8,
    watches: 4096,
    transactions: 32,
    transaction_nodes: 4096,
    unread_events: 64 * KIB,
};

const TOOLSTACK: Limits = Limits { reserved: 768 * KIB, memory: 1536 * KIB, ..SERVICE };

/// A service VM's limits suit the guests that a heap of this size holds, and grow with a larger one.
const USUAL_HEAP: usize = 26 * KIB * KIB;

impl Limits {
    pub fn of(role: Role, heap: usize) -> Self {
        let usual = match role {
            Role::Guest { .. } => return GUEST,
            Role::Service => SERVICE,
            Role::Toolstack { .. } => TOOLSTACK,
        };
        let scaled = |limit: usize| limit * heap.max(USUAL_HEAP) / USUAL_HEAP;
        Self {
            nodes: scaled(usual.nodes),
            reserved: scaled(usual.reserved),
            memory: scaled(usual.memory),
            watches: scaled(usual.watches),
            unread_events: scaled(usual.unread_events),
            ..usual
        }
    }
}

/// Why a request is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Plain(Errno),
    /// That domain's quota is in the way.
    Over(DomId, Quota),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Plain(errno)
    }
}

impl Refusal {
    pub fn errno(self) -> Errno {
        match self {
            Self::Plain(errno) => errno,
            Self::Over(_, Quota::Watches) => Errno::TooBig,
            Self::Over(..) => Errno::Quota,
        }
    }
}
