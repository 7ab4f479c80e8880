//! Chooses a device for each request. Trusts the requests and Xen's list.

use alloc::string::String;
use alloc::vec::Vec;

use host_plan::{DeviceMatch, DeviceRequest};
use xen_abi::Sbdf;
use xen_abi::sys::xen_xoar_pci_device as Device;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(
        "{0} is to have PCI device {1}, which this machine lacks or has given away; correct its assign_pci_device"
    )]
    Address(String, Sbdf),
    #[error(
        "{0} needs a {1} controller, and this machine has no free one; add one or remove that VM"
    )]
    Class(String, &'static str),
}

/// The device of each request. Addresses are served first. A class then gets its first free
/// device in bus order, and one that can be reset before one that cannot.
pub fn choose(requests: &[DeviceRequest], devices: &[Device]) -> Result<Vec<Sbdf>, Error> {
    let mut free: Vec<_> = devices.iter().filter(|device| device.assigned == 0).collect();
    free.sort_by_key(|device| (device.resettable == 0, device.sbdf));
    let mut order: Vec<_> = requests.iter().enumerate().collect();
    order.sort_by_key(|(_, request)| matches!(request.device, DeviceMatch::Class(_)));

    let mut chosen = alloc::vec![Sbdf(0); requests.len()];
    for (index, request) in order {
        let found = free.iter().position(|device| match request.device {
            DeviceMatch::Address(sbdf) => device.sbdf == sbdf,
            DeviceMatch::Class(class) => device.class_code >> 16 == class.into(),
        });
        let name = request.name.clone();
        let found = found.ok_or(match request.device {
            DeviceMatch::Address(sbdf) => Error::Address(name, Sbdf(sbdf)),
            DeviceMatch::Class(1) => Error::Class(name, "storage"),
            DeviceMatch::Class(2) => Error::Class(name, "network"),
            DeviceMatch::Class(_) => Error::Class(name, "matching"),
        })?;
        chosen[index] = Sbdf(free.remove(found).sbdf);
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHIPSET_SATA: u32 = 0x00fa;

    fn choose_for(wanted: &[DeviceMatch]) -> Result<Vec<u32>, Error> {
        let device = |sbdf, class_code, resettable| Device {
            sbdf,
            class_code,
            resettable,
            ..Default::default()
        };
        let devices = [
            device(0x300, 0x020000, 1),
            device(CHIPSET_SATA, 0x010601, 0),
            device(0x100, 0x020000, 1),
            device(0x200, 0x010802, 1),
        ];
        let request = |&device| DeviceRequest { domid: 1, name: "vm".into(), device };
        let requests: Vec<_> = wanted.iter().map(request).collect();
        Ok(choose(&requests, &devices)?.iter().map(|device| device.0).collect())
    }

    #[test]
    fn classes_are_served_in_bus_order_and_resettable_devices_first() {
        let wanted = [2, 1, 2, 1].map(DeviceMatch::Class);
        assert_eq!(choose_for(&wanted).unwrap(), [0x100, 0x200, 0x300, CHIPSET_SATA]);
    }

    #[test]
    fn a_class_leaves_a_device_that_a_later_request_names() {
        let wanted = [DeviceMatch::Class(2), DeviceMatch::Address(0x100)];
        assert_eq!(choose_for(&wanted).unwrap(), [0x300, 0x100]);
    }

    #[test]
    fn no_device_is_given_twice_or_made_up() {
        let address = |sbdf| Err(Error::Address("vm".into(), Sbdf(sbdf)));
        assert_eq!(choose_for(&[DeviceMatch::Address(0x100); 2]), address(0x100));
        assert_eq!(choose_for(&[DeviceMatch::Address(0x900)]), address(0x900));
        assert_eq!(
            choose_for(&[DeviceMatch::Class(2); 3]),
            Err(Error::Class("vm".into(), "network"))
        );
    }
}
