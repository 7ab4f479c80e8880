//! A guest's config, and whether a host can run it.

mod boot;
mod pc;
mod reader;

use serde::{Deserialize, Serialize};
use vm_settings::qemu::Pc;
use xen_abi::sys::XOAR_NAME_SIZE;

use crate::{Disk, Refusal, Vif};

/// As in `xl`.
const DEFAULT_MEMORY_MIB: u32 = 32;
const MAX_CMDLINE: usize = 2047;
/// What Xen's start-of-day page holds.
const MAX_PV_CMDLINE: usize = 1023;
/// A QemuVM has its guest's name behind this, which no guest's name can start with.
pub const QEMU_PREFIX: &str = "qemu/";
/// The most disks of one guest, and the most vifs.
pub const MAX_DEVICES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestType {
    #[default]
    Pv,
    Pvh,
    Hvm,
}

/// What follows a guest's shutdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Destroy,
    Restart,
    Preserve,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guest {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: GuestType,
    pub memory_mib: Option<u32>,
    pub vcpus: Option<u32>,
    /// A path as written; `volumes::names_for` says which volume it means.
    pub kernel: Option<String>,
    pub ramdisk: Option<String>,
    /// `cmdline`, or else `root` and `extra` joined.
    pub cmdline: Option<String>,
    /// GRUB boots the kernel on the guest's own disk.
    pub bootloader: bool,
    /// An HVM guest has one, and no other.
    pub pc: Option<Pc>,
    pub disks: Vec<Disk>,
    pub vifs: Vec<Vif>,
    pub on_poweroff: Action,
    pub on_reboot: Action,
    pub on_watchdog: Action,
    pub on_crash: Action,
    /// What the file asks for and Xoar does not do.
    pub unsupported: Vec<Refusal>,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            name: String::new(),
            kind: GuestType::default(),
            memory_mib: None,
            vcpus: None,
            kernel: None,
            ramdisk: None,
            cmdline: None,
            bootloader: false,
            pc: None,
            disks: Vec::new(),
            vifs: Vec::new(),
            on_poweroff: Action::Destroy,
            on_reboot: Action::Restart,
            on_watchdog: Action::Destroy,
            on_crash: Action::Destroy,
            unsupported: Vec::new(),
        }
    }
}

/// Checks a guest's name.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    let longest = XOAR_NAME_SIZE as usize - 1;
    let help = if name.is_empty() || name.len() > longest {
        format!("use 1 to {longest} bytes")
    } else if name.bytes().all(|b| b.is_ascii_digit()) {
        "it would be taken for a domain id; add a letter".into()
    } else if name.starts_with('-') || name.bytes().all(|b| b == b'.') {
        "it would be taken for an option or a folder; start with a letter".into()
    } else if name.contains(|c: char| c.is_whitespace() || c.is_control() || c == '/') {
        "leave out spaces, slashes and control characters".into()
    } else {
        return Ok(());
    };
    Err(Refusal::new(format!("`{name}` cannot be a guest's name"), help))
}

impl Guest {
    pub fn memory(&self) -> u32 {
        self.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB)
    }

    pub fn vcpu_count(&self) -> u32 {
        self.vcpus.unwrap_or(1)
    }

    /// Whether a host can run this, wherever it came from.
    pub fn runnable(&self) -> Result<(), Refusal> {
        check_name(&self.name)?;
        self.unsupported.first().cloned().map_or(Ok(()), Err)?;
        self.check_limits()?;
        for (index, disk) in self.disks.iter().enumerate() {
            disk.runnable()?;
            clash(&self.disks[..index], disk).map_or(Ok(()), |(_, refusal)| Err(refusal))?;
        }
        self.vifs.iter().try_for_each(Vif::runnable)
    }

    fn check_limits(&self) -> Result<(), Refusal> {
        let cmdline = self.cmdline.as_deref().unwrap_or_default();
        let hvm = self.kind == GuestType::Hvm;
        let longest = if self.kind == GuestType::Pv { MAX_PV_CMDLINE } else { MAX_CMDLINE };
        let longest_hvm_name = XOAR_NAME_SIZE as usize - 1 - QEMU_PREFIX.len();
        let (message, help) = if self.kernel.is_none() && !self.bootloader && !hvm {
            ("`kernel` is not set", "name a volume with a kernel, or set bootloader".into())
        } else if hvm && self.name.len() > longest_hvm_name {
            ("the name is too long for an HVM guest", format!("use {longest_hvm_name} bytes"))
        } else if self.memory() == 0 || self.vcpu_count() == 0 {
            ("`memory` or `vcpus` is 0", "give 1 or more".into())
        } else if cmdline.len() > longest || cmdline.contains('\0') {
            ("the command line does not fit", format!("use at most {longest} bytes, no NUL"))
        } else if self.disks.len().max(self.vifs.len()) > MAX_DEVICES {
            ("too many devices", format!("use at most {MAX_DEVICES} disks and {MAX_DEVICES} vifs"))
        } else {
            return Ok(());
        };
        Err(Refusal::new(message, help))
    }
}

/// The earlier disk that has the same device number as `disk`.
fn clash(earlier: &[Disk], disk: &Disk) -> Option<(usize, Refusal)> {
    // Linux calls hda xvda.
    let place = |disk: &Disk| disk.number().map(|number| Disk::place(number).ok_or(number));
    let index = earlier.iter().position(|other| place(other) == place(disk))?;
    let message = format!("two disks are {}", disk.vdev);
    Some((index, Refusal::new(message, "give each disk its own vdev")))
}
