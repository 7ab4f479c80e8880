//! The quotas of each role, and the refusals that name them.

use crate::Role;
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
    reserved: 48 * KIB,
    memory: 512 * KIB,
    value_size: 2048,
    permissions: 5,
    watches: 128,
    transactions: 10,
    transaction_nodes: 1024,
    unread_events: 16 * KIB,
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

impl Role {
    pub(crate) fn limits(self) -> Limits {
        match self {
            Self::Guest { .. } => GUEST,
            Self::Service => SERVICE,
            Self::Toolstack { .. } => Limits { reserved: 512 * KIB, ..SERVICE },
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
