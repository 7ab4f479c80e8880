//! A guest's config, and whether a host can run it.

mod boot;
mod clock;
mod cloud;
mod cpus;
mod manifests;
mod pc;
mod private;
mod pygrub;
mod reader;
mod shares;
mod spares;
pub mod transaction;
mod viridian;

use domain_builder::MAX_COMMAND_LINE;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vm_settings::qemu::Pc;
use xen_abi::sys::XOAR_NAME_SIZE;

use crate::vdev::MAX_VDEV;
use crate::{Disk, Format, Refusal, Vif, quoted};
pub use clock::Clock;
pub use cloud::{Cloud, Secrets, StaticIp};
pub(crate) use cloud::{SECRET_KEYS, is_key, is_text, keys_in};
pub use cpus::{Affinity, CpuSet};
pub use manifests::{GATE_PREFIX, GateNetwork, allow_entries, read_rule, rule_refusal};
pub use private::{Application, MAX_PRIVATE, PRIVATE_PREFIX, PRIVATE_ROLE, split_private_name};
pub use pygrub::Pygrub;
pub use shares::Schedule;
pub use spares::{SPARE_PREFIX, Spares};
use transaction::{Member, Transaction};

/// GRUB's settings travel as a command line, and must leave room for the names of all disks.
const MAX_GRUB_SCRIPT: usize = MAX_COMMAND_LINE - MAX_DEVICES * (MAX_VDEV + "xen/ ".len());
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
    /// These two first keep a capture of the guest.
    CoredumpDestroy,
    CoredumpRestart,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guest {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: GuestType,
    pub memory_mib: Option<u32>,
    pub max_memory_mib: Option<u32>,
    pub vcpus: Option<u32>,
    pub max_vcpus: Option<u32>,
    pub schedule: Schedule,
    /// A path as written; `volumes::names_for` says which volume it means.
    pub kernel: Option<String>,
    pub ramdisk: Option<String>,
    /// `cmdline`, or else `root` and `extra` joined. GRUB adds it to that of its menu.
    pub cmdline: Option<String>,
    /// GRUB boots the kernel on the guest's own disk.
    pub bootloader: bool,
    pub pygrub: Pygrub,
    /// An HVM guest has one, and no other.
    pub pc: Option<Pc>,
    /// The volume for UEFI's variables, if the config names one.
    pub nvram: Option<String>,
    pub uuid: Option<Uuid>,
    pub clock: Clock,
    /// What the guest's cloud-init is told.
    pub cloud: Option<Cloud>,
    pub disks: Vec<Disk>,
    pub vifs: Vec<Vif>,
    /// What its Gate is told of the network, in place of asking DHCP.
    pub gate: GateNetwork,
    pub spares: Spares,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub private: Vec<Application>,
    pub on_poweroff: Action,
    pub on_reboot: Action,
    pub on_watchdog: Action,
    pub on_crash: Action,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<Transaction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<Member>,
    /// What the file asks for and Xoar does not do.
    pub unsupported: Vec<Refusal>,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            name: String::new(),
            kind: GuestType::default(),
            memory_mib: None,
            max_memory_mib: None,
            vcpus: None,
            max_vcpus: None,
            schedule: Schedule::default(),
            kernel: None,
            ramdisk: None,
            cmdline: None,
            bootloader: false,
            pygrub: Pygrub::default(),
            pc: None,
            nvram: None,
            uuid: None,
            clock: Clock::default(),
            cloud: None,
            disks: Vec::new(),
            vifs: Vec::new(),
            gate: GateNetwork::default(),
            spares: Spares::default(),
            private: Vec::new(),
            on_poweroff: Action::Destroy,
            on_reboot: Action::Restart,
            on_watchdog: Action::Destroy,
            on_crash: Action::Destroy,
            transaction: None,
            member: None,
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
    /// The settings of its GRUB, which searches the disks with those vdevs in that order.
    pub fn grub_script<'a>(&self, vdevs: impl IntoIterator<Item = &'a str>) -> String {
        let Pygrub { kernel, ramdisk, entry } = &self.pygrub;
        let [kernel, ramdisk, entry] = [kernel, ramdisk, entry].map(Option::as_deref);
        let arguments = self.cmdline.as_deref().unwrap_or_default();
        let settings = guest_grub::Settings { kernel, ramdisk, entry, arguments };
        settings.script(vdevs.into_iter().map(guest_grub::device))
    }

    /// Returns the keys and values that read as its PC, its UUID, its clock, its `cloud`, its
    /// transaction and its private applications.
    pub fn machine_settings(&self) -> Vec<(&'static str, String)> {
        let mut settings = Vec::from_iter(self.pc.iter().flat_map(pc::settings));
        settings.extend(self.nvram.as_ref().map(|path| ("nvram", quoted(path))));
        settings.extend(self.uuid.map(|uuid| ("uuid", format!("\"{uuid}\""))));
        settings.extend(self.clock.settings());
        settings.extend(self.gate.setting());
        settings.extend(self.cloud.iter().flat_map(Cloud::settings));
        settings.extend(self.transaction.iter().flat_map(Transaction::settings));
        settings.extend((!self.private.is_empty()).then(|| ("private", self.private_setting())));
        settings
    }

    /// Returns the path of the volume that holds its UEFI variables, unless it has a BIOS.
    pub fn nvram(&self) -> Option<String> {
        let has_uefi = self.pc.as_ref().is_some_and(|pc| pc.uefi);
        has_uefi.then(|| self.nvram.clone().unwrap_or_else(|| format!("{}.nvram", self.name)))
    }

    /// Returns the paths of its volumes that are no disks, each with its key.
    pub fn other_volumes(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let (kernel, ramdisk) = (self.kernel.clone(), self.ramdisk.clone());
        let paths = [("kernel", kernel), ("ramdisk", ramdisk), ("nvram", self.nvram())];
        let mut private = self.private.clone();
        let private = private.iter_mut().flat_map(Application::volumes);
        let private = Vec::from_iter(private.map(|path| (PRIVATE_ROLE, std::mem::take(path))));
        paths.into_iter().filter_map(|(key, path)| Some((key, path?))).chain(private)
    }

    /// Whether a host can run this, wherever it came from.
    pub fn runnable(&self) -> Result<(), Refusal> {
        self.check_own_name()?;
        self.unsupported.first().cloned().map_or(Ok(()), Err)?;
        self.check_limits()?;
        self.check_shares()?;
        self.check_transaction()?;
        self.check_private()?;
        self.cloud.as_ref().map_or(Ok(()), |cloud| cloud.check_against(&self.vifs))?;
        for (index, disk) in self.disks.iter().enumerate() {
            disk.runnable()?;
            clash(&self.disks[..index], disk).map_or(Ok(()), |(_, refusal)| Err(refusal))?;
        }
        self.vifs.iter().try_for_each(Vif::runnable)?;
        self.check_manifests(self.vifs.iter().map(|vif| vif.manifest.as_ref()))?;
        self.check_sharing()
    }

    /// Whether this kind of guest can have its name.
    pub fn check_own_name(&self) -> Result<(), Refusal> {
        let longest = XOAR_NAME_SIZE as usize - 1 - QEMU_PREFIX.len();
        check_name(&self.name)?;
        if self.kind == GuestType::Hvm && self.name.len() > longest {
            let help = format!("use {longest} bytes");
            return Err(Refusal::new("the name is too long for an HVM guest", help));
        }
        self.check_private_names()
    }

    /// Refuses what a host would, once it had two of the guest's own devices side by side.
    fn check_sharing(&self) -> Result<(), Refusal> {
        for (index, disk) in self.disks.iter().enumerate() {
            let shares = |other: &&Disk| {
                (&other.target, &other.backend) == (&disk.target, &disk.backend)
                    && (other.writable || disk.writable)
            };
            if let Some(other) = self.disks[..index].iter().find(shares) {
                let message =
                    format!("{} and {} are both `{}`", other.vdev, disk.vdev, disk.target);
                return Err(Refusal::new(message, "only read-only disks can share a volume"));
            }
        }
        for (index, vif) in self.vifs.iter().enumerate() {
            let shares = |other: &Vif| {
                (other.mac, &other.bridge, &other.backend) == (vif.mac, &vif.bridge, &vif.backend)
            };
            if let Some(mac) = vif.mac.filter(|_| self.vifs[..index].iter().any(shares)) {
                let message = format!("two vifs on one bridge are {mac}");
                return Err(Refusal::new(message, "give each its own mac, or none"));
            }
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<(), Refusal> {
        let cmdline = self.cmdline.as_deref().unwrap_or_default();
        let hvm = self.kind == GuestType::Hvm;
        let longest = if self.kind == GuestType::Pv { MAX_PV_CMDLINE } else { MAX_COMMAND_LINE };
        let (message, help) = if self.kernel.is_none() && !self.bootloader && !hvm {
            ("`kernel` is not set", "name a volume with a kernel, or set bootloader".into())
        } else if self.bootloader && self.disks.iter().all(|disk| disk.format == Format::Empty) {
            ("GRUB has no disk to boot from", "add one to `disk`, or name a kernel".into())
        } else if self.bootloader && self.grub_script([]).len() > MAX_GRUB_SCRIPT {
            ("the command line does not fit", "move some of it into the guest's menu".into())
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
