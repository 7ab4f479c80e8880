//! Turns every failure into the API's one error shape.

use std::fmt;

use xoar_api::ErrorKind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub xoar_api::Error);

pub type Result<T> = std::result::Result<T, Error>;

/// An [`Error`] of the given [`ErrorKind`], with a formatted message.
macro_rules! refusal {
    ($kind:ident, $($message:tt)*) => {
        $crate::error::Error(xoar_api::ErrorKind::$kind.because(format_args!($($message)*)))
    };
}
pub(crate) use refusal;

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Says what the failure was about.
    pub fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}

impl From<xoar_api::Error> for Error {
    fn from(error: xoar_api::Error) -> Self {
        Self(error)
    }
}

impl From<Error> for xoar_api::Error {
    fn from(Error(error): Error) -> Self {
        error
    }
}

impl From<xen_abi::Errno> for Error {
    fn from(errno: xen_abi::Errno) -> Self {
        use xen_abi::Errno;
        match errno {
            Errno::EPERM | Errno::EACCES => {
                refusal!(Forbidden, "Xen does not allow this Toolstack that: {errno}")
            }
            Errno::ESRCH => refusal!(NotFound, "the domain is gone, or is not this Toolstack's"),
            Errno::ENOBUFS => refusal!(
                Exhausted,
                "this Toolstack's share of the audit ring is full, so Xen makes no new dependency \
                 for it; wait until its records are shipped, or bring the audit database back"
            ),
            _ => refusal!(Internal, "Xen refused: {errno}"),
        }
    }
}

impl From<xenstore_client::Error> for Error {
    fn from(error: xenstore_client::Error) -> Self {
        refusal!(Internal, "{error}")
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        refusal!(Internal, "{error}")
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        refusal!(Internal, "{error:#}")
    }
}

impl From<volumes::Error> for Error {
    fn from(error: volumes::Error) -> Self {
        use volumes::Error::*;
        let kind = match error {
            BadName(_) | Empty | WouldShrink { .. } => ErrorKind::Invalid,
            NotFound(_) => ErrorKind::NotFound,
            Exists(_) | InUse(_) | Incomplete(_) | Blank | Foreign => ErrorKind::Conflict,
            NoSpace { .. } | TooMany | TooSmall(_) => ErrorKind::Exhausted,
            TwoTables | WhichDisk | OtherDisk => ErrorKind::Conflict,
            NoSuchDisk => ErrorKind::NotFound,
            NotManager => ErrorKind::Forbidden,
            Timeout(_) => ErrorKind::Timeout,
            _ => ErrorKind::Internal,
        };
        Self(kind.because(error))
    }
}

impl From<xoar_config::Diagnostic> for Error {
    fn from(diagnostic: xoar_config::Diagnostic) -> Self {
        let mut error = refusal!(Invalid, "{}; {}", diagnostic.message, diagnostic.help);
        error.0.line = diagnostic.line().and_then(|line| line.try_into().ok());
        error
    }
}

impl From<xoar_config::Refusal> for Error {
    fn from(refused: xoar_config::Refusal) -> Self {
        refusal!(Unsupported, "{refused}")
    }
}
