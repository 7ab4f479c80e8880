//! Bridges and NICs, and what a NetBack and the Toolstacks say about them in XenStore. Whoever
//! reads a node checks that its writer may say what it holds.
//!
//! The host's Toolstack keeps an [`Order`] for each NetBack in its own home. Nobody else can write
//! there, and the node outlasts the Toolstack's restarts and the NetBack's changes of group.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const DEFAULT_MTU: u16 = 1500;
/// The least that IPv4 allows, and the most that a vif's ring can carry.
pub const MTUS: std::ops::RangeInclusive<u16> = 68..=65521;
/// The bridges of one NetBack, which all fit in one XenStore node.
pub const MAX_BRIDGES: usize = 64;

/// In a NetBack's home: its [`Receipt`] for the latest order.
pub const RECEIPT: &str = "status/order";
/// In a NetBack's home: its [`Uplink`].
pub const UPLINK: &str = "status/uplink";

/// The columns of a vif's counters, as its guest sees them.
pub mod column {
    pub const SENT_BYTES: usize = 0;
    pub const SENT_PACKETS: usize = 1;
    pub const SENT_DROPS: usize = 2;
    pub const RECEIVED_BYTES: usize = 3;
    pub const RECEIVED_PACKETS: usize = 4;
    pub const RECEIVED_DROPS: usize = 5;
    pub const COUNT: usize = 6;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a XenStore node about the network is malformed")]
pub struct Malformed;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bridge {
    pub name: String,
    /// Whether its frames reach the VM's NIC.
    pub uplink: bool,
    /// The 802.1Q tag that they carry there.
    pub vlan: Option<u16>,
    pub mtu: u16,
    /// Whether every Toolstack may make its guests routers and servers here.
    pub tenant_permits: bool,
    /// The domain ids of the Toolstacks that may use it. With `None`, all of its NetBack's may.
    pub toolstacks: Option<Vec<u16>>,
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// It is in `host.cfg`.
    #[default]
    Declared,
    Added,
    /// It was added and is about to be removed, so it takes no new vif.
    Closing,
}

impl Default for Bridge {
    fn default() -> Self {
        let (name, vlan, tenant_permits, toolstacks, standing) = Default::default();
        Self { name, uplink: true, vlan, mtu: DEFAULT_MTU, tenant_permits, toolstacks, standing }
    }
}

impl Bridge {
    pub fn is_given_to(&self, toolstack: u16) -> bool {
        self.toolstacks.as_ref().is_none_or(|given| given.contains(&toolstack))
    }

    /// Whether the two would be one network on the wire.
    pub fn shares_segment_with(&self, other: &Self) -> bool {
        self.uplink && other.uplink && self.vlan == other.vlan
    }
}

/// One word: the name, and a letter for each setting that is not the default, as in `db,v20,t7+8,a`.
impl fmt::Display for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ids = |ids: &Vec<u16>| Vec::from_iter(ids.iter().map(u16::to_string)).join("+");
        let settings = [
            (!self.uplink).then(|| "l".into()),
            self.vlan.map(|vlan| format!("v{vlan}")),
            (self.mtu != DEFAULT_MTU).then(|| format!("m{}", self.mtu)),
            self.tenant_permits.then(|| "p".into()),
            self.toolstacks.as_ref().map(|given| format!("t{}", ids(given))),
            (self.standing == Standing::Added).then(|| "a".into()),
            (self.standing == Standing::Closing).then(|| "c".into()),
        ];
        f.write_str(&self.name)?;
        settings.into_iter().flatten().try_for_each(|setting: String| write!(f, ",{setting}"))
    }
}

impl FromStr for Bridge {
    type Err = Malformed;

    fn from_str(word: &str) -> Result<Self, Malformed> {
        let number = |digits: &str| digits.parse::<u16>().map_err(|_| Malformed);
        let mut parts = word.split(',');
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name = |name: &&str| (1..=15).contains(&name.len()) && name.bytes().all(is_plain);
        let name = parts.next().filter(is_name).ok_or(Malformed)?;
        let mut bridge = Self { name: name.into(), ..Self::default() };
        for part in parts {
            match part.split_at_checked(1).ok_or(Malformed)? {
                ("l", "") => bridge.uplink = false,
                ("v", vlan) => bridge.vlan = Some(number(vlan)?),
                ("m", mtu) => bridge.mtu = number(mtu)?,
                ("p", "") => bridge.tenant_permits = true,
                ("t", ids) => {
                    let ids = ids.split_terminator('+').map(number);
                    bridge.toolstacks = Some(ids.collect::<Result<_, _>>()?);
                }
                ("a", "") => bridge.standing = Standing::Added,
                ("c", "") => bridge.standing = Standing::Closing,
                _ => return Err(Malformed),
            }
        }
        let is_sound = bridge.vlan.is_none_or(|vlan| (1..=4094).contains(&vlan));
        (is_sound && MTUS.contains(&bridge.mtu)).then_some(bridge).ok_or(Malformed)
    }
}

/// Bridges as words, which is how a NetBack lists its own in `status/bridges`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bridges(pub Vec<Bridge>);

impl fmt::Display for Bridges {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Bridge::to_string)).join(" "))
    }
}

impl FromStr for Bridges {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        text.split_whitespace().map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

/// All bridges that a NetBack is to have beside those of `host.cfg`. The one that is being added
/// or removed comes last.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Order {
    /// It differs from that of every earlier order in this boot.
    pub serial: u64,
    pub bridges: Bridges,
}

impl Order {
    pub fn path(host_toolstack: u16, netback: u16) -> String {
        format!("/local/domain/{host_toolstack}/bridges/{netback}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub serial: u64,
    /// Why the order's last bridge cannot be added or removed. It is empty if it can.
    pub refusal: String,
}

fn numbered(text: &str) -> Result<(u64, &str), Malformed> {
    let (serial, rest) = text.split_once(' ').ok_or(Malformed)?;
    Ok((serial.parse().map_err(|_| Malformed)?, rest))
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.serial, self.bridges)
    }
}

impl FromStr for Order {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let (serial, bridges) = numbered(text)?;
        Ok(Self { serial, bridges: bridges.parse()? })
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.serial, self.refusal)
    }
}

impl FromStr for Receipt {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        numbered(text).map(|(serial, refusal)| Self { serial, refusal: refusal.into() })
    }
}

/// A NetBack's NICs. It is JSON in XenStore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uplink {
    /// In the order of the VM's devices.
    pub ports: Vec<Port>,
    /// The port that carries the traffic.
    pub active: usize,
    pub failovers: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub mac: String,
    pub driver: String,
    pub link: bool,
    pub mtu: u32,
}

impl fmt::Display for Uplink {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Uplink {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        serde_json::from_str(text).map_err(|_| Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_order_fits_a_node_and_reads_back() {
        let longest = Bridge {
            name: "fifteen-letters".into(),
            uplink: false,
            vlan: Some(4094),
            mtu: *MTUS.end(),
            tenant_permits: true,
            toolstacks: Some((90..98).collect()),
            standing: Standing::Closing,
        };
        let order = Order { serial: u64::MAX, bridges: Bridges(vec![longest; MAX_BRIDGES]) };
        assert!(order.to_string().len() < 4000);
        assert_eq!(order.to_string().parse(), Ok(order));
    }

    #[test]
    fn a_bridge_that_is_given_to_nobody_stays_so() {
        let closed = Bridge { name: "a".into(), toolstacks: Some(Vec::new()), ..Bridge::default() };
        assert!(!closed.to_string().parse::<Bridge>().unwrap().is_given_to(7));
        assert!("a".parse::<Bridge>().unwrap().is_given_to(7));
        for word in ["", "a/b", "a,", "a,v0", "a,v4095", "a,m1", "a,tx", "a,é"] {
            assert_eq!(word.parse::<Bridge>(), Err(Malformed), "{word}");
        }
    }
}
