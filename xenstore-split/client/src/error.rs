//! Why a request to the store failed.

use alloc::string::String;
use xenstore_wire::{Errno, Kind};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("XenStore refused {kind:?} of {subject:?}: {errno}")]
    Refused { kind: Kind, subject: String, errno: Errno },
    #[error("XenStore node {0:?} does not hold the kind of value expected")]
    BadValue(String),
    #[error("XenStore sent a malformed reply")]
    BadReply,
    #[error("cannot reach XenStore: {0}")]
    Transport(String),
}

impl Error {
    /// The store's answer, if it was the store that refused.
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Refused { errno, .. } => Some(*errno),
            _ => None,
        }
    }

    /// Whether the request was only cut short.
    pub fn is_worth_repeating(&self) -> bool {
        matches!(self.errno(), Some(Errno::Io | Errno::Conflict))
    }
}

/// Repeats a request for as long as it is only cut short.
pub fn persistently<T>(mut request: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match request() {
            Err(error) if error.is_worth_repeating() => {}
            result => return result,
        }
    }
}
