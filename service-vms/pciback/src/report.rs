//! The hardware report: what an operator needs to write a host's folder, for 80 columns.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use host_plan::DevicePlan;
use xen_abi::Sbdf;
use xen_abi::sys::xen_xoar_pci_device as Device;

use crate::matching::kind;

/// Groups are numbered from 1, in the order of their first devices.
pub fn lines(plan: &DevicePlan, devices: &[Device]) -> Vec<String> {
    let row = |[address, kind, id, group, driver, notes]: [&str; 6]| {
        format!("{address:13}{kind:8}{id:10}{group:6}{driver:13}{notes}").trim_end().into()
    };
    let mut lines = vec![
        "The NICs and disk controllers of this machine:".into(),
        row(["Address", "Class", "Id", "Group", "Driver", "Notes"]),
    ];
    let (mut groups, mut example) = (Vec::new(), None);
    for device in devices {
        let Some(kind) = kind((device.class_code >> 16) as u8) else { continue };
        let group = groups.iter().position(|group| *group == device.group).unwrap_or_else(|| {
            groups.push(device.group);
            groups.len() - 1
        });
        let notes = [
            (device.msi == 0, "no MSI"),
            (device.resettable == 0, "no reset"),
            (device.reserved_memory != 0, "reserved memory"),
        ];
        let notes: Vec<_> = notes.iter().filter(|note| note.0).map(|note| note.1).collect();
        lines.push(row([
            &format!("{}", Sbdf(device.sbdf)),
            kind,
            &format!("{:04x}:{:04x}", device.vendor, device.device),
            &format!("{}", group + 1),
            plan.drivers_of(device).next().map_or("none", String::as_str),
            &notes.join(", "),
        ]));
        example = Some(Sbdf(device.sbdf));
    }
    if let Some(address) = example {
        let [_, _, bus, devfn] = address.0.to_be_bytes();
        let (domain, slot, function) = (address.0 >> 16, devfn >> 3, devfn & 7);
        lines.push("Each driver VM needs a device from an IOMMU group of its own.".into());
        lines.push(format!(
            "{address} is assign_pci_device({domain}, {bus:#04x}, {slot:#04x}, {function})."
        ));
    }
    lines
}
