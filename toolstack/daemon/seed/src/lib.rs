//! Writes a seed: the small disk from which cloud-init's NoCloud source reads what a guest is.
//!
//! It is a FAT file system with the label `CIDATA`. The guest's secrets follow it as JSON, so that
//! the Toolstack reads them back without parsing a file system that BlkBack could have changed.
//! A seed lasts no longer than one run of the host, so nothing else ever reads that format.
//!
//! It trusts a checked config for its sizes, and takes every string as mere text.

use std::io::{self, Cursor, Write};
use std::net::IpAddr;

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use serde_json::{Value, json};
use xoar_config::{Cloud, Mac, Secrets, StaticIp};

/// The largest config fits, with every character of its keys escaped.
const FILE_SYSTEM_BYTES: usize = 512 << 10;
/// That of a CD, so that a seed can be one. Linux mounts it from a disk too.
const SECTOR: u16 = 2048;
/// The longest label in a host name.
const MAX_LABEL: usize = 63;
/// Without this cloud-init sets the network up once, and a guest with new MAC addresses has none.
const VENDOR_DATA: &str = "#cloud-config\nupdates: {network: {when: [boot]}}\n";

/// A guest as its cloud-init sees it.
pub struct Instance<'a> {
    /// The guest's name.
    pub name: &'a str,
    /// The name of the volume of its first writable disk.
    pub root: Option<&'a str>,
    pub cloud: &'a Cloud,
    pub vifs: Vec<(Mac, &'a [IpAddr])>,
}

impl Instance<'_> {
    /// Returns the content of the seed's volume.
    pub fn seed(&self) -> io::Result<Vec<u8>> {
        let mut image = vec![0; FILE_SYSTEM_BYTES];
        let options = FormatVolumeOptions::new().volume_label(*b"CIDATA     ");
        fatfs::format_volume(Cursor::new(&mut image[..]), options.bytes_per_sector(SECTOR))?;
        let disk = FileSystem::new(Cursor::new(&mut image[..]), FsOptions::new())?;
        for (name, text) in self.files() {
            disk.root_dir().create_file(name)?.write_all(text.as_bytes())?;
        }
        disk.unmount()?;
        serde_json::to_writer(&mut image, &self.cloud.secrets)?;
        image.resize(image.len().next_multiple_of(SECTOR.into()), b' ');
        Ok(image)
    }

    fn files(&self) -> Vec<(&'static str, String)> {
        let Cloud { hostname, instance_id, static_ip, secrets } = self.cloud;
        // cloud-init keeps the id on that disk, and takes another for a first boot. A clone has a
        // name of its own, and nothing else about a guest outlasts all that can happen to it.
        let default_id = || format!("xoar-{}", self.root.map_or(label(self.name), String::from));
        let meta_data = json!({
            "instance-id": instance_id.clone().unwrap_or_else(default_id),
            "local-hostname": hostname.clone().unwrap_or_else(|| label(self.name)),
            "public-keys": secrets.ssh_keys,
        });
        let mut files = vec![
            ("meta-data", yaml(&meta_data)),
            ("user-data", secrets.user_data.clone().unwrap_or("#cloud-config\n{}\n".into())),
            ("vendor-data", VENDOR_DATA.into()),
        ];
        files.extend(static_ip.iter().map(|it| ("network-config", yaml(&self.network(it)))));
        files
    }

    /// This is version 1 of the format, which cloud-init renders for every distribution.
    fn network(&self, network: &StaticIp) -> Value {
        let mut gateways = network.gateways.clone();
        let mut subnet = |&address: &IpAddr| {
            let mut subnet = json!({
                "type": if address.is_ipv4() { "static" } else { "static6" },
                "address": format!("{address}/{}", network.prefix_of(address)),
                "dns_nameservers": network.dns,
            });
            if let Some(index) = gateways.iter().position(|it| network.reaches(address, *it)) {
                subnet["gateway"] = json!(gateways.remove(index));
            }
            subnet
        };
        let interfaces = self.vifs.iter().enumerate().map(|(index, (mac, addresses))| {
            let subnets = match addresses {
                [] => json!([{ "type": "dhcp" }]),
                _ => addresses.iter().map(&mut subnet).collect(),
            };
            let name = format!("eth{index}");
            json!({ "type": "physical", "name": name, "mac_address": mac, "subnets": subnets })
        });
        json!({ "version": 1, "config": interfaces.collect::<Value>() })
    }
}

/// Reads the secrets from the content of a seed's volume.
pub fn secrets(seed: &[u8]) -> io::Result<Secrets> {
    Ok(serde_json::from_slice(seed.get(FILE_SYSTEM_BYTES..).unwrap_or_default())?)
}

/// JSON is YAML, in which every string is quoted. But YAML takes some characters beyond ASCII for
/// line ends and refuses others, so they are escaped.
fn yaml(value: &Value) -> String {
    let escape = |c: char| match c {
        '\n' | ' '..='~' => c.into(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("{value:#}\n").chars().map(escape).collect()
}

/// Makes a host name of a guest's name, which may have any letters.
fn label(name: &str) -> String {
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let labels = plain[..plain.len().min(MAX_LABEL)].split('.').map(|it| it.trim_matches('-'));
    match Vec::from_iter(labels.filter(|label| !label.is_empty())).join(".") {
        nothing if nothing.is_empty() => "guest".into(),
        hostname => hostname,
    }
}
