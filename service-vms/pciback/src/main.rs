//! PCIBack: gives PCI devices to driver VMs, as its module says, and powers off.
//!
//! It trusts that module, which is from the host's image, and Xen's list of devices.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod fault;
mod matching;
mod report;

use alloc::vec::Vec;

use fault::Fault;
use host_plan::{ArchiveError, DevicePlan, DeviceRequest};
use nanos::{Boot, Errno, XEN, log};
use nanos_heap as _;
use xen_abi::Sbdf;
use xen_abi::sys::{self, xen_xoar_pci_device as Device};

nanos::entry!(run);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("xoar: cannot boot: {0}")]
    Module(#[from] ArchiveError),
    #[error("xoar: cannot boot: Xen does not list its PCI devices: {0}")]
    List(#[from] Errno),
}

fn run(boot: Boot) -> Result<(), Error> {
    let plan = DevicePlan::decode(boot.module)?;
    let mut devices = Vec::new();
    while let Some(device) = XEN.pci_device(devices.len() as u32)? {
        devices.push(device);
    }
    let report = || report::lines(&plan, &devices).iter().for_each(|line| log!("{line}"));
    if boot.command_line == host_plan::REPORT {
        report();
        return Ok(());
    }

    // A server takes minutes to restart, so one boot names every device that is at fault.
    let chosen = plan.requests.iter().zip(matching::choose(&plan, &devices));
    let faults: Vec<Fault> = chosen
        .filter_map(|(request, device)| device.and_then(|d| assign(&plan, request, d)).err())
        .collect();
    if !faults.is_empty() {
        report();
        faults.iter().for_each(|fault| log!("xoar: cannot boot: {fault}"));
        nanos::crash();
    }
    Ok(())
}

fn assign(plan: &DevicePlan, request: &DeviceRequest, device: &Device) -> Result<(), Fault> {
    let flag = |allowed: &[u32], flag| if allowed.contains(&device.sbdf) { flag } else { 0 };
    let flags = flag(&plan.allow_reserved_memory, sys::XOAR_PCI_reserved_memory)
        | flag(&plan.allow_shared_group, sys::XOAR_PCI_shared_group);
    let (name, device) = (&request.name, Sbdf(device.sbdf));
    XEN.pci_assign(request.domid, device, flags)
        .map_err(|errno| Fault::Refused(name.clone(), device, errno))?;
    log!("{name} has PCI device {device}");
    Ok(())
}
