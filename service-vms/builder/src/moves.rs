//! The domains of a move. The Builder makes them and writes to neither: Xen loads a Mover, and a
//! Mover fills a guest that arrives.

use builder_protocol::{Guest, Kind};
use domain_builder::{Error, Machine, PAGES_PER_MIB, Platform};
use nanos::{DomId, PAGE_SIZE, XEN};
use xen_abi::Identity;

fn create(
    sid: u32,
    identity: Identity,
    uuid: [u8; 16],
    vcpus: u32,
    platform: Platform,
) -> Result<DomId, Error> {
    let machine = Machine { domid: 0, sid, identity, uuid, vcpus, platform, devices: false };
    domain_builder::create(&XEN, &machine)
}

pub fn build_mover(sid: u32, identity: Identity) -> Result<DomId, Error> {
    let free = XEN.host().map_err(Error::Create)?.free_pages;
    let domid = create(sid, identity, [0; 16], 1, Platform::Pvh)?;
    domain_builder::populate(&XEN, domid, 0..identity.memory_pages.into(), 0, free)
        .and_then(|()| XEN.load_mover(domid).map_err(Error::Seal))
        .inspect_err(|_| _ = XEN.destroy(domid))
        .map(|()| domid)
}

pub fn hand_over(sid: u32, identity: Identity, guest: Guest, mover: DomId) -> Result<DomId, Error> {
    let Guest { memory_mib, vcpus, kind, headroom, traits, .. } = guest;
    domain_builder::check_size(memory_mib, vcpus, headroom)?;
    let platform = if kind == Kind::Hvm { Platform::Hvm } else { Platform::Pvh };
    let seen = u64::from(memory_mib + headroom.memory_mib) * u64::from(PAGES_PER_MIB);
    let pool = domain_builder::pool_pages(seen, vcpus, false) * PAGE_SIZE as u64;
    let domid = create(sid, identity, traits.uuid, vcpus, platform)?;
    XEN.set_paging_mempool_size(domid, pool)
        .and_then(|()| crate::set_traits(domid, traits))
        .and_then(|()| XEN.hand_over(domid, mover))
        .inspect_err(|_| _ = XEN.destroy(domid))
        .map(|()| domid)
        .map_err(Error::Create)
}
