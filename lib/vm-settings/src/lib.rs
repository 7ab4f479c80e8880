//! What `xoar image` tells a Linux service VM: the file `/settings.json` in its initrd.
//!
//! The file comes from the host's administrator, who is trusted.

pub mod network;
mod permit;
pub mod qemu;
mod rate;

use std::net::{Ipv4Addr, SocketAddr};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use network::Bridge;
pub use permit::{Permit, UnknownPermit};
pub use rate::{BadRate, Rate};

/// Where the settings are in a service VM.
pub const PATH: &str = "/settings.json";
/// Where a Toolstack has the Gate's program.
pub const GATE_PATH: &str = "/gate";
/// The format that this code reads and writes.
pub const VERSION: u32 = 1;
/// The format in which a Toolstack writes the volume `toolstack-state`.
pub const STATE_FORMAT: u32 = 2;

/// One VM's settings. `T` is [`NetBack`], [`Nic`], [`BlkBack`] or [`Toolstack`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings<T> {
    pub version: u32,
    /// The host's name.
    pub host: String,
    /// This VM's name.
    pub name: String,
    /// `None` when the VM has no restart policy, and so takes no snapshot.
    pub restart: Option<RestartMode>,
    pub service: T,
}

/// Where a restarted VM finds its clients again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RestartMode {
    /// In the recovery box.
    #[default]
    Fast,
    /// In XenStore.
    Slow,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NetBack {
    /// The first one serves a vif that names none.
    pub bridges: Vec<Bridge>,
    /// How many NICs it has. Several are a bond.
    #[serde(default)]
    pub nics: usize,
    /// The domain id of the NIC VM that drives them, unless NetBack does.
    #[serde(default)]
    pub nic_vm: Option<u16>,
    #[serde(default)]
    pub reservations: Vec<Reservation>,
    /// The domain id of the Toolstack that has the host-wide controls.
    #[serde(default)]
    pub host_toolstack: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nic {
    /// The domain id of its NetBack.
    pub netback: u16,
    /// How many NICs it drives. Several are a bond.
    pub nics: usize,
    /// Its NetBack's declared bridges, for their MTUs.
    pub bridges: Vec<Bridge>,
}

/// A Toolstack's addresses on a bridge, which no guest may have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub toolstack: String,
    pub bridge: String,
    pub mac: String,
    /// `None` for DHCP.
    pub address: Option<Address>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BlkBack {
    /// These are all the Toolstacks that it is delegated to, by name, each with its quota in bytes.
    pub quotas: Vec<(String, Option<u64>)>,
    /// Whether their shares may add up to more than the pool holds.
    pub overcommit: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Toolstack {
    /// Which of the Builder's and the Console's channels is this Toolstack's.
    pub slot: u8,
    /// The domain id of the Toolstack that has the host-wide controls.
    pub host_toolstack: u16,
    pub management: Management,
    pub tls: Tls,
    pub clients: Clients,
    /// Whether it takes commands from the serial line.
    pub serial_admin: bool,
    /// Only for the host's Toolstack.
    pub audit: Option<AuditTarget>,
    /// The name of the host's image.
    #[serde(default)]
    pub image: String,
    /// Only for the host's Toolstack.
    #[serde(default)]
    pub updates: Option<Updates>,
    /// The service VMs that this Toolstack may know of, in the order of their domain ids.
    pub services: Vec<Service>,
    /// A QemuVM's memory before its share for mapping the guest. `None` if the host has none.
    pub qemu_mib: Option<u32>,
}

/// What the host's Toolstack needs to store updates, and to see its own image through a trial.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Updates {
    /// The formats in which this image stores data.
    pub formats: String,
    /// How long this image's first boot waits to be confirmed.
    pub trial_s: u32,
    /// These make the public RSA key that signs updates.
    pub modulus: Vec<u8>,
    pub exponent: Vec<u8>,
    /// The boot medium knows the volume of the updates by this.
    pub label_token: [u8; 32],
}

/// What was known of a Toolstack's client certificates when its image was made, by key id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clients {
    pub revoked: Vec<String>,
}

/// How a Toolstack's API is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Management {
    /// The NetBack that has `bridge`.
    pub backend: String,
    pub bridge: String,
    /// Lower case, with colons.
    pub mac: String,
    /// `None` for DHCP.
    pub address: Option<Address>,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub ip: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Option<Ipv4Addr>,
}

/// One end of a mutually authenticated connection, as PEM text.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tls {
    /// The authority that the other end's certificate must come from.
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

/// The PostgreSQL server that takes the audit log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditTarget {
    pub address: SocketAddr,
    /// The name in the server's certificate.
    pub server_name: String,
    pub database: String,
    pub user: String,
    pub tls: Tls,
    /// The secret of another image of this host, whose spool may be on the disk.
    #[serde(default)]
    pub former_spool_secret: Option<String>,
}

/// What the host's configuration says of one service VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub class: String,
    /// Its `assign_pci_device` and `assign_pci_class` entries, as they are written in a config.
    pub devices: Vec<String>,
    /// The name of the VM that has a NetBack's devices.
    pub nic_vm: Option<String>,
    /// The Toolstacks that it is delegated to.
    pub delegated_to: Vec<String>,
    /// What it may do beyond what any guest may.
    pub privileges: Vec<Privilege>,
    /// For a driver VM: what a new image of it needs from this host.
    pub upgrade: Option<Upgrade>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upgrade {
    pub command_line: String,
    /// A cpio archive with the VM's settings, to append to the new initrd.
    pub settings_archive: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Privilege {
    /// The name that `permit_hypercall` takes.
    pub hypercall: String,
    pub reason: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {PATH}: {0}")]
    Read(#[from] std::io::Error),
    #[error("{PATH} is not for this program: {0}; check the VM's image and class")]
    Format(#[from] serde_json::Error),
    #[error("{PATH} has format {0} and this program reads {VERSION}; use parts of one release")]
    Newer(u32),
}

impl<T: DeserializeOwned> Settings<T> {
    /// Reads [`PATH`].
    pub fn load() -> Result<Self, Error> {
        Self::from_json(&std::fs::read(PATH)?)
    }

    pub fn from_json(json: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        match serde_json::from_slice::<Header>(json)?.version {
            ..=VERSION => Ok(serde_json::from_slice(json)?),
            newer => Err(Error::Newer(newer)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_whatever_else_it_holds() {
        let read = Settings::<BlkBack>::from_json(br#"{"version": 2}"#);
        assert!(matches!(read, Err(Error::Newer(2))));
    }

    #[test]
    fn keys_stay_out_of_logs() {
        let tls = Tls { ca: String::new(), certificate: String::new(), key: "secret".into() };
        assert!(!format!("{tls:?}").contains("secret"));
    }
}
