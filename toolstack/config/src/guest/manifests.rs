//! Reads `allow` into the manifests of a guest's vifs, and `gate`. A slip in either is an error,
//! never a warning, since the guest might otherwise run with more than was meant.

use std::net::Ipv4Addr;

use manifest::{BadRule, Manifest, Rule};
use serde::{Deserialize, Serialize};
use xen_abi::sys::XOAR_NAME_SIZE;

use super::reader::Reader;
use crate::{Diagnostic, Guest, Located, Refusal, quoted, spec, spelling};

/// A Gate has its guest's name behind this, which no guest's name can start with.
pub const GATE_PREFIX: &str = "gate/";
const MAX_RESOLVERS: usize = 4;

/// A Gate takes what is missing here from the network's DHCP server.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GateNetwork {
    /// With it, the Gate takes no gateway from DHCP.
    pub prefix: Option<u8>,
    pub gateway: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
}

impl GateNetwork {
    fn parse(text: &str) -> Result<Self, Refusal> {
        let [prefix, gateway, dns] = spec::values(text, ["netmask", "gateway", "dns"])?;
        let dns = dns.unwrap_or_default().split_whitespace();
        let network = Self {
            prefix: prefix.map(|it| spec::parse("netmask", it, "24")).transpose()?,
            gateway: gateway.map(|it| spec::parse("gateway", it, "192.0.2.1")).transpose()?,
            dns: dns.map(|it| spec::parse("dns", it, "192.0.2.53")).collect::<Result<_, _>>()?,
        };
        if network.prefix.is_some_and(|prefix| prefix > 32) {
            Err(Refusal::new("the netmask is longer than an address", "write netmask=24"))
        } else if network.gateway.is_some() && network.prefix.is_none() {
            Err(Refusal::new("gateway= needs netmask=", "add netmask=24, or leave both to DHCP"))
        } else if network.dns.len() > MAX_RESOLVERS {
            Err(Refusal::new("too many resolvers", format!("give at most {MAX_RESOLVERS}")))
        } else {
            Ok(network)
        }
    }

    /// Each `key=value`, with `separator` between the resolvers.
    pub fn words(&self, separator: &str) -> Vec<String> {
        let dns = Vec::from_iter(self.dns.iter().map(Ipv4Addr::to_string)).join(separator);
        let words = [
            self.prefix.map(|prefix| format!("netmask={prefix}")),
            self.gateway.map(|gateway| format!("gateway={gateway}")),
            (!dns.is_empty()).then(|| format!("dns={dns}")),
        ];
        words.into_iter().flatten().collect()
    }

    pub(super) fn setting(&self) -> Option<(&'static str, String)> {
        (*self != Self::default()).then(|| ("gate", quoted(&self.words(" ").join(","))))
    }
}

pub fn read_rule(text: &str) -> Result<Rule, Refusal> {
    let refusal = |fault: BadRule| {
        Refusal::new(format!("`{}` is not a valid rule: {fault}", text.trim()), fault.help())
    };
    text.parse().map_err(refusal)
}

pub fn rule_refusal(fault: BadRule) -> Refusal {
    Refusal::new(fault.to_string(), fault.help())
}

/// The `allow` list that reads as these manifests. Of several with one name, the first counts.
pub fn allow_entries<'a>(manifests: impl IntoIterator<Item = &'a Manifest>) -> Vec<String> {
    let (mut names, mut entries) = (Vec::new(), Vec::new());
    for Manifest { name, rules } in manifests {
        if !names.contains(&name) {
            names.push(name);
            entries.extend(rules.iter().map(|rule| format!("{name}: {rule}")));
        }
    }
    entries
}

/// The first vif that cannot stand beside the others, and why.
fn misfit<'a>(
    vifs: impl Iterator<Item = Option<&'a Manifest>> + Clone,
) -> Option<(usize, Refusal)> {
    vifs.clone().flatten().next()?;
    if let Some(index) = vifs.clone().position(|manifest| manifest.is_none()) {
        let message = "one vif has a manifest and another has none, so the guest is not confined";
        let help = "give each vif a manifest; the rules any:any and in:any:any allow all of IP";
        return Some((index, Refusal::new(message, help)));
    }
    let (index, _) = vifs.flatten().enumerate().filter(|(_, it)| it.rules.has_names()).nth(1)?;
    let message = "two vifs have rules by name, and a guest has one Gate";
    Some((index, Refusal::new(message, "give the other vif a manifest with addresses only")))
}

impl Guest {
    /// Whether this guest can have vifs with these manifests.
    pub fn check_manifests<'a>(
        &self,
        vifs: impl Iterator<Item = Option<&'a Manifest>> + Clone,
    ) -> Result<(), Refusal> {
        let longest = XOAR_NAME_SIZE as usize - 1 - GATE_PREFIX.len();
        if self.name.len() > longest && vifs.clone().flatten().next().is_some() {
            let message = "the name is too long for a guest with a manifest";
            return Err(Refusal::new(message, format!("use {longest} bytes")));
        }
        misfit(vifs).map_or(Ok(()), |(_, refusal)| Err(refusal))
    }

    /// What its Gate is told: `gate`, or else the guest's own static network.
    pub fn gate_network(&self) -> GateNetwork {
        let own = self.cloud.as_ref().and_then(|cloud| cloud.static_ip.as_ref());
        let Some(own) = own.filter(|_| self.gate == GateNetwork::default()) else {
            return self.gate.clone();
        };
        let ipv4 = |address: &std::net::IpAddr| match *address {
            std::net::IpAddr::V4(address) => Some(address),
            std::net::IpAddr::V6(_) => None,
        };
        let (gateway, dns) = (own.gateways.iter().find_map(ipv4), own.dns.iter().filter_map(ipv4));
        GateNetwork { prefix: Some(own.prefix), gateway, dns: dns.collect() }
    }
}

impl Reader {
    /// `specs` are those of the vifs, which have been read.
    pub(super) fn manifests(&mut self, specs: &[Located<String>]) -> Result<(), Diagnostic> {
        for entry in self.settings.list("allow")? {
            self.allow(&entry).map_err(|refusal| refusal.at(&entry.span))?;
        }
        if let Some(text) = self.settings.text("gate")? {
            self.guest.gate = GateNetwork::parse(&text).map_err(|it| it.at(&text.span))?;
        }
        match misfit(self.guest.vifs.iter().map(|vif| vif.manifest.as_ref())) {
            Some((index, refusal)) => Err(refusal.at(&specs[index].span)),
            None => Ok(()),
        }
    }

    fn allow(&mut self, entry: &str) -> Result<(), Refusal> {
        let (name, rule) = entry.split_once(':').unwrap_or((entry, ""));
        let (name, vifs) = (name.trim(), &mut self.guest.vifs);
        let names = || vifs.iter().flat_map(|vif| &vif.manifest).map(|it| it.name.as_str());
        if entry.parse::<Rule>().is_ok() {
            let help = format!("write '{}: {}'", names().next().unwrap_or("NAME"), entry.trim());
            return Err(Refusal::new("this rule does not say whose it is", help));
        } else if !names().any(|known| known == name) {
            let help = match names().next() {
                Some(_) => spelling::one_of(name, names()),
                None => format!("add manifest={name} to each vif, or the guest reaches everything"),
            };
            return Err(Refusal::new(format!("no vif has the manifest `{name}`"), help));
        }
        let rule = read_rule(rule)?;
        let mut named =
            vifs.iter_mut().flat_map(|vif| &mut vif.manifest).filter(|it| it.name == name);
        named.try_for_each(|manifest| manifest.rules.add(rule.clone())).map_err(rule_refusal)
    }
}
