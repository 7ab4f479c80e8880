//! Which domains a probe aims at.

use core::ops::Range;

use fastrand::Rng;
use nanos::abi::{Class, Info, sys};
use nanos::{DOMID_SELF, DomId, XEN};

/// The ids of the guests that probes build, above any that Xen hands out in a test.
pub const BUILT: Range<DomId> = 100..106;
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
