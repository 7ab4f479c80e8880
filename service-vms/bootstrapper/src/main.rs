//! The Bootstrapper: builds and wires the service VMs of the boot archive, then retires.
//!
//! It is domain 0 and trusts the archive, which comes from the same image as Xen. No VM but
//! PCIBack runs before every relation is in place.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod acpi;
mod error;
mod images;
mod medium;
mod memory;
mod vm;

use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use error::{Error, cannot};
use host_plan::{Class, Plan, Policy, Vm};
use nanos::{Boot, DomId, XEN, log, time};
use nanos_heap as _;
use xen_abi::{Info, sys};

nanos::entry!(run);

/// For a VM that needs a few seconds at worst.
const PATIENCE: Duration = Duration::from_secs(120);

fn run(boot: Boot) {
    let task = if medium::asks_for_hardware_report(&boot) { report } else { start_host };
    if let Err(error) = task(&boot) {
        log!("xoar: cannot boot: {error}");
        if medium::is_trial(&boot) {
            // Xen then resets the machine, and the medium falls back.
            nanos::crash();
        }
    }
    // Xen would print more if this domain ended.
    loop {
        nanos::event::wait(None);
    }
}

/// Runs PCIBack alone, so that nothing else of the plan has to suit the machine.
fn report(boot: &Boot) -> Result<(), Error> {
    let archive = medium::archive(boot)?;
    let host = XEN.host().map_err(cannot("inspect", "the host"))?;
    let mib = host.total_pages / u64::from(domain_builder::PAGES_PER_MIB);
    log!("Virtualisation and the IOMMU are on. CPUs: {}. Memory: {mib} MiB.", host.cpus);
    for (domid, vm) in archive.plan.domains().filter(|(_, vm)| vm.class == Class::PciBack) {
        let vm = Vm { command_line: host_plan::REPORT.into(), ..vm.clone() };
        vm::create(domid, &vm)?;
        vm::fill(&archive, domid, &vm)?;
        run_pciback(domid, &vm.name)?;
    }
    log!("xoar: the report is complete; reset the machine to go on");
    Ok(())
}

fn start_host(boot: &Boot) -> Result<(), Error> {
    let mut archive = medium::archive(boot)?;
    for vm in archive.plan.vms.iter_mut().filter(|vm| vm.host && !vm.settings.is_empty()) {
        vm.command_line = format!("{} {}", medium::report(boot), vm.command_line);
    }
    let plan = &archive.plan;
    memory::check(plan, boot.module.len())?;
    images::keep(&archive)?;
    // Sealing links a VM to the store and the Console, which must exist by then.
    let mut times = Vec::new();
    for (domid, vm) in plan.domains() {
        times.push(timed(|| vm::create(domid, vm))?);
    }
    for ((domid, vm), time) in plan.domains().zip(times) {
        let time = time + timed(|| vm::fill(&archive, domid, vm))?;
        log!("xoar: built {} in {} us, as domain {domid}", vm.name, time.as_micros());
    }
    images::keep_keys(plan)?;
    wire(plan)?;
    for (domid, vm) in plan.domains().filter(|(_, vm)| vm.class == Class::PciBack) {
        run_pciback(domid, &vm.name)?;
    }
    let first = |class| plan.domains().find(|(_, vm)| vm.class == class).map(|(domid, _)| domid);
    let store = [first(Class::XenstoreState), first(Class::XenstoreLogic)];
    for (domid, vm) in plan.domains().filter(|(_, vm)| vm.class != Class::PciBack) {
        if store.contains(&Some(domid)) {
            let time = timed(|| start_store(domid, vm))?;
            log!("xoar: booted {} in {} us", vm.name, time.as_micros());
        } else {
            XEN.unpause(domid).map_err(cannot("start", &vm.name))?;
        }
    }
    let s5 = acpi::s5(boot.rsdp, |address, size| boot.firmware(address, size));
    if s5.is_none() {
        log!("xoar: the firmware names no S5 state, so this host cannot power itself off");
    }
    log!("xoar: the service VMs are running; the Bootstrapper retires");
    XEN.retire(s5).map_err(cannot("retire", "the Bootstrapper"))
}

fn timed(work: impl FnOnce() -> Result<(), Error>) -> Result<Duration, Error> {
    let start = time::now();
    work().map(|()| time::now().saturating_sub(start))
}

fn wire(plan: &Plan) -> Result<(), Error> {
    for (domid, vm) in plan.domains() {
        for toolstack in &vm.delegates {
            XEN.delegate(domid, *toolstack).map_err(cannot("delegate", &vm.name))?;
        }
        for link in plan.links.iter().filter(|link| link.client == domid) {
            let flags = if link.service_grants { sys::XOAR_LINK_service_grants } else { 0 };
            XEN.link(domid, link.service, flags, "").map_err(cannot("link", &vm.name))?;
        }
    }
    Ok(())
}

/// Starts a VM, and waits until it is in one of the `XOAR_STATE_*` in `state`, or has ended.
fn start_until(domid: DomId, name: &str, state: u32) -> Result<Info, Error> {
    XEN.unpause(domid).map_err(cannot("start", name))?;
    let deadline = time::now() + PATIENCE;
    while time::now() < deadline {
        let info = XEN.info(domid).map_err(cannot("inspect", name))?;
        if info.is(state | sys::XOAR_STATE_shutdown) {
            return Ok(info);
        }
        time::sleep(Duration::from_millis(1));
    }
    Err(Error::Failed(name.into()))
}

fn run_pciback(domid: DomId, name: &str) -> Result<(), Error> {
    match start_until(domid, name, 0)?.shutdown_reason {
        sys::SHUTDOWN_poweroff => XEN.destroy(domid).map_err(cannot("destroy", name)),
        _ => Err(Error::Failed(name.into())),
    }
}

/// Starts one half of XenStore, without which every Linux VM would wait for ever in silence.
fn start_store(domid: DomId, vm: &Vm) -> Result<(), Error> {
    let ready = match vm.policy {
        Policy::None => sys::XOAR_STATE_blocked,
        _ => sys::XOAR_STATE_snapshot,
    };
    let ended = start_until(domid, &vm.name, ready)?.is(sys::XOAR_STATE_shutdown);
    if ended { Err(Error::Failed(vm.name.clone())) } else { Ok(()) }
}
