//! What a guest's config tells its cloud-init.
//!
//! `user_data` and `ssh_keys` are secrets, so no message here quotes them. The Toolstack takes only
//! their text: `local.rs` has read the files that they name.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::unsupported::Verdict;
use crate::{Diagnostic, Located, Refusal, Span, Vif, quoted, quoted_list};

pub const SECRET_KEYS: [&str; 3] = ["user_data", "ssh_keys", "tx_check"];
const MAX_USER_DATA: usize = 64 << 10;
const MAX_KEY_BYTES: usize = 32 << 10;
/// Linux's limit.
const MAX_HOSTNAME: usize = 64;
const MAX_INSTANCE_ID: usize = 64;
const MAX_SERVERS: usize = 4;
/// cloud-init passes over user data that starts with none of these.
const HEADERS: [&str; 3] = ["#", "content-type:", "mime-version:"];
const IPV6_PREFIX: u8 = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cloud {
    pub hostname: Option<String>,
    pub instance_id: Option<String>,
    pub static_ip: Option<StaticIp>,
    #[serde(skip_serializing_if = "Secrets::is_empty")]
    pub secrets: Secrets,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secrets {
    pub ssh_keys: Vec<String>,
    pub user_data: Option<String>,
}

/// What makes the addresses in the vifs' `ip=` the guest's static ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StaticIp {
    /// That of every IPv4 address.
    pub prefix: u8,
    pub gateways: Vec<IpAddr>,
    pub dns: Vec<IpAddr>,
}

impl Secrets {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl StaticIp {
    pub fn prefix_of(&self, address: IpAddr) -> u8 {
        if address.is_ipv4() { self.prefix } else { IPV6_PREFIX }
    }

    /// Whether a guest with that address reaches the gateway directly.
    pub fn reaches(&self, address: IpAddr, gateway: IpAddr) -> bool {
        let shared = match (address, gateway) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(_), IpAddr::V6(b)) if b.is_unicast_link_local() => return true,
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix_of(address).into()
    }
}

impl Cloud {
    /// Returns the keys and values that read as this, with those secrets.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let Secrets { ssh_keys, user_data } = &self.secrets;
        let texts = [
            ("hostname", &self.hostname),
            ("instance_id", &self.instance_id),
            ("user_data", user_data),
        ];
        let texts = texts.into_iter().filter_map(|(key, text)| Some((key, quoted(text.as_ref()?))));
        let mut settings = Vec::from_iter(texts);
        settings.extend((!ssh_keys.is_empty()).then(|| ("ssh_keys", quoted_list(ssh_keys))));
        if let Some(StaticIp { prefix, gateways, dns }) = &self.static_ip {
            let list =
                |all: &[IpAddr]| quoted_list(&Vec::from_iter(all.iter().map(IpAddr::to_string)));
            settings.push(("netmask", prefix.to_string()));
            settings.extend([("gateway", list(gateways)), ("dns", list(dns))]);
        }
        settings
    }

    /// Refuses a network in which the guest could not be reached.
    pub(super) fn check_against(&self, vifs: &[Vif]) -> Result<(), Refusal> {
        let addresses = || vifs.iter().flat_map(|vif| &vif.ip);
        let Some(network) = self.static_ip.as_ref().filter(|_| addresses().next().is_some()) else {
            return Ok(());
        };
        let is_far = |gateway: &&IpAddr| !addresses().any(|own| network.reaches(*own, **gateway));
        network.gateways.iter().find(is_far).map_or(Ok(()), |gateway| {
            let message = format!("the gateway {gateway} is in the network of no vif's ip=");
            Err(Refusal::new(message, "check it and `netmask`"))
        })
    }
}

/// Tells user data from the name of a file.
pub fn is_text(user_data: &str) -> bool {
    user_data.starts_with('#') || user_data.contains('\n')
}

/// Whether a line is a public key as `authorized_keys` has it, perhaps behind options.
pub fn is_key(line: &str) -> bool {
    let words = Vec::from_iter(line.split_whitespace());
    let is_type =
        |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|start| word.starts_with(start));
    words.windows(2).any(|pair| is_type(pair[0]) && pair[1].starts_with("AAAA"))
}

/// Returns the keys in a text such as `authorized_keys`. There is at least one.
pub fn keys_in(text: &str) -> Result<Vec<String>, Refusal> {
    let lines = (1..).zip(text.lines().map(str::trim));
    let lines =
        Vec::from_iter(lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')));
    let is_bad = |line: &str| !is_key(line) || line.contains(|c: char| c.is_control() && c != '\t');
    let help = "give a line such as `ssh-ed25519 AAAA...`, or a file that ends in .pub";
    let message = match lines.iter().find(|(_, line)| is_bad(line)) {
        Some((_, line)) if line.contains("PRIVATE KEY") => "this is a private key".into(),
        Some((number, _)) => format!("line {number} of this is no public SSH key"),
        None if lines.is_empty() => "this has no public SSH key".into(),
        None => return Ok(lines.into_iter().map(|(_, line)| line.into()).collect()),
    };
    Err(Refusal::new(message, help))
}

fn check_hostname(name: &str) -> Result<(), Refusal> {
    let is_label = |label: &str| {
        let plain = label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        plain && !label.is_empty() && label.trim_matches('-') == label
    };
    if name.len() <= MAX_HOSTNAME && name.split('.').all(is_label) {
        return Ok(());
    }
    let help = format!("use up to {MAX_HOSTNAME} letters, digits, hyphens and dots");
    Err(Refusal::new(format!("`{name}` cannot be a host name"), help))
}

/// Reads `255.255.255.0` or `24`.
fn prefix(netmask: &str) -> Option<u8> {
    let mask = netmask.parse().ok().map(Ipv4Addr::to_bits);
    let ones = mask.filter(|mask| mask.leading_ones() == mask.count_ones()).map(u32::count_ones);
    ones.or(netmask.parse().ok()).filter(|ones| (1..=32).contains(ones)).map(|ones| ones as u8)
}

/// A secret's line may be too long to show, and its file's name says more.
fn too_large(key: &str, most: usize) -> Diagnostic {
    let message = format!("`{key}` is larger than {} KiB", most >> 10);
    Refusal::new(message, "have the guest download the rest").into()
}

fn unread(key: &str, span: &Span) -> Diagnostic {
    let help = "the host has no files; send the content, as the xoar command does";
    span.error(format!("`{key}` names a file"), help)
}

impl Reader {
    /// An empty string is as good as none, so that an override can take a setting back.
    fn filled(&mut self, key: &'static str) -> Result<Option<Located<String>>, Diagnostic> {
        Ok(self.settings.text(key)?.filter(|text| !text.is_empty()))
    }

    pub(super) fn cloud(&mut self) -> Result<(), Diagnostic> {
        let mut cloud = Cloud::default();
        if let Some(name) = self.filled("hostname")? {
            check_hostname(&name).map_err(|refusal| refusal.at(&name.span))?;
            cloud.hostname = Some(name.value);
        }
        // cloud-init names a folder after it.
        if let Some(id) = self.filled("instance_id")? {
            let checked = crate::spec::check_word("an instance id", &id, MAX_INSTANCE_ID);
            checked.map_err(|refusal| refusal.at(&id.span))?;
            cloud.instance_id = Some(id.value);
        }
        cloud.secrets = Secrets { ssh_keys: self.ssh_keys()?, user_data: self.user_data()? };
        if cloud != Cloud::default() {
            self.guest.cloud = Some(Cloud { static_ip: self.static_ip()?, ..cloud });
            return Ok(());
        }
        for key in ["netmask", "gateway", "dns"] {
            if let Some(value) = self.settings.value(key) {
                let help = "it is for cloud-init; add `hostname`, `ssh_keys` or `user_data`";
                self.note(Verdict::passed_over(key, help), &value.span);
            }
        }
        Ok(())
    }

    fn ssh_keys(&mut self) -> Result<Vec<String>, Diagnostic> {
        let mut keys = Vec::new();
        for entry in self.settings.strings("ssh_keys")? {
            if !is_key(&entry) && !entry.contains('\n') {
                return Err(unread("ssh_keys", &entry.span));
            }
            keys.extend(keys_in(&entry).map_err(|refusal| refusal.at(&entry.span))?);
        }
        match keys.iter().map(String::len).sum::<usize>() {
            ..=MAX_KEY_BYTES => Ok(keys),
            _ => Err(too_large("ssh_keys", MAX_KEY_BYTES)),
        }
    }

    fn user_data(&mut self) -> Result<Option<String>, Diagnostic> {
        let Some(text) = self.filled("user_data")? else { return Ok(None) };
        if text.len() > MAX_USER_DATA {
            return Err(too_large("user_data", MAX_USER_DATA));
        } else if !is_text(&text) {
            return Err(unread("user_data", &text.span));
        }
        let start = text.trim_start().to_ascii_lowercase();
        if !start.is_empty() && !HEADERS.iter().any(|header| start.starts_with(header)) {
            let message = "cloud-init will pass over this `user_data`";
            let remark = Refusal::new(message, "start it with a line such as #cloud-config");
            self.settings.warnings.push(Diagnostic::from(remark).warning());
        }
        Ok(Some(text.value))
    }

    fn static_ip(&mut self) -> Result<Option<StaticIp>, Diagnostic> {
        let (gateways, dns) = (self.addresses("gateway")?, self.addresses("dns")?);
        let Some(netmask) = self.filled("netmask")? else {
            let error = |first: &Located<IpAddr>| {
                Err(first.span.error("this needs `netmask`", "add it, or leave all to DHCP"))
            };
            return gateways.iter().chain(&dns).next().map_or(Ok(None), error);
        };
        let vifs = &self.guest.vifs;
        if !vifs.is_empty() && vifs.iter().all(|vif| vif.ip.is_empty()) {
            self.note(Verdict::passed_over("netmask", "add ip=ADDRESS to a vif"), &netmask.span);
        }
        let refuse = || netmask.span.error("this is no netmask", "write \"255.255.255.0\" or 24");
        let [gateways, dns] = [gateways, dns].map(|all| all.iter().map(|it| it.value).collect());
        Ok(Some(StaticIp { prefix: prefix(netmask.trim()).ok_or_else(refuse)?, gateways, dns }))
    }

    fn addresses(&mut self, key: &'static str) -> Result<Vec<Located<IpAddr>>, Diagnostic> {
        let texts = self.settings.strings(key)?;
        if let Some(more) = texts.get(MAX_SERVERS) {
            return Err(more.span.error("too many addresses", format!("give {MAX_SERVERS}")));
        }
        let read = |text: Located<String>| match text.trim().parse() {
            Ok(address) => Ok(text.span.holds(address)),
            Err(_) => Err(text.span.error("this is no address", "write one such as 192.0.2.1")),
        };
        texts.into_iter().map(read).collect()
    }
}
