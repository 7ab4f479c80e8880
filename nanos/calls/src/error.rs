//! Why a call fails.

use private_protocol::MAX_PATH;
use private_protocol::call::MAX_DESCRIPTORS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    // The application or its config is at fault.
    #[error("this is a private application of another version, or was started as a guest")]
    NotPrivate,
    #[error("the host has no Console, which a private application needs")]
    NoConsole,
    #[error("a path starts with a slash, and has at most {MAX_PATH} bytes and no NUL")]
    BadPath,
    #[error("the descriptor is not open")]
    BadDescriptor,
    #[error("{MAX_DESCRIPTORS} descriptors are open already")]
    TooManyOpen,
    #[error("there is no such private file")]
    NotFound,
    #[error("private files are read-only")]
    ReadOnly,
    #[error("that socket is routed to the private side, which has no network")]
    NoNetwork,
    #[error("that cannot be done with this descriptor")]
    Unsupported,

    // The guest's word, which may be false.
    #[error("it is not ready; wait with poll")]
    WouldBlock,
    #[error("the guest reports Linux's error {0}")]
    Guest(u16),

    // The guest is at fault. Each of these ends all descriptors that lead to it.
    #[error("xoar-host does not run in the guest")]
    NoHost,
    #[error("xoar-host has not answered")]
    Silent,
    #[error("xoar-host has given a false answer")]
    FalseAnswer,
    #[error("the xoar-host that had the descriptor is gone")]
    HostGone,
}

impl Error {
    /// Whether no descriptor from before this error leads to the guest any more.
    pub fn ends_session(self) -> bool {
        matches!(self, Self::NoHost | Self::Silent | Self::FalseAnswer | Self::HostGone)
    }
}
