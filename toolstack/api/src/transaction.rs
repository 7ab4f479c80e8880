//! What the API says about a guest's run as a transaction.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::access::Role;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Transaction {
    /// It is random, and is in the names of the transaction's volumes and in the audit log.
    pub id: String,
    pub guest: String,
    pub state: TransactionState,
    /// A commit changes these volumes.
    pub volumes: Vec<String>,
    /// Why it is aborted. They may name files, so only an administrator gets them.
    pub reasons: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TransactionState {
    Preparing,
    Running,
    /// The guest has ended, and Inspectors read its disks.
    Inspecting,
    /// It waits for the scanner.
    Scanning,
    /// It waits for a user to commit or abort it.
    Waiting,
    Committing,
    Aborting,
    Committed,
    Aborted,
}

impl Transaction {
    /// This is the one reason of a run that has done nothing wrong.
    pub const AS_CONFIGURED: &str = "its config has tx_end = \"abort\"";
    /// A capture ends with the last frame that fits into this.
    pub const MAX_CAPTURE_BYTES: u64 = 256 << 20;

    pub fn shown_to(self, role: Role) -> Self {
        if role == Role::Admin { self } else { Self { reasons: Vec::new(), ..self } }
    }
}

impl TransactionState {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Committed | Self::Aborted)
    }

    /// Whether nothing more happens unless a user asks for it.
    pub fn is_settled(self) -> bool {
        self.is_over() || self == Self::Waiting
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct TransactionQuery {
    /// Mean this transaction, and not a later one of the same guest.
    pub id: Option<String>,
    /// Wait this long at most until it is over, or waits for a user.
    #[serde(default)]
    pub wait_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Commit,
    Abort,
}

impl crate::target::Word for Verdict {
    const ALL: &[(&str, Self)] = &[("commit", Self::Commit), ("abort", Self::Abort)];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub changes: Vec<FileChange>,
    /// This many further changes were judged, and are not listed.
    pub omitted: u64,
    /// These changed parts of the disks could not be read as files.
    pub unlisted: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FileChange {
    /// The disk's vdev.
    pub disk: String,
    /// It is null on a disk that has no partition table.
    pub partition: Option<u32>,
    pub change: ChangeKind,
    pub folder: bool,
    /// From the filesystem's root. A backslash, a control character and a byte that is no UTF-8
    /// are written as in `\x5c`.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}
