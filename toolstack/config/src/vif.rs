//! A guest's network interface, as `xl-network-configuration(5)` spells it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use manifest::Manifest;
use serde::{Deserialize, Serialize};
use vm_settings::qemu::NicModel;
use vm_settings::{Permit, Rate};

use crate::bridge::parse_mtu;
use crate::unsupported::{self, VIF, Verdict};
use crate::{Refusal, settings, spec, spelling};

const KEYS: [&str; 11] = [
    "mac",
    "bridge",
    "ip",
    "permit",
    "rate",
    "mtu",
    "backend",
    "constraint_group",
    "model",
    "type",
    "manifest",
];
const MAX_ADDRESSES: usize = 8;

/// A unicast MAC address. It is text in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl FromStr for Mac {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let octet = |digits: &str| {
            let plain = digits.len() <= 2 && digits.bytes().all(|b| b.is_ascii_hexdigit());
            u8::from_str_radix(digits, 16).ok().filter(|_| plain)
        };
        let octets: Option<Vec<u8>> = text.split(':').map(octet).collect();
        let fault = match octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok()) {
            None => "is not a MAC address",
            Some([0, 0, 0, 0, 0, 0]) => "is the null address",
            Some([first, ..]) if first & 1 == 1 => "is a multicast address",
            Some(octets) => return Ok(Self(octets)),
        };
        let help = "write six octets with an even first one, such as 00:16:3e:12:34:56";
        Err(Refusal::new(format!("`{text}` {fault}"), help))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

impl TryFrom<String> for Mac {
    type Error = Refusal;

    fn try_from(text: String) -> Result<Self, Refusal> {
        text.parse()
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vif {
    pub mac: Option<Mac>,
    pub bridge: Option<String>,
    /// The only source addresses that the guest may use, unless empty.
    pub ip: Vec<IpAddr>,
    /// What the guest may do that NetBack would otherwise stop.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub permit: Vec<Permit>,
    /// How fast the guest may send.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// The default is its bridge's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u16>,
    /// All that the vif may reach. Its rules come from the guest's `allow`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Manifest>,
    /// NetBack copies its frames to the vif with that MAC. Only a transaction sets this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recorder: Option<Mac>,
    pub backend: Option<String>,
    pub constraint_group: Option<String>,
    /// What an HVM guest sees until its PV driver takes over.
    pub model: NicModel,
    /// What the spec asks for and Xoar does not do.
    pub unsupported: Vec<Refusal>,
}

impl Vif {
    /// Reads a spec. The second result has a remark for each setting that is passed over, or that
    /// does more than in `xl`.
    pub(crate) fn parse(text: &str) -> Result<(Self, Vec<Refusal>), Refusal> {
        let (vif, mut remarks) = Self::read(text)?;
        remarks.extend(vif.cut_off());
        Ok((vif, remarks))
    }

    /// Says that `ip=` stops a whole version of IP. Stock Xen's filter leaves IPv6 alone.
    fn cut_off(&self) -> Option<Refusal> {
        let (listed, stopped, permit) = match self.ip.iter().filter(|ip| ip.is_ipv4()).count() {
            _ if self.ip.is_empty() => return None,
            0 => ("IPv6", "IPv4", Permit::Ipv4),
            count if count == self.ip.len() => ("IPv4", "IPv6", Permit::Ipv6),
            _ => return None,
        };
        let message =
            format!("ip= has only {listed} addresses, so this vif is cut off from {stopped}");
        let help = format!(
            "to allow it add permit={permit}, or its {stopped} addresses to ip=; \
             permit=none says that this is meant"
        );
        let is_meant = self.permit.contains(&permit) || self.permit.contains(&Permit::None);
        (!is_meant).then(|| Refusal::new(message, help))
    }

    fn read(text: &str) -> Result<(Self, Vec<Refusal>), Refusal> {
        let (mut vif, mut remarks) = (Self::default(), Vec::new());
        for (key, value) in spec::pairs(text)? {
            match key {
                "mac" => vif.mac = Some(value.parse()?),
                "bridge" => vif.bridge = Some(value.into()),
                "manifest" => {
                    spec::check_tag("a manifest's name", value)?;
                    if ["in", "out"].contains(&value.to_ascii_lowercase().as_str()) {
                        let message = format!("`{value}` would be taken for a rule's direction");
                        return Err(Refusal::new(message, "give the manifest another name"));
                    }
                    vif.manifest = Some(Manifest { name: value.into(), ..Manifest::default() });
                }
                "mtu" => vif.mtu = Some(parse_mtu(value)?),
                "rate" => {
                    vif.rate = Some(value.parse().map_err(|fault| {
                        let help = "write rate=100Mb/s, or with an interval rate=1MB/s@20ms";
                        Refusal::new(format!("`{value}` is not a valid rate: {fault}"), help)
                    })?);
                }
                "backend" => vif.backend = spec::backend(value),
                "constraint_group" => vif.constraint_group = Some(value.into()),
                "type" if value == "ioemu" => {}
                "type" | "model" if ["vif", "netfront"].contains(&value) => {
                    vif.model = NicModel::None
                }
                "model" if value == "rtl8139" => {}
                "model" if value == "e1000" && vif.model == NicModel::None => {}
                "model" if value == "e1000" => vif.model = NicModel::E1000,
                "type" | "model" => {
                    let help = "use model=rtl8139, model=e1000, or type=vif for no emulated NIC";
                    Verdict::passed_over(&format!("{key}={value}"), help)
                        .add_to(&mut vif.unsupported, &mut remarks);
                }
                // With no address at all, the guest could use any.
                "ip" if value.is_empty() => return Err(Refusal::new("ip= is empty", "remove it")),
                "ip" => {
                    let address = |word| spec::parse("ip", word, "192.0.2.4, with no prefix");
                    vif.ip = value.split_whitespace().map(address).collect::<Result<_, _>>()?;
                }
                "permit" => {
                    let names = Permit::ALL.map(Permit::name);
                    for word in value.split_whitespace() {
                        vif.permit.push(word.parse().map_err(|unknown| {
                            Refusal::new(format!("{unknown}"), spelling::one_of(word, names))
                        })?);
                    }
                }
                _ => match unsupported::find(VIF, key) {
                    Some(setting) => {
                        if let Some(verdict) = setting.judge(value) {
                            verdict.add_to(&mut vif.unsupported, &mut remarks);
                        }
                    }
                    None => {
                        spelling::refuse_protection(key)?;
                        remarks.push(settings::unknown_key(key, &KEYS));
                    }
                },
            }
        }
        vif.validate()?;
        Ok((vif, remarks))
    }

    fn validate(&self) -> Result<(), Refusal> {
        if self.ip.len() > MAX_ADDRESSES {
            let message = format!("a vif has {} addresses", self.ip.len());
            return Err(Refusal::new(message, format!("give at most {MAX_ADDRESSES}")));
        }
        if self.permit.len() > Permit::ALL.len() {
            return Err(Refusal::new("permit= repeats itself", "give each word once"));
        }
        self.bridge.as_deref().map_or(Ok(()), spec::check_bridge)?;
        spec::check_placement(self.backend.as_deref(), self.constraint_group.as_deref())
    }

    /// Whether a host can attach this, wherever it came from.
    pub fn runnable(&self) -> Result<(), Refusal> {
        self.validate()?;
        self.unsupported.first().cloned().map_or(Ok(()), Err)
    }
}

impl FromStr for Vif {
    type Err = Refusal;

    /// A spec on its own has nowhere to put a warning, so a setting that would be passed over is
    /// refused.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let (vif, remarks) = Self::read(text)?;
        remarks.into_iter().next().map_or(Ok(vif), Err)
    }
}
