//! One rule: `[in:]PROTOCOL:PEER[:PORTS]`. No part that widens it has a default.

use alloc::string::{String, ToString};
use core::fmt;
use core::net::IpAddr;
use core::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{MAX_RULES, MAX_TEXT, Peer};

const ALL_PORTS: (u16, u16) = (1, u16::MAX);

/// Who begins: the guest, or its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Out,
    In,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
    /// Of either version of IP.
    Icmp,
    Any,
}

/// It is text in JSON.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    direction: Direction,
    protocol: Protocol,
    peer: Peer,
    /// The first and the last port of the end that is called. Only TCP and UDP have them.
    ports: Option<(u16, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRule {
    #[error("it has no protocol and peer")]
    Shape,
    #[error("`{0}` is no protocol")]
    Protocol(String),
    #[error("`{0}` is no address")]
    Address(String),
    #[error("`{0}` is no prefix length from 0 to {1}")]
    Prefix(String, u8),
    #[error("{0} is not where a network of /{1} starts")]
    HostBits(IpAddr, u8),
    #[error("no machine has the address of all zeros")]
    Unspecified,
    #[error("`{0}` is no host's name")]
    Name(String),
    #[error("`{0}` is no pattern for the names below one domain")]
    Wildcard(String),
    #[error("it has no port")]
    NoPort,
    #[error("`{0}` is no port or range of ports")]
    Ports(String),
    #[error("only tcp and udp have ports")]
    NeedlessPort,
    #[error("it has too many colons")]
    Colons,
    #[error("only outgoing tcp can be allowed by name")]
    NamedPeer,
    #[error("a manifest has at most {MAX_RULES} rules, of {MAX_TEXT} characters together")]
    TooMany,
    #[error("the manifest has no rule `{0}`")]
    Absent(String),
}

impl BadRule {
    /// What to do about it.
    pub fn help(&self) -> &'static str {
        match self {
            Self::Shape => "write PROTOCOL:PEER:PORTS, such as tcp:example.org:443",
            Self::Protocol(_) => "start with tcp, udp, icmp or any, or with in: and one of those",
            Self::Address(_) | Self::Prefix(..) => {
                "write 192.0.2.7, 192.0.2.0/24 or [2001:db8::]/32, with no leading zeros"
            }
            Self::HostBits(..) => "write the network's first address, or leave the prefix out",
            Self::Unspecified => "write `any` for every address",
            Self::Name(_) => "use letters, digits, hyphens and dots, and xn-- for other alphabets",
            Self::Wildcard(_) => "write *.example.org, with two or more labels after the star",
            Self::NoPort | Self::Ports(_) => {
                "end with one port from 1 to 65535, a range such as 8000-8099, or `any`"
            }
            Self::NeedlessPort => "leave the port out, or write a rule for tcp and one for udp",
            Self::Colons => "write one rule in each string, and an IPv6 address in brackets",
            Self::NamedPeer => "give an address or a network",
            Self::TooMany => "join some in a wider network, range or pattern",
            Self::Absent(_) => "`xoar network-rules` shows those that it has",
        }
    }
}

/// Reads decimal digits. A leading zero means octal to some, so it is refused.
pub(crate) fn number<T: FromStr>(text: &str) -> Option<T> {
    let is_plain =
        text.bytes().all(|it| it.is_ascii_digit()) && (text == "0" || !text.starts_with('0'));
    text.parse().ok().filter(|_| is_plain)
}

fn ports(text: &str) -> Option<(u16, u16)> {
    if text.eq_ignore_ascii_case("any") {
        return Some(ALL_PORTS);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (number(first.trim())?, number(last.trim())?);
    (1..=last).contains(&first).then_some((first, last))
}

/// Splits at the first colon that is not in brackets.
fn field(text: &str) -> (&str, Option<&str>) {
    let text = text.trim();
    let from = if text.starts_with('[') { text.find(']').unwrap_or(text.len()) } else { 0 };
    match text[from..].find(':') {
        Some(colon) => (text[..from + colon].trim(), Some(text[from + colon + 1..].trim())),
        None => (text, None),
    }
}

impl Protocol {
    const ALL: [Self; 4] = [Self::Tcp, Self::Udp, Self::Icmp, Self::Any];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Icmp => "icmp",
            Self::Any => "any",
        }
    }

    /// The one with that number in an IP header. Only `Any` covers those that have no name here.
    pub fn numbered(number: u8) -> Self {
        match number {
            6 => Self::Tcp,
            17 => Self::Udp,
            1 | 58 => Self::Icmp,
            _ => Self::Any,
        }
    }
}

impl Direction {
    pub fn name(self) -> &'static str {
        if self == Self::Out { "out" } else { "in" }
    }

    pub fn opposite(self) -> Self {
        if self == Self::Out { Self::In } else { Self::Out }
    }

    pub(crate) fn named(word: &str) -> Option<Self> {
        [Self::Out, Self::In].into_iter().find(|it| it.name().eq_ignore_ascii_case(word))
    }
}

impl Rule {
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Whether it covers such a call, if the peer is its own.
    pub fn covers(&self, direction: Direction, protocol: Protocol, port: u16) -> bool {
        self.direction == direction
            && (self.protocol == protocol || self.protocol == Protocol::Any)
            && self.ports.is_none_or(|(first, last)| (first..=last).contains(&port))
    }
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let (first, rest) = field(text);
        let direction = Direction::named(first);
        let (word, rest) = field(if direction.is_some() { rest.unwrap_or_default() } else { text });
        let (peer, port) = field(rest.ok_or(BadRule::Shape)?);
        let protocol = Protocol::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(word));
        let protocol = protocol.ok_or_else(|| BadRule::Protocol(word.into()))?;
        if port.is_some_and(|port| port.contains(':')) {
            return Err(BadRule::Colons);
        }
        let (direction, peer) = (direction.unwrap_or(Direction::Out), peer.parse::<Peer>()?);
        if peer.is_named() && (direction, protocol) != (Direction::Out, Protocol::Tcp) {
            return Err(BadRule::NamedPeer);
        }
        let ports = match (protocol, port) {
            (Protocol::Tcp | Protocol::Udp, None | Some("")) => return Err(BadRule::NoPort),
            (Protocol::Tcp | Protocol::Udp, Some(text)) => {
                Some(ports(text).ok_or_else(|| BadRule::Ports(text.into()))?)
            }
            (_, Some(_)) => return Err(BadRule::NeedlessPort),
            (_, None) => None,
        };
        Ok(Self { direction, protocol, peer, ports })
    }
}

/// One word, which is the same for every spelling of the rule.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let direction = if self.direction == Direction::In { "in:" } else { "" };
        write!(f, "{direction}{}:{}", self.protocol.name(), self.peer)?;
        match self.ports {
            None => Ok(()),
            Some(ALL_PORTS) => f.write_str(":any"),
            Some((first, last)) if first == last => write!(f, ":{first}"),
            Some((first, last)) => write!(f, ":{first}-{last}"),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = BadRule;

    fn try_from(text: String) -> Result<Self, BadRule> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}
