//! A backend that tries to write to its client behind copy-on-write's back: Xen looks a granted
//! page up for the first mapping only, so it maps the page read-only and then again to write.

use core::time::Duration;

use nanos::abi::sys;
use nanos::grant::{self, FIRST_REFERENCE, Mapping};
use nanos::{DomId, Errno, Shared, XEN, log, time};

const LENT: u32 = FIRST_REFERENCE + 1;
/// In no memory of the borrower's.
const UNUSED_ADDRESS: u64 = 32 << 30;
const NAP: Duration = Duration::from_millis(50);

pub fn lend(borrower: DomId) -> Result<(), Errno> {
    let page = Shared::allocate(1)?;
    grant::give(Shared::ring(1)?, borrower, FIRST_REFERENCE)?;
    if nanos::vm_snapshot()? > 0 {
        log!("after the rollback: word={}", page.load(0).token());
        crate::machine::rest()
    }
    grant::give(page, borrower, LENT)?;
    while page.load(0).token() == 0 {
        time::sleep(NAP);
    }
    log!("before the rollback: word={}", page.load(0).token());
    nanos::rollback()
}

pub fn borrow(lender: DomId) -> Result<(), Errno> {
    if nanos::vm_snapshot()? == 0 {
        while !map_read_only(lender) {
            time::sleep(NAP);
        }
        Mapping::new(lender, [LENT])?.leak().store(0, 7);
    }
    crate::machine::rest()
}

fn map_read_only(lender: DomId) -> bool {
    let mut map = sys::gnttab_map_grant_ref {
        host_addr: UNUSED_ADDRESS,
        flags: sys::GNTMAP_host_map | sys::GNTMAP_readonly,
        ref_: LENT,
        dom: lender,
        ..Default::default()
    };
    let args = [sys::GNTTABOP_map_grant_ref as usize, &raw mut map as usize, 1];
    // SAFETY: this is the command's structure, and the page replaces no memory.
    unsafe { XEN.raw(sys::__HYPERVISOR_grant_table_op, args) }.is_ok() && map.status == 0
}
