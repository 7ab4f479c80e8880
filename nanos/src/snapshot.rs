//! Microreboots, with the names that the Xoar paper gives them.

use xen_abi::{DOMID_SELF, PAGE_SIZE, Result, sys};

use crate::event::Port;
use crate::hypercall::{XEN, crash};
use crate::shared::Shared;

/// Takes the VM's one snapshot. Returns 0, and again with the restart count after each rollback.
///
/// Ports, grants and mappings that exist now are kept; later ones go with the memory.
pub fn vm_snapshot() -> Result<u32> {
    XEN.snapshot()
}

/// Zeroed memory, in whole pages, that outlives rollbacks. Only before the snapshot.
///
/// A compromised run may have written it, so it reads as tainted. It is never executable.
pub fn recoverybox_balloc(size: usize) -> Result<Shared<'static>> {
    Shared::exempt(size.div_ceil(PAGE_SIZE), sys::XOAR_EXEMPT_recovery_box)
}

/// Starts the watchdog, as a peer's event does. A rollback forgets events, so a program that finds
/// work waiting in a ring calls this before it reads that work.
pub fn start_watchdog() -> Result<()> {
    let offered = Port::offer(DOMID_SELF)?;
    Port::bind(DOMID_SELF, offered.number()).map(|port| port.notify())
}

/// Goes back to the snapshot. Crashes if Xen refuses.
pub fn rollback() -> ! {
    if let Err(error) = XEN.rollback(DOMID_SELF) {
        crate::log!("cannot roll back: {error}");
    }
    crash()
}
