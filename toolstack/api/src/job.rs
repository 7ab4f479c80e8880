//! What the API says about long work on volumes and guests.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Work that goes on, or that has failed lately.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: u64,
    pub kind: JobKind,
    /// The name of a volume, or of a guest.
    pub subject: String,
    /// How far it has come through its volumes, counting their zeros too.
    pub done_bytes: u64,
    /// It is null where that is not known.
    pub total_bytes: Option<u64>,
    /// Why it has failed. It is null while the work goes on.
    pub error: Option<crate::Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    Import,
    Export,
    Backup,
    Recover,
    Create,
    Resize,
    Delete,
    Capture,
    Save,
    Restore,
    Migrate,
}
