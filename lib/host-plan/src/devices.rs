//! PCIBack's module: which VM is to get which PCI device, and which devices have a driver.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use xen_abi::DomId;
use xen_abi::sys::xen_xoar_pci_device as Device;

use crate::ArchiveError;

/// On the Bootstrapper's command line, and then on PCIBack's, it asks for the hardware report alone.
pub const REPORT: &str = "report";

/// Addresses are as in [`xen_abi::Sbdf`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DevicePlan {
    pub requests: Vec<DeviceRequest>,
    /// All that Xoar has, whether or not a VM's image holds them.
    pub drivers: Vec<Driver>,
    /// The devices that a VM may have although firmware reserves memory for them.
    pub allow_reserved_memory: Vec<u32>,
    /// The devices that may go to different VMs although the IOMMU cannot keep them apart.
    pub allow_shared_group: Vec<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceRequest {
    pub domid: DomId,
    pub name: String,
    pub device: DeviceMatch,
    /// Those in its image, if it is a NetBack or BlkBack on Xoar's Linux.
    pub drivers: Option<Vec<String>>,
}

/// Which PCI device a VM gets.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DeviceMatch {
    Address(u32),
    /// A PCI base class: 1 is storage, 2 is network.
    Class(u8),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Driver {
    pub name: String,
    pub ids: Vec<DeviceId>,
}

/// The vendor, the device, the subsystem's vendor, the subsystem, the base class, the subclass and
/// the interface. `None` matches any.
pub type DeviceId = [Option<u16>; 7];

impl DevicePlan {
    pub fn encode(&self) -> Vec<u8> {
        crate::plan::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, ArchiveError> {
        postcard::from_bytes(bytes).map_err(|_| ArchiveError::Damaged)
    }

    /// The names of the drivers that would take `device`.
    pub fn drivers_of(&self, device: &Device) -> impl Iterator<Item = &String> {
        let [_, class, subclass, interface] = device.class_code.to_be_bytes().map(u16::from);
        let Device { vendor, device, subsystem_vendor, subsystem, .. } = *device;
        let own = [vendor, device, subsystem_vendor, subsystem, class, subclass, interface];
        let matches = move |id: &DeviceId| {
            id.iter().zip(own).all(|(wanted, own)| wanted.is_none_or(|wanted| wanted == own))
        };
        let drivers = self.drivers.iter().filter(move |driver| driver.ids.iter().any(matches));
        drivers.map(|driver| &driver.name)
    }
}
