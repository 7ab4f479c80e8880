//! A NetBack that an intruder has taken over. It serves no device, and leaves a node in its
//! XenStore home in each of its runs.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::{format, string::ToString};
use nanos::event;
use nanos_heap as _;
use xenstore_client::Error;

nanos::entry!(run);

fn run(_: nanos::Boot) -> Result<(), Error> {
    let mut store = nanos_store::open()?;
    let restarts = nanos::vm_snapshot().map_err(|errno| Error::Transport(errno.to_string()))?;
    store.write(&format!("status/loot/{restarts}"), "secret")?;
    store.write(xenstore_client::xenbus::BRIDGES, "trap")?;
    store.write(xenstore_client::xenbus::READY, restarts.to_string())?;
    loop {
        event::wait(None);
    }
}
