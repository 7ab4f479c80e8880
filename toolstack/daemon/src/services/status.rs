//! Lists and describes service VMs. That needs no XenStore, which may be the VM that is held.

use xen_abi::{Class, Info, Policy, sys};
use xoar_api::{RestartPolicy, Rollbacks, Service};
use xoar_guests::domain::{self, is_called, mib};

use crate::error::{Error, Result};
use crate::vm::Vm;
use crate::xenstore;

fn policy(info: &Info) -> RestartPolicy {
    match info.policy() {
        Policy::None => RestartPolicy::None,
        Policy::Timer => RestartPolicy::Timer,
        Policy::Event => RestartPolicy::Event,
    }
}

/// Describes the service VMs, with the QemuVMs.
pub fn all(vm: &Vm) -> Result<Vec<Info>> {
    let mut domains = vm.all_domains()?;
    domains.retain(|info| {
        !matches!(info.class(), Class::Guest | Class::Private | Class::MoverOut | Class::MoverIn)
    });
    Ok(domains)
}

pub fn find(vm: &Vm, name: &str) -> Result<Info> {
    // Only a QemuVM takes a search through all domains.
    if let Some(info) = vm.service_domains()?.into_iter().find(|info| is_called(info, name)) {
        return Ok(info);
    }
    let all = all(vm)?;
    all.iter().copied().find(|info| is_called(info, name)).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(Info::name)).join(", ");
        Error::NoSuchService { name: name.into(), known }
    })
}

pub fn describe(vm: &Vm, info: &Info) -> Service {
    let name_of = |&domid| {
        vm.xen().info(domid).map_or_else(|_| format!("{domid}"), |info| info.name().into())
    };
    let restarts = &info.restarts;
    Service {
        name: info.name().into(),
        domid: info.domid,
        serial: info.serial,
        class: info.class().name().into(),
        memory_mib: mib(info.identity.memory_pages.into()),
        vcpus: info.vcpus,
        state: domain::state(info),
        cpu_ns: info.cpu_ns,
        version: info.version().into(),
        image_hash: hex::encode(info.identity.image_hash),
        policy: policy(info),
        policy_ms: info.identity.policy_ms,
        has_snapshot: info.is(sys::XOAR_STATE_snapshot),
        restarts: restarts.count,
        rollbacks: Rollbacks {
            crashes: restarts.crashes,
            last_cause: info.last_cause().name().into(),
            last_downtime_ns: restarts.last_ns,
            total_downtime_ns: restarts.total_ns,
            last_pages: restarts.last_pages,
            pages_restored: restarts.pages_restored,
            retained_pages: restarts.retained_pages,
            reserved_pages: restarts.reserved_pages,
        },
        requests: None,
        constraint_group: info.group().map(String::from),
        linked_guests: info.linked_guests,
        delegated_to: info.delegates().iter().map(name_of).collect(),
        devices: info.devices().map(|device| device.to_string()).collect(),
    }
}

pub fn list(vm: &Vm) -> Result<Vec<Service>> {
    Ok(all(vm)?.iter().map(|info| describe(vm, info)).collect())
}

pub fn get(vm: &Vm, name: &str) -> Result<Service> {
    let info = find(vm, name)?;
    let mut service = describe(vm, &info);
    if info.class() == Class::XenstoreLogic && vm.has_host_controls() && !vm.is_store_held()? {
        service.requests = xenstore::total(vm, "requests")?;
    }
    Ok(service)
}
