//! A NetBack that boots in no time. It takes up every vif on its bridge `spur`, and carries no
//! packet. It trusts its clients.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::{format, string::ToString};
use nanos_heap as _;
use xenstore_client::Error;
use xenstore_client::xenbus::{BRIDGES, READY, State};

nanos::entry!(run);

const VIFS: &str = "backend/vif";

fn run(_: nanos::Boot) -> Result<(), Error> {
    let mut store = nanos_store::open()?;
    let restarts = nanos::vm_snapshot().map_err(|errno| Error::Transport(errno.to_string()))?;
    store.watch(VIFS, "vifs")?;
    store.write(BRIDGES, "spur")?;
    store.write(READY, restarts.to_string())?;
    loop {
        store.wait_event()?;
        for client in store.directory(VIFS)? {
            for vif in store.directory(&format!("{VIFS}/{client}"))? {
                let node = format!("{VIFS}/{client}/{vif}/state");
                match store.read_as(&node)? {
                    Some(State::Initialising) => store.write(&node, State::InitWait.to_string())?,
                    Some(State::Closing) => store.write(&node, State::Closed.to_string())?,
                    _ => {}
                }
            }
        }
    }
}
