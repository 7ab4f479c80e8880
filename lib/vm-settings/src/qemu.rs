//! What a Toolstack tells a QemuVM in that VM's XenStore home: the [`Machine`] at its start, and
//! then one [`Request`] at a time.
//!
//! It is a closed set of choices and never an option for QEMU, whose monitor would show the
//! Toolstack the guest's memory.

use serde::{Deserialize, Serialize};

pub const MACHINE: &str = "machine";
/// Holds a [`Numbered`] [`Request`].
pub const REQUEST: &str = "request";
/// Holds a [`Numbered`] [`Answer`].
pub const ANSWER: &str = "answer";
/// The QemuVM's own name for the volume with a guest's UEFI variables. It comes after the drives.
pub const NVRAM_VDEV: &str = "xvdp";
/// The size of that volume, which is what `OVMF_VARS.fd` has.
pub const NVRAM_BYTES: u64 = 128 << 10;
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
    pub uefi: bool,
    /// Whether the drives of [`Place::Ide`] are on a SATA controller instead.
    pub ahci: bool,
    /// Xen's `HVMPV_*` flags.
    pub viridian: u32,
}

impl Default for Pc {
    fn default() -> Self {
        let (boot, vga) = (vec![BootDevice::Disk, BootDevice::Cdrom], Vga::Cirrus);
        let (tablet, uefi, ahci, viridian) = Default::default();
        Self {
            boot,
            vga,
            vnc: true,
            serial: true,
            tablet,
            platform_pci: true,
            uefi,
            ahci,
            viridian,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BootDevice {
    Disk,
    Cdrom,
    Network,
}

impl Pc {
    /// Returns `boot` in the letters that `xl` and QEMU share.
    pub fn boot_letters(&self) -> String {
        let letter = |device: &BootDevice| match device {
            BootDevice::Disk => 'c',
            BootDevice::Cdrom => 'd',
            BootDevice::Network => 'n',
        };
        self.boot.iter().map(letter).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vga {
    Cirrus,
    Stdvga,
    None,
}

/// The QemuVM has a drive's volume as [`Place::vdev`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Drive {
    pub place: Place,
    pub cdrom: bool,
    /// A CD drive may have no volume.
    pub empty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// Below [`IDE_DRIVES`].
    Ide(u8),
    /// Below [`SCSI_DRIVES`].
    Scsi(u8),
}

impl Place {
    pub fn vdev(self) -> String {
        let index = match self {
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

/// Each of these can be carried out twice with the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Takes the CD out of a drive, even if the guest has locked it, and closes its volume.
    Eject(Place),
    /// Waits until Linux has removed the volume that a drive had. Until then it would take a new
    /// frontend for the old one.
    AwaitRemoval(Place),
    /// Puts the drive's volume into it.
    Insert(Place),
    /// Tells Xen of each write to the guest's memory from now on, for a migration.
    LogWrites,
    /// Stops the devices of a guest that has suspended, and puts their state into its memory.
    Park,
    /// Waits until the devices of a guest that has arrived have that state. They stay stopped.
    AwaitLoad,
    /// Undoes the last three, and tells the network where the guest is.
    Continue,
}

/// The error is text from a VM that the guest may control.
pub type Answer = Result<(), String>;

/// An answer has the number of its request.
#[derive(Debug, Serialize, Deserialize)]
pub struct Numbered<T>(pub u64, pub T);
