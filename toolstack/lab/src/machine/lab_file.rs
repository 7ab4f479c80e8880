//! `lab.json`, in which a host's folder asks for other devices than the usual ones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, ensure};
use serde::Deserialize;
use xoar_config::Class;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LabFile {
    pub iommu: bool,
    pub iommu_vendor: IommuVendor,
    pub memory_mib: u32,
    /// By driver VM.
    pub devices: BTreeMap<String, Model>,
    pub extra_devices: Vec<Model>,
    /// The driver VMs whose devices have no root port.
    pub root_bus: Vec<String>,
    /// The driver VMs whose devices share a switch that has no ACS.
    pub switch: Vec<String>,
    /// Firmware that the BIOS runs before it boots. The path starts from the host's folder.
    pub option_rom: Option<PathBuf>,
    /// For disks that do not exist yet.
    pub disk_mib: u32,
    /// By BlkBack.
    pub disks: BTreeMap<String, DiskOptions>,
    /// In a lab of two hosts, every NetBack is on the first one's network.
    pub one_network: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IommuVendor {
    Intel,
    Amd,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DiskOptions {
    /// The disk loses unflushed writes when its controller is reset or the power is cut.
    pub volatile_cache: bool,
    pub sector_bytes: u64,
    /// The controller has a second disk, which Linux finds first.
    pub spare: bool,
    /// The controller has a BAR of this size, which its driver does not use.
    pub bar_gib: Option<u16>,
}

impl Default for DiskOptions {
    fn default() -> Self {
        Self { volatile_cache: false, sector_bytes: 512, spare: false, bar_gib: None }
    }
}

impl DiskOptions {
    pub fn check(&self, model: Model) -> Result<()> {
        let Self { sector_bytes, spare, bar_gib, .. } = *self;
        ensure!([512, 4096].contains(&sector_bytes), "sector_bytes is 512 or 4096");
        ensure!(
            sector_bytes == 512 || model != Model::Ahci,
            "QEMU's SATA disks have sectors of 512 bytes"
        );
        ensure!(!spare || model != Model::VirtioBlk, "a virtio-blk device has no room for a spare");
        ensure!(
            bar_gib.is_none_or(|gib| model == Model::Nvme && gib.is_power_of_two() && gib <= 256),
            "bar_gib is for nvme, and is a power of two up to 256"
        );
        Ok(())
    }
}

impl LabFile {
    /// A host needs none.
    pub fn read(path: &Path) -> Result<Self> {
        match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            text => Ok(serde_json::from_str(text?.trim_start_matches('\u{feff}'))?),
        }
    }
}

impl Default for LabFile {
    fn default() -> Self {
        Self {
            iommu: true,
            iommu_vendor: IommuVendor::Intel,
            memory_mib: 6 << 10,
            devices: BTreeMap::new(),
            extra_devices: Vec::new(),
            root_bus: Vec::new(),
            switch: Vec::new(),
            option_rom: None,
            disk_mib: 16 << 10,
            disks: BTreeMap::new(),
            one_network: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Model {
    VirtioNet,
    E1000e,
    Nvme,
    VirtioBlk,
    VirtioScsi,
    Ahci,
    Megaraid,
    /// QEMU's teaching device, which does DMA to any address that it is given.
    Edu,
    /// An empty slot.
    None,
}

impl Model {
    /// The class of VM that has a driver for it.
    pub fn driver(self) -> Option<Class> {
        match self {
            Self::VirtioNet | Self::E1000e => Some(Class::NetBack),
            Self::Nvme | Self::VirtioBlk | Self::VirtioScsi | Self::Ahci | Self::Megaraid => {
                Some(Class::BlkBack)
            }
            Self::Edu | Self::None => None,
        }
    }
}
