//! The service VM that a NetBack's `nic_vm` entry stands for. It has no file of its own.

use crate::service::MAX_MEMORY_MIB;
use crate::{Class, Diagnostic, Service, spec};

/// What Linux and one NIC's driver take, and what each worker's pipes and queues add.
const BASE_MIB: u32 = 32;
const WORKER_MIB: u32 = 4;

pub fn name(netback: &str) -> String {
    format!("{netback}-nic")
}

/// Makes a NetBack's NIC VM, if it has one, and moves its devices and drivers there.
pub fn split_off(netback: &mut Service) -> Result<Option<Service>, Diagnostic> {
    let Some(entry) = netback.nic_vm.clone() else { return Ok(None) };
    let (span, name) = (&entry.span, name(&netback.name));
    if netback.devices.is_empty() {
        let help = "add assign_pci_class(\"network\"), or remove the line";
        return Err(span.error(format!("`{}` has no NIC for a NIC VM", *netback.name), help));
    }
    // Xen must take the NIC VM's pages back from NetBack before it can restore them.
    if netback.restart.is_none() {
        let help = format!("give `{}` a restart_policy", *netback.name);
        return Err(span.error("a NIC VM is restarted, so its NetBack must be too", help));
    }
    if spec::check_service_name(&name).is_err() {
        let message = format!("`{name}` is too long for the name of this NIC VM");
        return Err(span.error(message, "shorten the NetBack's name").against(&netback.name.span));
    }
    let memory_mib = entry.memory_mib.unwrap_or(BASE_MIB + WORKER_MIB * netback.vcpus);
    if !(1..=MAX_MEMORY_MIB).contains(&memory_mib) {
        let message = format!("a service VM has 1 to {MAX_MEMORY_MIB} MiB");
        return Err(span.error(message, "memory is in MiB"));
    }
    Ok(Some(Service {
        name: span.holds(name),
        class: Class::Nic,
        image: span.holds(Class::Nic.name().into()),
        ramdisk: None,
        version: env!("CARGO_PKG_VERSION").into(),
        memory_mib: span.holds(memory_mib),
        drivers: std::mem::take(&mut netback.drivers),
        devices: std::mem::take(&mut netback.devices),
        permits: Vec::new(),
        clients: Vec::new(),
        restart: Some(span.holds(entry.restart)),
        nic_vm: None,
        bridges: Vec::new(),
        ..netback.clone()
    }))
}
