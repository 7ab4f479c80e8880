//! The Toolstack of a host in the Intel lab, where the real one has no NIC to take orders on and
//! no disk to read kernels from. It gives the real service VMs work, and trusts them.
//!
//! `role=` on the command line picks the work. It judges nothing: it logs what it sees, as
//! `topic: name=value ...`, and `tests/system/tests/intel` reads that.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod builds;
mod waiting;

use alloc::format;
use alloc::string::ToString;

use nanos::{Boot, Errno, XEN, log, time};
use nanos_heap as _;
use waiting::{Error, NAP, find, wait_for};

nanos::entry!(run);

fn run(boot: Boot) -> Result<(), Error> {
    match boot.option("role") {
        Some("store") => use_the_store()?,
        Some("manager") => builds::run(boot.module).and_then(|()| follow_netback())?,
        _ => return Err(Errno::EINVAL.into()),
    }
    log!("finished");
    Ok(())
}

/// Makes two requests in each round, as the store's only client.
fn use_the_store() -> Result<(), Error> {
    let mut store = nanos_store::open()?;
    for round in 1..=10 {
        store.write("round", round.to_string())?;
        let read = store.read_text("round")?.unwrap_or_default();
        time::sleep(NAP);
        let logic = find("xenstore-logic")?.restarts;
        log!("round {round}: read={read} rollbacks={} crashes={}", logic.count, logic.crashes);
    }
    Ok(())
}

/// Rolls NetBack back twice, and leaves the third time to its timer. In each life, NetBack writes
/// its restart count to XenStore once it serves.
fn follow_netback() -> Result<(), Error> {
    let (mut store, netback) = (nanos_store::open()?, find("netback")?.domid);
    let ready = format!("/local/domain/{netback}/{}", xenstore_client::xenbus::READY);
    for life in 0..=3 {
        wait_for(|| Ok(store.read_as::<u32>(&ready)?.filter(|count| *count >= life)))?;
        let vm = XEN.info(netback)?;
        let (cause, restarts) = (vm.last_cause(), vm.restarts);
        log!(
            "netback {life}: rollbacks={} cause={cause} crashes={} restored={}",
            restarts.count,
            restarts.crashes,
            restarts.last_pages > 0
        );
        if life < 2 {
            XEN.rollback(netback)?;
        }
    }
    Ok(())
}
