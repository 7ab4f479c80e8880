//! The other end in a rule. Whatever could be a slip of the hand is refused, and never read as
//! something wider.

use alloc::string::String;
use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::str::FromStr;

use crate::rule::{BadRule, number};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// Every address of both versions.
    Any,
    Network(IpAddr, u8),
    Name(String),
    /// Every name that ends in a dot and this one.
    Below(String),
}

/// Whether it is a host's name in lower case, with no dot at the end.
pub fn is_name(name: &str) -> bool {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(is_plain)
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// An address's bits at the top of a number, and how many it has.
fn bits(address: IpAddr) -> (u128, u8) {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96, 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}

fn mask(prefix: u8) -> u128 {
    !u128::MAX.checked_shr(prefix.into()).unwrap_or(0)
}

impl Peer {
    pub fn has_address(&self, address: IpAddr) -> bool {
        match *self {
            Self::Any => true,
            Self::Network(network, prefix) => {
                let ((network, version), (address, other)) = (bits(network), bits(address));
                version == other && address & mask(prefix) == network
            }
            Self::Name(_) | Self::Below(_) => false,
        }
    }

    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => name == own,
            Self::Below(own) => {
                is_name(name) && name.strip_suffix(own.as_str()).is_some_and(|it| it.ends_with('.'))
            }
            Self::Any | Self::Network(..) => false,
        }
    }

    pub fn is_named(&self) -> bool {
        matches!(self, Self::Name(_) | Self::Below(_))
    }

    fn network(address: IpAddr, prefix: Option<&str>) -> Result<Self, BadRule> {
        let (value, longest) = bits(address);
        let prefix = match prefix {
            None => longest,
            Some(text) => number(text)
                .filter(|prefix| *prefix <= longest)
                .ok_or_else(|| BadRule::Prefix(text.into(), longest))?,
        };
        if value == 0 && prefix == longest {
            return Err(BadRule::Unspecified);
        } else if value & !mask(prefix) != 0 {
            return Err(BadRule::HostBits(address, prefix));
        }
        Ok(Self::Network(address, prefix))
    }
}

fn split_prefix(text: &str) -> (&str, Option<&str>) {
    text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)))
}

impl FromStr for Peer {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let (host, prefix) = split_prefix(text);
        let no_address = || BadRule::Address(text.into());
        if let Some(inside) = text.strip_prefix('[') {
            // The prefix may be inside the brackets or behind them.
            let (address, prefix) = match inside.strip_suffix(']') {
                Some(inside) => split_prefix(inside),
                None => (host[1..].strip_suffix(']').ok_or_else(no_address)?, prefix),
            };
            let address = address.parse::<Ipv6Addr>().map_err(|_| no_address())?;
            return Self::network(address.into(), prefix);
        }
        let lower = host.to_ascii_lowercase();
        let name = lower.strip_suffix('.').unwrap_or(&lower);
        // No top-level domain starts with a digit, so that is an address, or was meant as one.
        if name.rsplit('.').next().is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit())) {
            let address = host.parse::<Ipv4Addr>().map_err(|_| no_address())?;
            return Self::network(address.into(), prefix);
        }
        match name.strip_prefix("*.") {
            _ if prefix.is_some() => Err(no_address()),
            None if lower == "any" => Ok(Self::Any),
            None if is_name(name) && name != "any" => Ok(Self::Name(name.into())),
            Some(parent) if is_name(parent) && parent.contains('.') => {
                Ok(Self::Below(parent.into()))
            }
            _ if name.contains('*') => Err(BadRule::Wildcard(text.into())),
            _ => Err(BadRule::Name(text.into())),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Network(IpAddr::V4(address), 32) => write!(f, "{address}"),
            Self::Network(IpAddr::V4(address), prefix) => write!(f, "{address}/{prefix}"),
            Self::Network(IpAddr::V6(address), 128) => write!(f, "[{address}]"),
            Self::Network(IpAddr::V6(address), prefix) => write!(f, "[{address}]/{prefix}"),
            Self::Name(name) => f.write_str(name),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}
