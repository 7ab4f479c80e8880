//! What a client certificate may do, and how often.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The name in every Toolstack's certificate. Its own authority tells one from another.
pub const SERVER_NAME: &str = "toolstack.xoar";
/// A client certificate with this DNS name is read-only.
pub const READ_ONLY_NAME: &str = "read-only.xoar";
/// One with this name is an operator's. It has [`READ_ONLY_NAME`] too, so that a host which does
/// not know the role takes it for read-only, and not for an administrator's.
pub const OPERATOR_NAME: &str = "operator.xoar";
/// The most keys that one Toolstack keeps revoked.
pub const MAX_REVOCATIONS: usize = 1024;
/// The header of a response that tells its client of a certificate that is about to expire.
pub const WARNING_HEADER: &str = "Xoar-Warning";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Changes nothing, and sees no guest's disk, console or screen.
    ReadOnly,
    /// Also makes, migrates and deletes guests and their volumes, and changes nothing of the host.
    Operator,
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
    /// Reads a client certificate's role from the DNS names that it has.
    pub fn of_certificate(has_name: impl Fn(&str) -> bool) -> Self {
        match (has_name(OPERATOR_NAME), has_name(READ_ONLY_NAME)) {
            (true, _) => Self::Operator,
            (_, true) => Self::ReadOnly,
            _ => Self::Admin,
        }
    }

    /// The DNS names that mark a certificate as this role's.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::ReadOnly => &[READ_ONLY_NAME],
            Self::Operator => &[READ_ONLY_NAME, OPERATOR_NAME],
            Self::Admin => &[],
        }
    }

    /// How a message calls the clients of this role.
    pub fn clients(self) -> &'static str {
        match self {
            Self::ReadOnly => "read-only clients",
            Self::Operator => "operators",
            Self::Admin => "administrators",
        }
    }

    /// How many long polls and streams of events the clients of this role may have open in all.
    pub fn max_streams(self) -> usize {
        match self {
            Self::ReadOnly | Self::Operator => 100,
            Self::Admin => 400,
        }
    }

    pub fn rate(self) -> Rate {
        match self {
            Self::ReadOnly => Rate { per_second: 10, burst: 100 },
            Self::Operator => Rate { per_second: 100, burst: 1000 },
            Self::Admin => Rate { per_second: 200, burst: 2000 },
        }
    }
}

/// The client of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Caller {
    /// The SHA-256 of its public key (the DER SubjectPublicKeyInfo), in lower-case hexadecimal.
    pub key_id: String,
    pub role: Role,
    /// Whether that key is the authority's own, which is always let in.
    #[serde(default)]
    pub is_authority: bool,
    /// When the certificate was issued, in seconds since 1970.
    #[serde(default)]
    pub issued_s: u64,
    /// When it expires, in seconds since 1970; null if it never does.
    pub expires_s: Option<u64>,
}

/// What a Toolstack checks certificates against.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RevocationList {
    /// The ids of the keys that are shut out.
    pub revoked: BTreeSet<String>,
    /// Certificates that were issued earlier are refused, as a list that was lost may have held
    /// them. In seconds since 1970. A request sets it only if the Toolstack has no list.
    pub valid_from_s: u64,
    /// The time as the authority last gave it, plus the time for which the host has run since,
    /// in seconds since 1970. A certificate that has expired by it is refused, whatever the
    /// host's clock says.
    pub time_s: u64,
}

/// The end of a certificate's validity as [`Caller::expires_s`]. One in the year 4000 or later
/// stands for never.
pub fn expiry(not_after_s: i64) -> Option<u64> {
    const YEAR_4000: i64 = 64_060_588_800;
    (not_after_s < YEAR_4000).then(|| not_after_s.try_into().unwrap_or(0))
}

/// Writes a time in seconds since 1970, such as `2030-01-31T12:00:00Z`.
pub fn utc(seconds: u64) -> String {
    const LAST_OF_9999: u64 = 253_402_300_799;
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds.min(LAST_OF_9999));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Whether `text` has the form of a [`Caller::key_id`].
pub fn is_key_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
