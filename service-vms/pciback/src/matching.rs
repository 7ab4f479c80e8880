//! Chooses a device for each request. Trusts the requests and Xen's list.

use alloc::vec::Vec;

use host_plan::{DeviceMatch, DevicePlan, DeviceRequest};
use xen_abi::Sbdf;
use xen_abi::sys::xen_xoar_pci_device as Device;

use crate::fault::Fault;

/// The name that `assign_pci_class` has for a PCI base class.
pub fn kind(class: u8) -> Option<&'static str> {
    match class {
        1 => Some("storage"),
        2 => Some("network"),
        _ => None,
    }
}

/// The device of each request. Addresses are served first. A class then gets its first free device
/// in bus order: one that the VM can drive before any other, and then one that can be reset.
pub fn choose<'a>(plan: &DevicePlan, devices: &'a [Device]) -> Vec<Result<&'a Device, Fault>> {
    let mut free: Vec<_> = devices.iter().filter(|device| device.assigned == 0).collect();
    let mut order: Vec<_> = plan.requests.iter().enumerate().collect();
    order.sort_by_key(|(_, request)| matches!(request.device, DeviceMatch::Class(_)));

    let mut take = |request: &DeviceRequest| {
        let matching = free.iter().enumerate().filter(|(_, device)| match request.device {
            DeviceMatch::Address(sbdf) => device.sbdf == sbdf,
            DeviceMatch::Class(class) => device.class_code >> 16 == class.into(),
        });
        let best = matching.min_by_key(|(_, device)| {
            let undriven = check_driver(plan, request, device).is_err();
            (undriven, device.msi == 0, device.resettable == 0, device.sbdf)
        });
        let name = request.name.clone();
        let (index, _) = best.ok_or(match request.device {
            DeviceMatch::Address(sbdf) => Fault::Address(name, Sbdf(sbdf)),
            DeviceMatch::Class(class) => Fault::Class(name, kind(class).unwrap_or("matching")),
        })?;
        let device = free.remove(index);
        check_driver(plan, request, device).map(|()| device)
    };
    let mut chosen: Vec<_> = order.into_iter().map(|(at, request)| (at, take(request))).collect();
    chosen.sort_by_key(|(at, _)| *at);
    chosen.into_iter().map(|(_, device)| device).collect()
}

fn check_driver(plan: &DevicePlan, request: &DeviceRequest, device: &Device) -> Result<(), Fault> {
    let Some(own) = &request.drivers else { return Ok(()) };
    if plan.drivers_of(device).any(|driver| own.contains(driver)) {
        return Ok(());
    }
    let (name, address) = (request.name.clone(), Sbdf(device.sbdf));
    Err(match plan.drivers_of(device).next() {
        Some(driver) => Fault::DriverLeftOut(name, address, driver.clone()),
        None => Fault::NoDriver(name, address),
    })
}

#[cfg(test)]
mod tests {
    use host_plan::Driver;

    use super::*;

    const CHIPSET_SATA: u32 = 0x00fa;

    /// `drivers` are those of every VM. The NIC on bus 1 has none at all.
    fn choose_with(drivers: Option<&[&str]>, wanted: &[DeviceMatch]) -> Vec<Result<u32, Fault>> {
        let device = |sbdf, vendor, class_code, resettable| Device {
            sbdf,
            vendor,
            class_code,
            resettable,
            ..Default::default()
        };
        let devices = [
            device(0x300, 0x14e4, 0x020000, 1),
            device(CHIPSET_SATA, 0x8086, 0x010601, 0),
            device(0x100, 0x10ec, 0x020000, 1),
            device(0x200, 0x144d, 0x010802, 1),
        ];
        let drivers = drivers.map(|names| names.iter().map(|&name| name.into()).collect());
        let request = |&device| DeviceRequest {
            domid: 1,
            name: "vm".into(),
            device,
            drivers: drivers.clone(),
        };
        let ids = alloc::vec![[Some(0x14e4), None, None, None, Some(2), None, None]];
        let plan = DevicePlan {
            requests: wanted.iter().map(request).collect(),
            drivers: alloc::vec![Driver { name: "tg3".into(), ids }],
            ..Default::default()
        };
        choose(&plan, &devices).into_iter().map(|found| found.map(|device| device.sbdf)).collect()
    }

    #[test]
    fn classes_are_served_in_bus_order_and_resettable_devices_first() {
        let wanted = [2, 1, 2, 1].map(DeviceMatch::Class);
        assert_eq!(choose_with(None, &wanted), [0x100, 0x200, 0x300, CHIPSET_SATA].map(Ok));
    }

    #[test]
    fn a_class_leaves_a_device_that_a_later_request_names() {
        let wanted = [DeviceMatch::Class(2), DeviceMatch::Address(0x100)];
        assert_eq!(choose_with(None, &wanted), [Ok(0x300), Ok(0x100)]);
    }

    #[test]
    fn no_device_is_given_twice_or_made_up() {
        let absent = |sbdf| Err(Fault::Address("vm".into(), Sbdf(sbdf)));
        let wanted = [0x100, 0x100, 0x900].map(DeviceMatch::Address);
        assert_eq!(choose_with(None, &wanted), [Ok(0x100), absent(0x100), absent(0x900)]);
        let third = choose_with(None, &[DeviceMatch::Class(2); 3]).remove(2);
        assert_eq!(third, Err(Fault::Class("vm".into(), "network")));
    }

    #[test]
    fn a_class_gets_a_device_that_its_vm_can_drive_or_hears_why_not() {
        let no_driver = Err(Fault::NoDriver("vm".into(), Sbdf(0x100)));
        assert_eq!(
            choose_with(Some(&["tg3"]), &[DeviceMatch::Class(2); 2]),
            [Ok(0x300), no_driver]
        );
        let left_out = Err(Fault::DriverLeftOut("vm".into(), Sbdf(0x300), "tg3".into()));
        assert_eq!(choose_with(Some(&["igb"]), &[DeviceMatch::Address(0x300)]), [left_out]);
    }
}
