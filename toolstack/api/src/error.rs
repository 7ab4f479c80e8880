//! The one shape of every refusal.

use serde::{Deserialize, Serialize};
use std::fmt;
use utoipa::ToSchema;

/// The body of every response whose status is not 200.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Error {
    pub kind: ErrorKind,
    /// One line that names the cause and, where there is one, the fix.
    pub message: String,
    /// The line of the config that is at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request, its config or its kernel is malformed.
    Invalid,
    /// It asks for something that Xoar does not do.
    Unsupported,
    /// This certificate or this Toolstack has no right to it.
    Forbidden,
    /// The certificate has expired, or is older than the list of revocations. It can be renewed.
    Expired,
    NotFound,
    /// The name is taken, or the thing is in use or in the wrong state.
    Conflict,
    /// No delegated backend satisfies the constraint group.
    Constraint,
    /// Memory, disk space, a Toolstack's limit or the audit ring has run out.
    Exhausted,
    TooLarge,
    /// Over the certificate's rate, or its turn has not come. Nothing was done; try again.
    TooMany,
    /// The Toolstack cannot tell yet whether the certificate is revoked.
    Unavailable,
    /// A service VM or a guest did not answer in time.
    Timeout,
    /// The fault is the host's.
    Internal,
}

impl ErrorKind {
    /// The HTTP status that goes with it.
    pub fn status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Forbidden | Self::Expired => 403,
            Self::NotFound => 404,
            Self::Conflict | Self::Constraint => 409,
            Self::TooLarge => 413,
            Self::Unsupported => 422,
            Self::TooMany => 429,
            Self::Internal => 500,
            Self::Unavailable => 503,
            Self::Timeout => 504,
            Self::Exhausted => 507,
        }
    }

    /// An error of this kind.
    pub fn because(self, message: impl fmt::Display) -> Error {
        Error { kind: self, message: message.to_string(), line: None }
    }
}

/// An error that the Toolstack's code keeps as a type, until the API turns it into an [`Error`].
pub trait Fault: std::error::Error + Send + Sync + 'static {
    fn kind(&self) -> ErrorKind;

    /// The line of the config that is at fault.
    fn line(&self) -> Option<u32> {
        None
    }
}

impl<F: Fault> From<F> for Error {
    fn from(fault: F) -> Self {
        Self { kind: fault.kind(), message: fault.to_string(), line: fault.line() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
