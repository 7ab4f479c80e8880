//! PCIBack: gives PCI devices to driver VMs, as its module says, and powers off.
//!
//! It trusts the Bootstrapper, which wrote the module, and Xen's list of devices.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod matching;

use alloc::string::String;
use alloc::vec::Vec;

use host_plan::{ArchiveError, DeviceRequests};
use nanos::{Boot, Errno, XEN, log};
use nanos_heap as _;
use xen_abi::Sbdf;

nanos::entry!(run);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Module(#[from] ArchiveError),
    #[error("Xen does not list its PCI devices: {0}")]
    List(#[from] Errno),
    #[error(transparent)]
    Match(#[from] matching::Error),
    #[error("{name} cannot have PCI device {device}: {}", Refusal(*.errno))]
    Assign { name: String, device: Sbdf, errno: Errno },
}

struct Refusal(Errno);

impl core::fmt::Display for Refusal {
    fn fmt(&self, f: &mut core::fmt::Formatter) -> core::fmt::Result {
        f.write_str(match self.0 {
            Errno::EOPNOTSUPP => "it has neither MSI nor MSI-X; use another device",
            Errno::EADDRINUSE => "a BAR shares a page with another device or lies in the VM's memory; use another slot or less memory",
            Errno::ENOTTY => "it cannot be reset; remove the VM's restart_policy or use another slot",
            errno => return errno.fmt(f),
        })
    }
}

fn run(boot: Boot) {
    if let Err(error) = assign(boot.module) {
        log!("xoar: cannot boot: {error}");
        nanos::crash();
    }
}

fn assign(module: &[u8]) -> Result<(), Error> {
    let DeviceRequests(requests) = DeviceRequests::decode(module)?;
    let mut devices = Vec::new();
    while let Some(device) = XEN.pci_device(devices.len() as u32)? {
        devices.push(device);
    }
    for (request, device) in requests.iter().zip(matching::choose(&requests, &devices)?) {
        let name = &request.name;
        XEN.pci_assign(request.domid, device).map_err(|errno| Error::Assign {
            name: name.clone(),
            device,
            errno,
        })?;
        log!("{name} has PCI device {device}");
    }
    Ok(())
}
