//! Which domains a probe aims at, and the stock calls that make and end them in between.

use core::ops::Range;

use domain_builder::{Machine, Platform};
use fastrand::Rng;
use nanos::abi::{Class, DomainConfig, Info, sys};
use nanos::{DOMID_SELF, DomId, XEN};

use crate::arguments;

/// The ids of the guests that probes build, above any that Xen hands out in a test.
const BUILT: Range<DomId> = 100..106;
/// More than the service VMs of the host.
const SERVICES: DomId = 20;

pub fn any(rng: &mut Rng) -> DomId {
    match rng.u8(..16) {
        0 => DOMID_SELF,
        1 => rng.u16(sys::XEN_DOMID_FIRST_RESERVED - 1..=sys::XEN_DOMID_FIRST_RESERVED + 16),
        2..8 => rng.u16(BUILT),
        8..12 => visible(rng, |vm| matches!(vm.class(), Class::NetBack | Class::BlkBack)),
        _ => rng.u16(..SERVICES),
    }
}

pub fn builder(rng: &mut Rng) -> DomId {
    visible(rng, |vm| vm.class() == Class::Builder)
}

pub fn toolstack(rng: &mut Rng) -> DomId {
    visible(rng, |vm| vm.class() == Class::Toolstack)
}

/// A probe that is `wanted` and that this one may see, or else any id.
fn visible(rng: &mut Rng, wanted: impl Fn(&Info) -> bool) -> DomId {
    let from = rng.u16(..SERVICES);
    let mut after = (from..).map_while(|domid| XEN.next(domid).ok().flatten()).take(8);
    after.find(|vm| wanted(vm) && is_probe(vm)).map_or(from, |vm| vm.domid)
}

fn is_probe(vm: &Info) -> bool {
    vm.name().starts_with("probe-")
}

/// Whether the host needs this service VM, and this probe can see it.
pub fn is_real(domid: DomId) -> bool {
    domid < SERVICES && XEN.info(domid).is_ok_and(|vm| !is_probe(&vm))
}

/// The security ids are a Builder's.
pub fn act(rng: &mut Rng, guest_sid: Option<u32>, qemu_sid: Option<u32>) {
    let domid = rng.u16(BUILT);
    let sid = if rng.u8(..4) == 0 { qemu_sid } else { guest_sid }.unwrap_or_default();
    let vcpus = rng.u32(1..=2);
    let _ = match rng.u8(..16) {
        0 => XEN.destroy(domid),
        1..3 => XEN.pause(domid),
        3..5 => XEN.unpause(domid),
        5..8 => XEN.populate(domid, &mut [rng.u64(..2)], rng.u32(..9)).map(drop),
        8 => XEN.max_vcpus(domid, vcpus),
        9 => {
            let config = DomainConfig {
                ssidref: sid,
                flags: sys::XEN_DOMCTL_CDF_hvm | sys::XEN_DOMCTL_CDF_hap,
                max_vcpus: vcpus,
                max_evtchn_port: arguments::edgy(rng) as u32,
                max_grant_frames: rng.i32(-1..3),
                grant_opts: rng.u32(..3),
                arch: sys::xen_arch_domainconfig {
                    emulation_flags: sys::XEN_X86_EMU_LAPIC,
                    misc_flags: 0,
                },
                ..Default::default()
            };
            XEN.create_domain(domid, config).map(drop)
        }
        _ => {
            let platform = if rng.u8(..4) == 0 { Platform::Hvm } else { Platform::Pvh };
            let identity = arguments::identity(rng);
            let machine = Machine { domid, sid, identity, vcpus, platform, devices: false };
            domain_builder::create(&XEN, &machine).map(drop).or(Ok(()))
        }
    };
}

/// Ends what this probe may have left open, so that the others can finish.
pub fn clear_up() {
    for vm in XEN.domains().flatten().filter(is_probe) {
        // While another waits for its rollback, or holds it again, Xen refuses this one.
        while XEN.release(vm.domid).is_ok()
            && XEN.info(vm.domid).is_ok_and(|vm| vm.is(sys::XOAR_STATE_upgrading))
        {
            let _ = XEN.rollback(vm.domid);
        }
    }
    BUILT.for_each(|domid| _ = XEN.destroy(domid));
}
