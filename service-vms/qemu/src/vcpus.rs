//! Plugs vCPUs into the running PC. The Toolstack gives only their number, so none of its words
//! reach QEMU's monitor.

use std::convert::Infallible;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use serde_json::json;
use vm_settings::qemu::PLUGGED_VCPUS;
use xenstore_client::{Client, Xenbus};

use crate::qmp::Qmp;

const SOCKET: &str = "/vcpus";

/// Returns QEMU's further options for a PC that has room for `most` vCPUs. If it has fewer, a
/// thread adds them when the Toolstack asks. A PC that has arrived starts with those that it `had`.
pub fn prepare(most: u32, had: Option<u32>) -> Result<Vec<String>> {
    let mut store = Client::open()?;
    let plugged = had.or(store.read_as(PLUGGED_VCPUS)?).unwrap_or(most);
    if plugged >= most {
        return Ok(Vec::new());
    }
    std::thread::spawn(move || {
        let Err(error) = follow(store, plugged, most);
        linux_agent::log!("no further vCPU can be added: {error:#}\r");
    });
    // QEMU merges this `-smp` into the first.
    let options = format!(
        "-smp cpus={plugged},maxcpus={most},sockets={most} -qmp unix:{SOCKET},server=on,wait=off"
    );
    Ok(options.split(' ').map(String::from).collect())
}

fn follow(mut store: Client<Xenbus>, mut plugged: u32, most: u32) -> Result<Infallible> {
    store.watch(PLUGGED_VCPUS, PLUGGED_VCPUS)?;
    // QEMU listens only once it runs, which is before the Toolstack first asks.
    let mut monitor = None;
    loop {
        store.wait_event()?;
        let wanted = store.read_as(PLUGGED_VCPUS)?.unwrap_or(plugged).min(most);
        while plugged < wanted {
            let qmp = match &mut monitor {
                Some(qmp) => qmp,
                none => none.insert(Qmp::new(UnixStream::connect(SOCKET)?)?),
            };
            plug(qmp, plugged)?;
            plugged += 1;
        }
    }
}

fn plug(qmp: &mut Qmp, vcpu: u32) -> Result<()> {
    let driver = &qmp.execute("query-hotpluggable-cpus", json!({}))?[0]["type"];
    let cpu = json!({ "driver": driver, "socket-id": vcpu, "core-id": 0, "thread-id": 0 });
    qmp.execute("device_add", cpu).map(drop)
}
