//! Creates an empty domain, and gives it memory. Trusts its caller with the label and the identity,
//! which Xen checks.

use core::ops::Range;

use xen_abi::{Class, DomId, DomainConfig, Errno, Hypercall, Identity, Xen, sys};

use crate::error::Error;
use crate::platform::{
    Headroom, MAX_GROWTH, MAX_MEMORY_MIB, MAX_VCPUS, PAGE, PAGES_PER_MIB, Platform,
};

/// Xen lets a domain other than the boot domain ask for 2 MiB at a time.
const LARGE_ORDER: u32 = 9;

/// What a domain is created as.
pub struct Machine {
    /// The id that it must have, or 0 for any.
    pub domid: DomId,
    /// Its FLASK security id.
    pub sid: u32,
    pub identity: Identity,
    /// What Xen calls its handle. An HVM guest finds it in its SMBIOS tables.
    pub uuid: [u8; 16],
    pub vcpus: u32,
    pub platform: Platform,
    /// Whether PCI devices will be assigned to it.
    pub devices: bool,
}

/// `vcpus` includes the headroom, and `memory_mib` does not.
pub fn check_size(memory_mib: u32, vcpus: u32, headroom: Headroom) -> Result<(), Error> {
    if vcpus > MAX_VCPUS || vcpus <= headroom.vcpus {
        Err(Error::Vcpus)
    } else if memory_mib > MAX_MEMORY_MIB {
        Err(Error::TooMuchMemory)
    } else if headroom.memory_mib > memory_mib * (MAX_GROWTH - 1) {
        Err(Error::TooMuchHeadroom)
    } else {
        Ok(())
    }
}

/// Creates and describes a paused domain with no memory. On failure nothing is left.
pub fn create(xen: &Xen<impl Hypercall>, machine: &Machine) -> Result<DomId, Error> {
    let Machine { identity, vcpus, platform, devices, .. } = *machine;
    if !(1..=MAX_VCPUS).contains(&vcpus) {
        return Err(Error::Vcpus);
    }
    let is = |class: Class| identity.vm_class == class as u8;
    let pool = pool_pages(identity.memory_pages.into(), vcpus, is(Class::Qemu));
    let free = xen.host().map_err(Error::Create)?.free_pages;
    if free < u64::from(identity.memory_pages) + pool {
        return Err(host_memory(free));
    }
    let guest = identity.owner != xen_abi::DOMID_INVALID;
    let if_devices = |flag| if devices { flag } else { 0 };
    let emulation_flags = match platform {
        Platform::Hvm => sys::XEN_X86_EMU_ALL & !sys::XEN_X86_EMU_VPCI,
        _ => sys::XEN_X86_EMU_LAPIC | if_devices(sys::XEN_X86_EMU_VPCI),
    };
    let config = DomainConfig {
        ssidref: machine.sid,
        handle: machine.uuid,
        flags: sys::XEN_DOMCTL_CDF_hvm
            | sys::XEN_DOMCTL_CDF_hap
            | if_devices(sys::XEN_DOMCTL_CDF_iommu),
        max_vcpus: vcpus,
        max_evtchn_port: if guest { 1023 } else { 4095 },
        max_grant_frames: 64,
        max_maptrack_frames: if guest { 1 } else { 1024 },
        grant_opts: 1, // The highest version of the grant table.
        arch: sys::xen_arch_domainconfig { emulation_flags, misc_flags: 0 },
        ..Default::default()
    };
    let refusal = |errno| match errno {
        Errno::ENOMEM => host_memory(free),
        Errno::EEXIST => Error::NameTaken,
        Errno::EDQUOT => Error::OverLimit,
        Errno::ENOBUFS => Error::AuditFull,
        _ => Error::Create(errno),
    };
    let domid = xen.create_domain(machine.domid, config).map_err(refusal)?;
    xen.describe(domid, &identity)
        .and_then(|()| xen.set_paging_mempool_size(domid, pool * PAGE))
        .and_then(|()| xen.max_vcpus(domid, vcpus))
        .inspect_err(|_| _ = xen.destroy(domid))
        .map_err(refusal)?;
    Ok(domid)
}

/// Puts memory at `frames`, in large pages while the host has them. `flags` are `XENMEMF_*`, and
/// a refusal says that the host had `free` pages.
pub fn populate(
    xen: &Xen<impl Hypercall>,
    domid: DomId,
    Range { start: mut next, end }: Range<u64>,
    flags: u32,
    free: u64,
) -> Result<(), Error> {
    for order in [LARGE_ORDER, 0] {
        loop {
            let mut frames: [u64; 512] = core::array::from_fn(|i| next + ((i as u64) << order));
            let frames = &mut frames[..((end - next) >> order).min(512) as usize];
            if frames.is_empty() {
                break;
            }
            let done = xen.populate_with(domid, frames, order, flags).map_err(Error::Load)?;
            next += (done as u64) << order;
            if done < frames.len() {
                break;
            }
        }
    }
    if next < end { Err(host_memory(free)) } else { Ok(()) }
}

/// Enough to map every page singly, twice over, and the grants in its holes. A QemuVM also maps
/// its guest, which is up to 64 times its size.
pub fn pool_pages(memory_pages: u64, vcpus: u32, is_qemu: bool) -> u64 {
    let pages_per_table = if is_qemu { 7 } else { 256 };
    256 + 16 * u64::from(vcpus) + memory_pages / pages_per_table
}

/// The refusal for a host with only `free_pages` left.
pub fn host_memory(free_pages: u64) -> Error {
    let usable = (free_pages - free_pages / 256).saturating_sub(512);
    Error::HostMemory((usable / u64::from(PAGES_PER_MIB)) as u32)
}
