//! What a Toolstack tells a QemuVM, in the node [`MACHINE`] of that VM's XenStore home.
//!
//! It is a closed set of choices and never an option for QEMU, whose monitor would show the
//! Toolstack the guest's memory.

use serde::{Deserialize, Serialize};

pub const MACHINE: &str = "machine";
/// Of the guest's memory.
pub const VIDEO_MIB: u32 = 16;
pub const IDE_DRIVES: u8 = 4;
pub const SCSI_DRIVES: u8 = 7;
/// The node that says how many of the machine's vCPUs are plugged in, unless all are. The
/// Toolstack may raise it at any time.
pub const PLUGGED_VCPUS: &str = "vcpus";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub guest: u16,
    pub toolstack: u16,
    /// Without the video memory.
    pub ram_mib: u32,
    /// Where the guest's low memory ends at the latest.
    pub hole: u64,
    pub vcpus: u32,
    pub pc: Pc,
    pub drives: Vec<Drive>,
    pub nics: Vec<Nic>,
}

/// The choices in an HVM guest's config.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pc {
    pub boot: Vec<BootDevice>,
    pub vga: Vga,
    pub vnc: bool,
    pub serial: bool,
    pub tablet: bool,
    /// The device through which a guest finds its PV disks and vifs.
    pub platform_pci: bool,
}

impl Default for Pc {
    fn default() -> Self {
        let (boot, vga) = (vec![BootDevice::Disk, BootDevice::Cdrom], Vga::Cirrus);
        Self { boot, vga, vnc: true, serial: true, tablet: false, platform_pci: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BootDevice {
    Disk,
    Cdrom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vga {
    Cirrus,
    Stdvga,
    None,
}

/// The QemuVM has a drive's volume as [`Drive::vdev`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Drive {
    pub place: Place,
    pub cdrom: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// Below [`IDE_DRIVES`].
    Ide(u8),
    /// Below [`SCSI_DRIVES`].
    Scsi(u8),
}

impl Drive {
    pub fn vdev(self) -> String {
        let index = match self.place {
            Place::Ide(index) => index % IDE_DRIVES,
            Place::Scsi(index) => IDE_DRIVES + index % SCSI_DRIVES,
        };
        format!("xvd{}", char::from(b'a' + index))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Nic {
    /// Of the QemuVM's vif that carries its frames.
    pub devid: u32,
    pub mac: [u8; 6],
    pub model: NicModel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NicModel {
    #[default]
    Rtl8139,
    E1000,
    /// The guest has the PV vif alone.
    None,
}
