//! What was allowed and refused, on its way to a Toolstack. A guest chooses what it sends, so a
//! tally is bounded, and a name in it has only harmless characters.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::net::IpAddr;

use crate::node::TRAFFIC_BYTES;
use crate::{Direction, Protocol};

/// A tally tells this many sightings apart, and counts further ones without their peer.
const MAX_SIGHTINGS: usize = 48;
const MAX_NAME: usize = 253;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Refused,
    /// It was allowed, but the Gate found no address for the name.
    Unresolved,
    /// It was allowed, but the Gate could not connect.
    Unreachable,
    Allowed,
}

/// What the verdict was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    /// A packet of the protocol with that number.
    Ip(u8),
    /// A frame that is not IP.
    Ethernet,
    Dns,
    Tls,
    Http,
    /// It stands for the sightings that a tally had no room for.
    Various,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Address(IpAddr),
    Name(String),
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sighting {
    pub verdict: Verdict,
    pub direction: Direction,
    pub carrier: Carrier,
    pub peer: Party,
    /// That of the end that is called, or 0.
    pub port: u16,
}

impl Verdict {
    const ALL: [Self; 4] = [Self::Refused, Self::Unresolved, Self::Unreachable, Self::Allowed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Unresolved => "unresolved",
            Self::Unreachable => "unreachable",
            Self::Allowed => "allowed",
        }
    }
}

impl Carrier {
    const NAMED: [(&str, Self); 5] = [
        ("various", Self::Various),
        ("ethernet", Self::Ethernet),
        ("dns", Self::Dns),
        ("tls", Self::Tls),
        ("http", Self::Http),
    ];

    fn parse(word: &str) -> Option<Self> {
        let ip = [("tcp", Self::Ip(6)), ("udp", Self::Ip(17)), ("icmp", Self::Ip(1))];
        let named = Self::NAMED.into_iter().chain(ip).find(|(name, _)| *name == word);
        named.map(|it| it.1).or_else(|| word.strip_prefix("ip-")?.parse().ok().map(Self::Ip))
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Ip(number) => match Protocol::numbered(number) {
                Protocol::Any => write!(f, "ip-{number}"),
                known => f.write_str(known.name()),
            },
            _ => f.write_str(Self::NAMED.iter().find(|it| it.1 == *self).map_or("", |it| it.0)),
        }
    }
}

impl Party {
    /// Has a question mark for each byte that no host's name has.
    pub fn named(name: &[u8]) -> Self {
        let shown = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
            true => char::from(byte),
            false => '?',
        };
        match name {
            [] => Self::Unknown,
            _ => Self::Name(name.iter().take(MAX_NAME).map(shown).collect()),
        }
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => f.write_str(name),
            Self::Unknown => Ok(()),
        }
    }
}

impl Sighting {
    /// Whether the guest has tried something that its manifest does not allow.
    pub fn is_breach(&self) -> bool {
        (self.verdict, self.direction) == (Verdict::Refused, Direction::Out)
    }

    /// Reads what [`Tally::append_to`] wrote, each with its count. What is malformed is left out.
    pub fn all_in(text: &str) -> impl Iterator<Item = (Self, u64)> {
        text.split_whitespace().filter_map(|word| {
            let [count, verdict, direction, carrier, peer, port] =
                Vec::from_iter(word.split(','))[..]
            else {
                return None;
            };
            let sighting = Self {
                verdict: Verdict::ALL.into_iter().find(|it| it.name() == verdict)?,
                direction: Direction::named(direction)?,
                carrier: Carrier::parse(carrier)?,
                peer: peer.parse().map_or_else(|_| Party::named(peer.as_bytes()), Party::Address),
                port: port.parse().ok()?,
            };
            Some((sighting, count.parse().ok()?))
        })
    }
}

/// The sightings that have yet to be reported. Refusals come first.
#[derive(Clone, Debug, Default)]
pub struct Tally(BTreeMap<Sighting, u64>);

impl Tally {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, mut sighting: Sighting, count: u64) {
        // Others' knocking takes at most half, so that it hides nothing of what the guest does.
        let limit = MAX_SIGHTINGS / if sighting.direction == Direction::In { 2 } else { 1 };
        if self.0.len() >= limit && !self.0.contains_key(&sighting) {
            (sighting.carrier, sighting.peer, sighting.port) =
                (Carrier::Various, Party::Unknown, 0);
        }
        let total = self.0.entry(sighting).or_default();
        *total = total.saturating_add(count);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(sighting, count)| self.add(sighting, count));
    }

    /// Moves as many as fit to the text of a `traffic` node.
    pub fn append_to(&mut self, text: &mut String) {
        self.0.retain(|Sighting { verdict, direction, carrier, peer, port }, count| {
            let (verdict, direction) = (verdict.name(), direction.name());
            let word = format!("{count},{verdict},{direction},{carrier},{peer},{port} ");
            let fits = text.len() + word.len() <= TRAFFIC_BYTES;
            text.extend(fits.then_some(word));
            !fits
        });
    }
}
