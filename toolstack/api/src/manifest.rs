//! What the API says about a guest's manifests, and the traffic that they have judged.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Manifest {
    pub name: String,
    pub rules: Vec<String>,
    /// The SHA-256 of the rules, each on a line. The audit log has the same.
    pub hash: String,
    /// The device numbers of the vifs that have it.
    pub vifs: Vec<u32>,
}

/// The parts take effect in this order, and all at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeRules {
    /// Only a guest with several manifests needs it.
    pub manifest: Option<String>,
    /// Revoke every rule.
    pub clear: bool,
    /// The manifest must have each of these.
    pub revoke: Vec<String>,
    pub allow: Vec<String>,
}

/// Everything of one kind that a guest has sent, or been sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Traffic {
    /// When the Toolstack first and last heard of it, by the host's clock, since 1970.
    pub first_ns: u64,
    pub last_ns: u64,
    /// The vif's device number.
    pub vif: u32,
    /// `allowed` or `refused`, or for an allowed name `unresolved` or `unreachable`.
    pub verdict: String,
    /// `out` if the guest began, and otherwise `in`.
    pub direction: String,
    /// `tcp`, `udp`, `icmp`, `ip-NUMBER` or `ethernet`, or from a Gate also `dns`, `tls` or `http`.
    /// `various` stands for what was too varied to list.
    pub protocol: String,
    /// An address or a name, if one could be read.
    pub peer: Option<String>,
    /// That of the end that was called.
    pub port: Option<u16>,
    /// Of connections or exchanges, or of the packets that NetBack has refused.
    pub count: u64,
}
