//! Restarts, holds and releases service VMs. Holding and releasing need no XenStore, which may be
//! the VM that is held.

use std::sync::Arc;

use xen_abi::{Class, Errno, Info, Policy, sys};
use xenstore_client::{path::home, xenbus::READY};
use xoar_api::{Service, ServiceAction};
use xoar_guests::store::read_foreign;
use xoar_guests::{Guests, PATIENCE};

use super::status::describe;
use crate::error::{Error, Result};
use crate::vm::Vm;

pub fn act(vm: &Vm, info: &Info, action: ServiceAction) -> Result<Service> {
    let done = match action {
        ServiceAction::Restart => {
            require_no_hold_ends(vm, info)?;
            vm.xen().rollback(info.domid)
        }
        ServiceAction::Hold => vm.xen().hold(info.domid),
        ServiceAction::Release => vm.xen().release(info.domid),
    };
    done.map_err(|errno| explain(errno, info))?;
    if action == ServiceAction::Restart && info.class().is_driver() && !vm.is_store_held()? {
        wait_until_serving(vm, info)?;
    }
    Ok(describe(vm, &vm.xen().info(info.domid)?))
}

/// Checks that this Toolstack can restart itself, and returns what does so.
pub fn begin_own_restart(
    vm: &Arc<Vm>,
    guests: &Guests,
    info: &Info,
) -> Result<impl FnOnce() + use<>> {
    guests.require_open()?;
    if !info.is(sys::XOAR_STATE_snapshot) {
        return Err(explain(Errno::ENOENT, info));
    }
    require_no_hold_ends(vm, info)?;
    let vm = vm.clone();
    Ok(move || {
        if let Err(errno) = vm.xen().rollback(vm.id()) {
            linux_agent::log!("Xen did not restart this Toolstack: {errno}");
        }
    })
}

/// A Toolstack's rollback takes the backends of its own devices with it, even a held one. Xen
/// spares only a backend that a tenant shares, and only if the tenant restarts itself. A NIC VM's
/// takes its NetBack.
fn require_no_hold_ends(vm: &Vm, restarted: &Info) -> Result<()> {
    let is_tenant_itself = restarted.domid == vm.id() && !vm.has_host_controls();
    let is_at_risk = |backend: &Info| {
        matches!(backend.class(), Class::NetBack | Class::BlkBack)
            && backend.is(sys::XOAR_STATE_held)
            && !(is_tenant_itself && backend.delegates().len() > 1)
    };
    let borrowers = match restarted.class() {
        Class::Nic => Vec::from_iter(vm.services().all().iter().map(|it| it.domain.id)),
        _ => restarted.links().into(),
    };
    let mut linked = (borrowers.into_iter().filter_map(|domid| vm.xen().info(domid).ok()))
        .filter(|it| restarted.class() != Class::Nic || it.links().contains(&restarted.domid));
    linked.find(is_at_risk).map_or(Ok(()), |held| Err(Error::HeldAtRestart(held.name().into())))
}

/// Says why Xen would not act on a service VM.
pub fn explain(errno: Errno, info: &Info) -> Error {
    let name = info.name().into();
    match errno {
        Errno::ESRCH | Errno::EPERM | Errno::EACCES => Error::NotItsManager(name),
        Errno::ENOENT if info.policy() == Policy::None => Error::NoRestartPolicy(name),
        Errno::ENOENT => Error::NoSnapshotYet(name),
        Errno::EBUSY if info.is(sys::XOAR_STATE_held) => Error::Held(name),
        Errno::EBUSY => Error::Restarting(name),
        _ => Error::from(errno).about(name),
    }
}

/// Waits until a driver VM has announced a higher restart count than the one in `before`.
fn wait_until_serving(vm: &Vm, before: &Info) -> Result<()> {
    let path = format!("{}/{READY}", home(before.domid));
    let ready = vm.store().wait_for(&path, PATIENCE, |store| {
        Ok(read_foreign::<u64>(store, &path)?.filter(|count| *count > before.restarts.count))
    })?;
    ready.map(drop).ok_or_else(|| Error::NotBack(before.name().into()))
}
