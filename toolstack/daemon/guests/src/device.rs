//! A guest's disks and network interfaces. A device does not say which backend serves it, because
//! that differs from host to host.

use std::fmt;
use std::net::IpAddr;

use manifest::Manifest;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};
use vm_settings::qemu::NicModel;
use vm_settings::{Permit, Rate};
use xoar_config::{Disk, DiskOptions, Mac};

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub kind: Kind,
    /// Its number in XenStore, among the guest's devices on the same bus.
    pub devid: u32,
    /// Its constraint group, which is empty for an untagged device.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Disk {
        vdev: String,
        volume: String,
        writable: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        cdrom: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        options: DiskOptions,
    },
    Vif {
        mac: Mac,
        bridge: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ip: Vec<IpAddr>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        permit: Vec<Permit>,
        #[serde(default, skip_serializing_if = "is_default")]
        model: NicModel,
        #[serde(default, skip_serializing_if = "is_default")]
        mtu: Option<u16>,
        #[serde(default, skip_serializing_if = "is_default")]
        rate: Option<Rate>,
        #[serde(default, skip_serializing_if = "is_default")]
        manifest: Option<Manifest>,
        #[serde(default, skip_serializing_if = "is_default")]
        recorder: Option<Mac>,
    },
}

/// Saved records leave out what has its default value, since they count toward a quota.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A kind of device. It is displayed as XenStore names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bus {
    Vbd,
    Vif,
}

/// The name of a seed's volume is this, and then random digits.
pub const SEED_PREFIX: &str = "cloud-seed+";
pub const SCRATCH_PREFIX: &str = "scratch+";
pub const VOLUME_DIGITS: usize = 24;
/// The device number of a guest's UEFI variables. No vdev has it.
pub(crate) const NVRAM_DEVID: u32 = u32::MAX;

/// Why a guest has a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// It is in the guest's config, or was attached.
    Asked,
    /// It is the seed for cloud-init, which goes with the guest.
    Seed,
    /// It holds the UEFI variables. Only the QemuVM has a frontend for it.
    Nvram,
}

fn is_made_up(volume: &str, prefix: &str) -> bool {
    let digits = volume.strip_prefix(prefix).unwrap_or_default();
    digits.len() == VOLUME_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Whether a volume goes with the guest that has it, as a seed and a spare's own disks do.
pub fn is_temporary(volume: &str) -> bool {
    [SEED_PREFIX, SCRATCH_PREFIX].iter().any(|prefix| is_made_up(volume, prefix))
}

/// Returns `prefix` with that many random hexadecimal digits behind it, at most 32.
pub(crate) fn made_up_name(prefix: &str, digits: usize) -> Result<String> {
    Ok(format!("{prefix}{}", &hex::encode(random()?)[..digits]))
}

/// A bus and a device number, which tell a device from the others of its guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot(pub Bus, pub u32);

impl Kind {
    /// Describes a vif with no limits.
    pub fn vif(mac: Mac, bridge: String) -> Self {
        let (ip, permit, model, mtu, rate, manifest) = Default::default();
        Self::Vif { mac, bridge, ip, permit, model, mtu, rate, manifest, recorder: None }
    }

    /// Describes a disk that is no CD-ROM, and has the default options.
    pub fn disk(vdev: &str, volume: &str, writable: bool) -> Self {
        let (cdrom, options) = Default::default();
        Self::Disk { vdev: vdev.into(), volume: volume.into(), writable, cdrom, options }
    }
}

impl Device {
    pub fn bus(&self) -> Bus {
        match self.kind {
            Kind::Disk { .. } => Bus::Vbd,
            Kind::Vif { .. } => Bus::Vif,
        }
    }

    pub fn slot(&self) -> Slot {
        Slot(self.bus(), self.devid)
    }

    pub fn mac(&self) -> Option<Mac> {
        match self.kind {
            Kind::Vif { mac, .. } => Some(mac),
            Kind::Disk { .. } => None,
        }
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        match &self.kind {
            Kind::Vif { manifest, .. } => manifest.as_ref(),
            Kind::Disk { .. } => None,
        }
    }

    pub fn volume(&self) -> Option<&str> {
        match &self.kind {
            Kind::Disk { volume, .. } => Some(volume),
            Kind::Vif { .. } => None,
        }
    }

    pub fn vdev(&self) -> Option<&str> {
        match &self.kind {
            Kind::Disk { vdev, .. } => Some(vdev),
            Kind::Vif { .. } => None,
        }
    }

    pub fn usage(&self) -> Usage {
        match self.volume() {
            Some(_) if self.devid == NVRAM_DEVID => Usage::Nvram,
            Some(volume) if is_made_up(volume, SEED_PREFIX) => Usage::Seed,
            _ => Usage::Asked,
        }
    }

    pub fn is_writable_disk(&self) -> bool {
        matches!(self.kind, Kind::Disk { writable: true, .. })
    }
}

/// Makes a MAC address in the range that is registered for Xen.
pub fn random_mac() -> Result<Mac> {
    let [a, b, c, ..] = random()?;
    Ok(Mac([0x00, 0x16, 0x3e, a, b, c]))
}

pub fn random_uuid() -> Result<uuid::Uuid> {
    Ok(uuid::Builder::from_random_bytes(random()?).into_uuid())
}

pub(crate) fn random() -> Result<[u8; 16]> {
    Ok(generate(&SystemRandom::new()).map_err(|_| Error::NoRandomness)?.expose())
}

/// Writes a vif's addresses as a config and XenStore have them, unless there are none.
pub(crate) fn address_list(addresses: &[IpAddr]) -> Option<String> {
    addresses.iter().map(ToString::to_string).reduce(|all, next| all + " " + &next)
}

impl fmt::Display for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vbd => "vbd",
            Self::Vif => "vif",
        })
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

/// Returns the first of `vdevs` that is no part of a disk in `taken`, and does not have its place
/// in a PC.
pub fn free_vdev(vdevs: impl IntoIterator<Item = String>, taken: &[u32]) -> Option<String> {
    let whole = |number: u32| match number >> 8 {
        3 | 22 => number & !0x3f,
        8 | 202 => number & !0xf,
        _ => number & !0xff,
    };
    let clash = |a, b| a == b || Disk::place(a).is_some_and(|place| Disk::place(b) == Some(place));
    let is_free = |number| !taken.iter().any(|other| clash(whole(number), whole(*other)));
    vdevs.into_iter().find(|vdev| Disk::number_of(vdev).is_ok_and(is_free))
}
