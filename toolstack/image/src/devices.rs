//! PCIBack's module: the devices that the host asks for, and the ids that Linux's drivers take.

use std::collections::BTreeMap;

use host_plan::{DeviceId, DeviceMatch, DevicePlan, DeviceRequest, Driver};
use xen_abi::Sbdf;
use xoar_config::{Device, Host};

use crate::file::read_text;
use crate::{Error, Image, Parts};

const VIRTIO_VENDOR: u16 = 0x1af4;
/// A virtio device's PCI id is this plus its type.
const VIRTIO_FIRST_DEVICE: u16 = 0x1040;
/// An older one has any id of these, and its type as its subsystem.
const VIRTIO_TRANSITIONAL: std::ops::RangeInclusive<u16> = 0x1000..=0x1009;

/// `images` are those of the host's service VMs, in order.
pub fn plan(host: &Host, images: &[Image], parts: &Parts) -> Result<DevicePlan, Error> {
    let requests = host.drivers().flat_map(|(_, vm)| {
        let (domid, image) = (host.domid(vm), &images[usize::from(host.domid(vm)) - 1]);
        let has_drivers = image.linux && vm.class.is_driver();
        vm.devices.iter().map(move |device| DeviceRequest {
            domid,
            name: vm.name.value.clone(),
            device: match device.value {
                Device::Address { domain, bus, slot, function } => {
                    DeviceMatch::Address(Sbdf::new(domain, bus, slot, function).0)
                }
                Device::Class(class) => DeviceMatch::Class(class as u8),
            },
            drivers: has_drivers.then(|| image.drivers.clone()),
        })
    });
    let aliases = read_text(&parts.path(&format!("{}/modules.alias", parts.all_modules()))?)?;
    let numbers = |addresses: &[Sbdf]| addresses.iter().map(|address| address.0).collect();
    Ok(DevicePlan {
        requests: requests.collect(),
        drivers: drivers(&aliases),
        allow_reserved_memory: numbers(&host.allow_reserved_memory),
        allow_shared_group: numbers(&host.allow_shared_group),
    })
}

/// Reads `modules.alias`.
fn drivers(aliases: &str) -> Vec<Driver> {
    let mut drivers = BTreeMap::<&str, Vec<DeviceId>>::new();
    for line in aliases.lines() {
        let ["alias", pattern, name] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let ids = match pattern.split_once(':') {
            // It takes every virtio device, and drives none.
            Some(("pci", _)) if name == "virtio_pci" => continue,
            Some(("pci", id)) => Vec::from_iter(DeviceId::try_from(fields(id))),
            Some(("virtio", id)) => {
                fields(id).into_iter().take(1).flatten().flat_map(virtio).collect()
            }
            _ => continue,
        };
        drivers.entry(name).or_default().extend(ids);
    }
    drivers.into_iter().map(|(name, ids)| Driver { name: name.into(), ids }).collect()
}

/// Lower-case letters name the fields of a pattern. Each is in upper-case hexadecimal, or is `*`.
fn fields(pattern: &str) -> Vec<Option<u16>> {
    let fields = pattern.split(char::is_lowercase).filter(|field| !field.is_empty());
    fields.map(|field| u16::from_str_radix(field.trim_end_matches('*'), 16).ok()).collect()
}

fn virtio(kind: u16) -> impl Iterator<Item = DeviceId> {
    let id =
        |device, subsystem| [Some(VIRTIO_VENDOR), Some(device), None, subsystem, None, None, None];
    let transitional = VIRTIO_TRANSITIONAL.map(move |device| id(device, Some(kind)));
    transitional.chain([id(VIRTIO_FIRST_DEVICE + kind, None)])
}

#[cfg(test)]
mod tests {
    use xen_abi::sys::xen_xoar_pci_device;

    use super::*;

    #[test]
    fn a_driver_is_found_by_ids_by_class_or_through_virtio() {
        let drivers = drivers(
            "# Aliases extracted from modules themselves.\n\
             alias pci:v00001AF4d*sv*sd*bc*sc*i* virtio_pci\n\
             alias virtio:d00000001v* virtio_net\n\
             alias pci:v*d*sv*sd*bc01sc08i02* nvme\n\
             alias pci:v00009005d0000028Fsv0000103Csd00000600bc*sc*i* smartpqi\n",
        );
        let plan = DevicePlan { drivers, ..Default::default() };
        let driver = |[vendor, device, subsystem_vendor, subsystem]: [u16; 4], class_code| {
            let found = xen_xoar_pci_device {
                vendor,
                device,
                subsystem_vendor,
                subsystem,
                class_code,
                ..Default::default()
            };
            plan.drivers_of(&found).cloned().collect::<String>()
        };
        assert_eq!(driver([0x144d, 0xa808, 0, 0], 0x010802), "nvme");
        assert_eq!(driver([0x9005, 0x028f, 0x103c, 0x0600], 0x010700), "smartpqi");
        assert_eq!(driver([0x9005, 0x028f, 0x103c, 0x0601], 0x010700), "");
        assert_eq!(driver([0x1af4, 0x1041, 0x1af4, 0x1100], 0x020000), "virtio_net");
        assert_eq!(driver([0x1af4, 0x1000, 0x1af4, 1], 0x020000), "virtio_net");
        assert_eq!(driver([0x1af4, 0x1048, 0x1af4, 0x1100], 0x010000), "");
    }
}
