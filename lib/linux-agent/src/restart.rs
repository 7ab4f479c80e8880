//! The snapshot that Xen rolls this VM back to, and the recovery box that a rollback spares.
//!
//! The snapshot is Linux's Xen suspend. A rollback is a resume, which binds timers, the console
//! and XenStore again and lets each driver set its device up from reset.
#![allow(unsafe_code)]

use std::fs;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use xen_abi::{DOMID_SELF, Xen, sys};

use crate::hypercall::Privcmd;
use crate::shared::SharedPages;
use crate::{device, slim};

/// Added by the kernel patch `let-init-take-the-snapshot`.
const SUSPEND: &str = "/sys/module/manage/parameters/snapshot";
const RNDRESEEDCRNG: u64 = device::request(b'R', 7, 0);

/// Zeroed pages that keep their contents through rollbacks. Call it before [`snapshot`].
pub fn recovery_box(pages: usize) -> Result<SharedPages> {
    let xen = Privcmd::open()?;
    let memory = SharedPages::private(pages)?;
    if has_policy(&xen)? {
        let (start, pages) = (memory.mapping.start, u32::try_from(pages)?);
        // SAFETY: all that is read from shared pages is tainted. They are never given back to the
        // kernel, whose own data must roll back.
        unsafe { xen.exempt(start, pages, sys::XOAR_EXEMPT_recovery_box) }
            .context("Xen refused the recovery box")?;
    }
    Ok(memory.never_unmapped())
}

/// Takes the snapshot and returns 0, then returns again with the restart count after each
/// rollback. In a VM with no restart policy it only returns 0.
///
/// Ports, grant mappings, XenStore watches and sessions with peers must be opened afterwards.
pub fn snapshot() -> Result<u64> {
    let xen = Privcmd::open()?;
    if !has_policy(&xen)? {
        return Ok(0);
    }
    let mut random = device::open("/dev/urandom")?;
    slim::prepare(&xen)?;
    fs::write(SUSPEND, "1").context("cannot suspend for the snapshot")?;

    // Every life starts with the same generator. Linux adds the CPU's randomness as it reseeds,
    // and the time makes the lives differ even on a CPU that has none.
    random.write_all(&xen.host()?.uptime_ns.to_ne_bytes())?;
    // SAFETY: the request has no argument.
    unsafe { device::ioctl(&random, RNDRESEEDCRNG, &mut ()) }.context("cannot reseed")?;
    Ok(xen.info(DOMID_SELF)?.restarts.count)
}

/// When Xen's timer will end a VM's life, if the VM has a timer and nobody holds it meanwhile.
pub fn next_rollback(xen: &Xen<Privcmd>, domid: u16) -> Result<Option<Instant>> {
    let this = xen.info(domid)?;
    if u32::from(this.identity.policy) != sys::XOAR_POLICY_timer {
        return Ok(None);
    }
    // If the VM loses its CPU between the two clocks, the answer is early and not late.
    let (now, uptime_ns) = (Instant::now(), xen.host()?.uptime_ns);
    Ok(Some(now + Duration::from_nanos(this.restarts.due_ns.saturating_sub(uptime_ns))))
}

fn has_policy(xen: &Xen<Privcmd>) -> Result<bool> {
    let this = xen.info(DOMID_SELF).context("Xen does not let this VM inspect itself")?;
    Ok(u32::from(this.identity.policy) != sys::XOAR_POLICY_none)
}
