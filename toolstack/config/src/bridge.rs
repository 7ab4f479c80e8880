//! A bridge as `host.cfg` and `xoar bridge add` spell it. The text is not trusted.

use std::fmt;
use std::str::FromStr;

use vm_settings::Bridge;
use vm_settings::network::{DEFAULT_MTU, MAX_BRIDGES, MTUS, Standing};

use crate::settings::choose;
use crate::spec::{required, values};
use crate::{Refusal, spec, spelling};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BridgeSpec {
    pub name: String,
    pub backend: Option<String>,
    /// The default is whether the NetBack has a NIC.
    pub uplink: Option<bool>,
    pub vlan: Option<u16>,
    pub mtu: u16,
    pub tenant_permits: bool,
    /// The Toolstacks that may use it, by name.
    pub toolstacks: Option<Vec<String>>,
}

/// The NetBack that is to have a bridge.
pub struct BridgeSite<'a> {
    pub name: &'a str,
    pub has_nic: bool,
    pub bridges: &'a [Bridge],
    /// The names and domain ids of the Toolstacks that it is delegated to.
    pub toolstacks: &'a [(&'a str, u16)],
}

pub(crate) fn parse_mtu(text: &str) -> Result<u16, Refusal> {
    text.parse().ok().filter(|mtu| MTUS.contains(mtu)).ok_or_else(|| {
        let help = format!("write mtu={} to {}, such as mtu=9000", MTUS.start(), MTUS.end());
        Refusal::new(format!("`{text}` is not a valid mtu"), help)
    })
}

impl FromStr for BridgeSpec {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let keys = ["name", "backend", "uplink", "vlan", "mtu", "tenant_permits", "toolstacks"];
        let [name, backend, uplink, vlan, mtu, tenant_permits, toolstacks] = values(text, keys)?;
        let name = required("name", name)?;
        spec::check_bridge(name)?;
        let answers = [("yes", true), ("no", false), ("1", true), ("0", false)];
        let vlan = vlan.map(|tag| spec::parse::<u16>("vlan", tag, "1 to 4094")).transpose()?;
        if vlan.is_some_and(|tag| !(1..=4094).contains(&tag)) {
            return Err(Refusal::new("the VLAN does not exist", "write vlan=1 to 4094"));
        }
        if toolstacks == Some("") {
            return Err(Refusal::new("toolstacks= is empty", "name a Toolstack, or remove it"));
        }
        Ok(Self {
            name: name.into(),
            backend: backend.map(String::from),
            uplink: uplink.map(|word| choose("uplink", word, &answers)).transpose()?,
            vlan,
            mtu: mtu.map_or(Ok(DEFAULT_MTU), parse_mtu)?,
            tenant_permits: choose("tenant_permits", tenant_permits.unwrap_or("no"), &answers)?,
            toolstacks: toolstacks.map(|names| names.split_whitespace().map(Into::into).collect()),
        })
    }
}

impl fmt::Display for BridgeSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let answer = |yes| if yes { "yes" } else { "no" }.to_owned();
        let settings = [
            ("backend", self.backend.clone()),
            ("uplink", self.uplink.map(answer)),
            ("vlan", self.vlan.map(|vlan| vlan.to_string())),
            ("mtu", (self.mtu != DEFAULT_MTU).then(|| self.mtu.to_string())),
            ("tenant_permits", self.tenant_permits.then(|| answer(true))),
            ("toolstacks", self.toolstacks.as_ref().map(|names| names.join(" "))),
        ];
        write!(f, "name={}", self.name)?;
        let mut given = settings.into_iter().filter_map(|(key, value)| Some((key, value?)));
        given.try_for_each(|(key, value)| write!(f, ",{key}={value}"))
    }
}

impl BridgeSpec {
    /// Returns the bridge as that NetBack would have it. A Toolstack that it lacks is left out.
    pub fn on(&self, site: &BridgeSite, standing: Standing) -> Bridge {
        let ids = |names: &Vec<String>| {
            let given =
                site.toolstacks.iter().filter(|(name, _)| names.iter().any(|it| it == name));
            given.map(|(_, id)| *id).collect()
        };
        Bridge {
            name: self.name.clone(),
            uplink: self.uplink.unwrap_or(site.has_nic),
            vlan: self.vlan,
            mtu: self.mtu,
            tenant_permits: self.tenant_permits,
            toolstacks: self.toolstacks.as_ref().map(ids),
            standing,
        }
    }

    /// Refuses a bridge that does not fit among those that the NetBack has.
    pub fn check(&self, site: &BridgeSite) -> Result<(), Refusal> {
        let (new, netback) = (self.on(site, Standing::Declared), site.name);
        let delegates = || site.toolstacks.iter().map(|(name, _)| *name);
        let mut named = self.toolstacks.iter().flatten();
        if let Some(stranger) = named.find(|name| delegates().all(|it| it != *name)) {
            let message = format!("`{netback}` is not delegated to a Toolstack `{stranger}`");
            return Err(Refusal::new(message, spelling::one_of(stranger, delegates())));
        }
        let (message, help) = if new.uplink && !site.has_nic {
            (format!("`{netback}` has no NIC"), "assign it one, or write uplink=no")
        } else if new.vlan.is_some() && !new.uplink {
            ("a bridge with no uplink has no VLAN".into(), "remove vlan=")
        } else if site.bridges.iter().any(|other| other.name == new.name) {
            (format!("`{netback}` has two bridges named {}", new.name), "rename one")
        } else if let Some(other) = site.bridges.iter().find(|it| it.shares_segment_with(&new)) {
            (
                format!("{} has this uplink already", other.name),
                "add vlan= with a free one, or uplink=no",
            )
        } else if site.bridges.len() >= MAX_BRIDGES {
            (format!("a NetBack has at most {MAX_BRIDGES} bridges"), "remove one")
        } else {
            return Ok(());
        };
        Err(Refusal::new(message, help))
    }
}
