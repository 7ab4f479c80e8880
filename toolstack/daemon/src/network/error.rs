//! Why a bridge cannot be added or removed.

use xoar_api::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    #[error("there is no NetBack `{name}`; there are: {known}")]
    NoSuchNetBack { name: String, known: String },
    #[error("the host has several NetBacks, so backend= must name one of: {0}")]
    WhichNetBack(String),
    #[error("{netback} has a bridge {name} already; remove that first, or choose another name")]
    Exists { netback: String, name: String },
    #[error("no bridge `{0}` has been added; `xoar bridge list` shows those that have")]
    NotAdded(String),
    #[error("{0} is declared in host.cfg; remove it there, and boot a new image")]
    Declared(String),
    #[error("{netbacks} each have a bridge {name}; name a backend")]
    Ambiguous { name: String, netbacks: String },
    #[error("{netback} cannot add the bridge {name}: {why}")]
    Unfit { netback: String, name: String, why: String },
    #[error(
        "the bridge {name} cannot be removed, because {why}; detach or destroy its guests first"
    )]
    InUse { name: String, why: String },
}

impl BridgeError {
    pub fn kind(&self) -> ErrorKind {
        use BridgeError::*;
        match self {
            NoSuchNetBack { .. } | NotAdded(_) => ErrorKind::NotFound,
            WhichNetBack(_) | Unfit { .. } => ErrorKind::Invalid,
            Exists { .. } | Declared(_) | Ambiguous { .. } | InUse { .. } => ErrorKind::Conflict,
        }
    }
}
