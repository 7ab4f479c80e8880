//! The stock calls that make and end domains between the random ones.

use domain_builder::{Machine, Platform};
use fastrand::Rng;
use nanos::XEN;
use nanos::abi::{DomainConfig, sys};

use crate::arguments;
use crate::domains::BUILT;

/// The security ids are those that a Builder has for guests, QemuVMs and private applications.
pub fn act(rng: &mut Rng, [guest_sid, qemu_sid, private_sid]: [Option<u32>; 3]) {
    let domid = rng.u16(BUILT);
    let sid = match rng.u8(..8) {
        0..2 => qemu_sid,
        2 => private_sid,
        _ => guest_sid,
    };
    let sid = sid.unwrap_or_default();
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
            let machine =
                Machine { domid, sid, identity, uuid: [0; 16], vcpus, platform, devices: false };
            domain_builder::create(&XEN, &machine).map(drop).or(Ok(()))
        }
    };
}
