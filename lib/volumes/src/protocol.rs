//! What a Toolstack and BlkBack say about volumes, as JSON in XenStore.
//!
//! Toolstack `T` writes `backend/volumes/T/<id>/request` in BlkBack's home, with a random id.
//! BlkBack writes `reply` beside it, and `T` removes both. A rollback can come between doing
//! and answering, so every request gives the same result when it is carried out twice.

use serde::{Deserialize, Serialize};

use crate::{Error, Origin};

/// Below BlkBack's home.
pub const DIRECTORY: &str = "backend/volumes";
pub const REQUEST: &str = "request";
pub const REPLY: &str = "reply";
/// Rewritten while a long request goes on.
pub const PROGRESS: &str = "progress";
/// Below BlkBack's home. It holds the restart count, a colon, and what BlkBack has repaired.
pub const REPAIRED: &str = "status/repaired";
/// Volumes or disks in one reply, so that it fits a XenStore node.
pub const PAGE: usize = 12;
/// The most characters of a disk's model, and of its serial number.
pub const MAX_LABEL: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// That of the request that made it.
    pub id: u64,
    pub name: String,
    /// The exact length. A guest sees it rounded up to whole sectors.
    pub bytes: u64,
    /// False until its import is finished. Only its Toolstack can attach it until then.
    pub complete: bool,
    pub attached: bool,
    #[serde(default)]
    pub origin: Origin,
}

/// What tells a disk from the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub model: String,
    /// No other disk of the controller has the same.
    pub serial: String,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Volumes,
    Blank,
    Foreign,
    Damaged,
    Newer,
    /// The disk is too small, or cannot be read.
    Unusable,
}

/// A disk of BlkBack's controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    pub identity: Identity,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Init {
        erase: bool,
        #[serde(default)]
        serial: Option<String>,
    },
    /// The next [`PAGE`] disks of the controller.
    Drives {
        skip: usize,
    },
    /// The next [`PAGE`] volumes in the order of their names.
    List {
        after: String,
    },
    Find {
        name: String,
    },
    Create {
        name: String,
        bytes: u64,
        complete: bool,
    },
    Clone {
        source: String,
        name: String,
    },
    Finish {
        name: String,
        id: u64,
    },
    Resize {
        name: String,
        bytes: u64,
    },
    SetOrigin {
        id: u64,
        origin: Origin,
    },
    Delete {
        id: u64,
    },
}

impl Request {
    /// Whether it may take many steps. BlkBack works on one of these at a time.
    pub fn is_long(&self) -> bool {
        matches!(
            self,
            Self::Create { .. } | Self::Clone { .. } | Self::Resize { .. } | Self::Delete { .. }
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Volume(Volume),
    Volumes(Vec<Volume>),
    Drives(Vec<Drive>),
}

pub type Reply = Result<Answer, Error>;
