//! What a client certificate may do, and how often.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A client certificate with this DNS name is read-only.
pub const READ_ONLY_NAME: &str = "read-only.xoar";
/// The most keys that one Toolstack keeps revoked.
pub const MAX_REVOCATIONS: usize = 1024;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Changes nothing, and sees no guest's disk, console or screen.
    ReadOnly,
    Admin,
}

/// How many requests one certificate may send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub per_second: u32,
    /// At once, after a pause.
    pub burst: u32,
}

impl Role {
    pub fn rate(self) -> Rate {
        match self {
            Self::ReadOnly => Rate { per_second: 10, burst: 100 },
            Self::Admin => Rate { per_second: 200, burst: 2000 },
        }
    }
}

/// The client of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Caller {
    /// The SHA-256 of its public key (the DER SubjectPublicKeyInfo), in lower-case hexadecimal.
    pub key_id: String,
    pub role: Role,
}

/// Whether `text` has the form of a [`Caller::key_id`].
pub fn is_key_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
