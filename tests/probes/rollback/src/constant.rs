//! A service VM that writes to pages of which Xen has set no copy aside: zeros, and constant pages.

use core::hint::black_box;

use nanos::abi::sys;
use nanos::{DOMID_SELF, Errno, PAGE_SIZE, XEN, log, memory};

/// Of each kind. Xen has copies for far fewer constant pages.
const PAGES: usize = 200;
const FEW: usize = 40;
const PATTERN: u8 = 0x5a;

pub fn run() -> Result<(), Errno> {
    let (zeros, constant) = (memory::allocate(PAGES)?, memory::allocate(PAGES)?);
    constant.fill(PATTERN);
    // SAFETY: constant pages are rolled back with the rest.
    let declare = || unsafe {
        XEN.exempt(constant.as_ptr(), PAGES as u32, sys::XOAR_EXEMPT_constant).is_ok()
    };
    let early = declare();
    let run = nanos::vm_snapshot()?;
    let (late, own) = (declare(), XEN.info(DOMID_SELF)?);
    let differing =
        |bytes: &[u8], value| black_box(bytes).iter().filter(|it| **it != value).count();
    log!(
        "run {run}: declared={early} again={late} cause={} zeros={} constant={} reserved={}",
        own.last_cause(),
        differing(zeros, 0),
        differing(constant, PATTERN),
        own.restarts.reserved_pages,
    );
    let written = match run {
        0 => &mut constant[..FEW * PAGE_SIZE],
        1 => constant,
        2 => &mut constant[(PAGES - FEW) * PAGE_SIZE..],
        _ => crate::machine::rest(),
    };
    for page in zeros.chunks_mut(PAGE_SIZE).chain(written.chunks_mut(PAGE_SIZE)) {
        black_box(page)[PAGE_SIZE - 1] = 1;
    }
    log!("wrote in run {run}");
    nanos::rollback()
}
