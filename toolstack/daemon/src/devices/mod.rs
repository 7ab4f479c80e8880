//! Disks and network interfaces: what they are, where they may go, and how they are plugged.

mod link;
mod own;
mod placement;
mod plan;
mod xenbus;

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use vm_settings::Permit;
use vm_settings::qemu::NicModel;
use xen_abi::DomId;
use xoar_config::Mac;

pub use link::refused_link;
pub use own::{OwnDisk, OwnDisks};
pub use plan::{Wanted, random_mac};
pub use xenbus::{Ends, Readiness};

/// A device, wherever it is served from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Disk { vdev: String, volume: String, writable: bool, cdrom: bool },
    Vif { mac: Mac, bridge: String, ip: Vec<IpAddr>, permit: Vec<Permit>, model: NicModel },
}

/// A kind of device, which is displayed as XenStore names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bus {
    Vbd,
    Vif,
}

impl fmt::Display for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vbd => "vbd",
            Self::Vif => "vif",
        })
    }
}

/// A device and its backend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub kind: Kind,
    /// Its number in XenStore, among those of its kind.
    pub devid: u32,
    pub backend: DomId,
    /// Empty for an untagged device.
    pub group: String,
}

impl Device {
    pub fn bus(&self) -> Bus {
        match self.kind {
            Kind::Disk { .. } => Bus::Vbd,
            Kind::Vif { .. } => Bus::Vif,
        }
    }

    /// Whether one domain cannot have both.
    pub fn collides_with(&self, other: &Self) -> bool {
        self.bus() == other.bus() && self.devid == other.devid
    }

    pub fn mac(&self) -> Option<Mac> {
        match self.kind {
            Kind::Vif { mac, .. } => Some(mac),
            Kind::Disk { .. } => None,
        }
    }

    /// The volume that it serves, and whether it writes to it.
    pub fn volume(&self) -> Option<(&str, bool)> {
        match &self.kind {
            Kind::Disk { volume, writable, .. } => Some((volume, *writable)),
            Kind::Vif { .. } => None,
        }
    }

    pub fn vdev(&self) -> Option<&str> {
        match &self.kind {
            Kind::Disk { vdev, .. } => Some(vdev),
            Kind::Vif { .. } => None,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Disk { vdev, .. } => write!(f, "disk {vdev}"),
            Kind::Vif { .. } => write!(f, "vif {}", self.devid),
        }
    }
}
