//! The checks of a host that span its service VMs' files.

use xen_abi::Policy;
use xen_abi::sys::XOAR_MAX_DELEGATES;

use crate::service::pick;
use crate::{Class, Device, Diagnostic, Service, Span, spelling};

/// `services` are in plan order. `host` stands for the host as a whole.
pub fn check(services: &[Service], host: &Span) -> Result<(), Diagnostic> {
    devices(services)?;
    for class in [Class::XenstoreState, Class::XenstoreLogic, Class::Builder, Class::Toolstack] {
        if !services.iter().any(|vm| vm.class == class) {
            let help = format!("add a file with image = \"{class}\"");
            return Err(host.error(format!("the host has no {class}"), help));
        }
    }
    let mut toolstacks = services.iter().filter(|vm| vm.class == Class::Toolstack);
    if let Some(extra) = toolstacks.nth(XOAR_MAX_DELEGATES as usize) {
        let message = format!("a host has at most {XOAR_MAX_DELEGATES} Toolstacks");
        return Err(extra.name.span.error(message, "remove one"));
    }
    restarts(services)?;
    services
        .iter()
        .try_for_each(|vm| delegations(services, vm).and_then(|()| clients(services, vm)))
}

pub fn names(services: &[Service]) -> Result<(), Diagnostic> {
    for (index, vm) in services.iter().enumerate() {
        if let Some(first) = services[..index].iter().find(|other| *other.name == *vm.name) {
            let message = format!("two service VMs are named `{}`", *vm.name);
            return Err(vm.name.span.error(message, "rename one").against(&first.name.span));
        }
    }
    Ok(())
}

pub fn devices(services: &[Service]) -> Result<(), Diagnostic> {
    let all = services.iter().flat_map(|vm| &vm.devices);
    let addressed: Vec<_> = all.filter(|d| matches!(d.value, Device::Address { .. })).collect();
    for (index, device) in addressed.iter().enumerate() {
        if let Some(first) = addressed[..index].iter().find(|other| other.value == device.value) {
            let help = "a device belongs to one service VM; remove one of the two lines";
            return Err(device.span.error("this device is given twice", help).against(&first.span));
        }
    }
    Ok(())
}

/// Refuses a permit that the host's policy would not compile with.
pub fn promises(vm: &Service) -> Result<(), Diagnostic> {
    vm.in_policy().broken_promise().map_or(Ok(()), |(permit, promise)| {
        let permit = &vm.permits[permit];
        let message = format!("`{}` may not have {}: {promise}", *vm.name, **permit);
        Err(permit.span.error(message, "remove the line"))
    })
}

fn delegations(services: &[Service], vm: &Service) -> Result<(), Diagnostic> {
    for name in &vm.delegations {
        if !matches!(vm.class, Class::NetBack | Class::BlkBack | Class::Custom) {
            let help = "only backends and custom VMs are delegated; remove the line";
            return Err(name.span.error(format!("a {} cannot be delegated", vm.class), help));
        }
        let index = pick(services, Class::Toolstack, "allow_delegation", Some(name))
            .map_err(|refusal| refusal.at(&name.span))?;
        // Xen must take a Toolstack's pages back from its backends before it can restore them.
        if let Some(restart) = &services[index].restart
            && vm.class != Class::Custom
            && vm.restart.is_none()
        {
            let message = format!("`{}` is restarted, so its backends must be too", **name);
            let help = format!("give `{}` a restart_policy", *vm.name);
            return Err(name.span.error(message, help).against(&restart.span));
        }
    }
    Ok(())
}

/// `serve` joins VMs of the administrator's own. Xoar's are linked by the plan and by Toolstacks.
fn clients(services: &[Service], vm: &Service) -> Result<(), Diagnostic> {
    let others = || services.iter().filter(|other| *other.name != *vm.name);
    for name in &vm.clients {
        let client = others().find(|other| *other.name == **name).ok_or_else(|| {
            let help = spelling::one_of(name, others().map(|other| other.name.as_str()));
            name.span.error(format!("the host has no other service VM named `{}`", **name), help)
        })?;
        if let Some(stock) = [vm, client].iter().find(|end| *end.image == end.class.name()) {
            let message = format!("`{}` is Xoar's own, and uses no such link", *stock.name);
            return Err(name.span.error(message, "`serve` joins two VMs with images of your own"));
        }
    }
    Ok(())
}

/// The policies of the VMs that serve the whole host follow from how they work.
fn restarts(services: &[Service]) -> Result<(), Diagnostic> {
    let first = |class| services.iter().find(|vm| vm.class == class);
    for vm in [Class::XenstoreLogic, Class::Builder].into_iter().filter_map(first) {
        if vm.restart.as_ref().is_none_or(|restart| restart.policy != Policy::Event) {
            let span = vm.restart.as_ref().map_or(&vm.name.span, |restart| &restart.span);
            let message = format!("the {} must start afresh for every request", vm.class);
            return Err(span.error(message, "write restart_policy [event, \"watchdog=TIME\"]"));
        }
    }
    for vm in [Class::XenstoreState, Class::Console].into_iter().filter_map(first) {
        if let Some(restart) = &vm.restart {
            let message = format!("the {} holds what must outlive restarts", vm.class);
            return Err(restart.span.error(message, "remove the restart_policy"));
        }
    }
    Ok(())
}
