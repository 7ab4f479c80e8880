//! The words of a vif's `permit=`, which a Toolstack passes on to NetBack in XenStore.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What a vif may do that NetBack would otherwise stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Permit {
    /// Permits nothing, and says that the limits of `ip=` are meant.
    None,
    /// Take free IPv4 addresses beside those of `ip=`.
    Ipv4,
    /// Take free IPv6 addresses beside those of `ip=`.
    Ipv6,
    Router,
    DhcpServer,
    /// Share addresses with other such vifs, and with machines on the wire.
    Failover,
    /// Speak the protocols between a host and its switch port.
    Switch,
}

impl Permit {
    pub const ALL: [Self; 7] = [
        Self::None,
        Self::Ipv4,
        Self::Ipv6,
        Self::Router,
        Self::DhcpServer,
        Self::Failover,
        Self::Switch,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Ipv4 => "ipv4",
            Self::Ipv6 => "ipv6",
            Self::Router => "router",
            Self::DhcpServer => "dhcp-server",
            Self::Failover => "failover",
            Self::Switch => "switch",
        }
    }

    /// Whether it gives a guest power over its neighbours.
    pub fn affects_others(self) -> bool {
        !matches!(self, Self::None | Self::Ipv4 | Self::Ipv6)
    }

    /// The value of a `permit=`.
    pub fn join(permits: &[Self]) -> String {
        Vec::from_iter(permits.iter().map(|permit| permit.name())).join(" ")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` cannot be permitted")]
pub struct UnknownPermit(String);

impl FromStr for Permit {
    type Err = UnknownPermit;

    fn from_str(word: &str) -> Result<Self, UnknownPermit> {
        let found = Self::ALL.into_iter().find(|permit| permit.name().eq_ignore_ascii_case(word));
        found.ok_or_else(|| UnknownPermit(word.into()))
    }
}

impl fmt::Display for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
