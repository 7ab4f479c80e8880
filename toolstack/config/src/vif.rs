//! A guest's network interface, as `xl-network-configuration(5)` spells it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vm_settings::qemu::NicModel;

use crate::unsupported::{self, VIF, Verdict};
use crate::{Refusal, settings, spec, spelling};

const KEYS: [&str; 7] = ["mac", "bridge", "ip", "backend", "constraint_group", "model", "type"];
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
    pub backend: Option<String>,
    pub constraint_group: Option<String>,
    /// What an HVM guest sees until its PV driver takes over.
    pub model: NicModel,
    /// What the spec asks for and Xoar does not do.
    pub unsupported: Vec<Refusal>,
}

impl Vif {
    /// Reads a spec. The second result has a remark for each setting that is passed over.
    pub(crate) fn parse(text: &str) -> Result<(Self, Vec<Refusal>), Refusal> {
        let (mut vif, mut remarks) = (Self::default(), Vec::new());
        for (key, value) in spec::pairs(text)? {
            match key {
                "mac" => vif.mac = Some(value.parse()?),
                "bridge" => vif.bridge = Some(value.into()),
                "backend" => vif.backend = Some(value.into()),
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

    /// A spec on its own has nowhere to put a warning, so what would get one is refused.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let (vif, remarks) = Self::parse(text)?;
        remarks.into_iter().next().map_or(Ok(vif), Err)
    }
}
