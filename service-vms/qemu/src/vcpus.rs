//! Plugs vCPUs into the running PC. The Toolstack gives only their number, so none of its words
//! reach QEMU's monitor.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use vm_settings::qemu::PLUGGED_VCPUS;
use xenstore_client::{Client, Xenbus};

const SOCKET: &str = "/vcpus";

/// Returns QEMU's further options for a PC that has room for `most` vCPUs. If it has fewer, a
/// thread adds them when the Toolstack asks.
pub fn prepare(most: u32) -> Result<Vec<String>> {
    let mut store = Client::open()?;
    let plugged = store.read_as(PLUGGED_VCPUS)?.unwrap_or(most);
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
    loop {
        store.wait_event()?;
        let wanted = store.read_as(PLUGGED_VCPUS)?.unwrap_or(plugged).min(most);
        (plugged..wanted).try_for_each(plug)?;
        plugged = plugged.max(wanted);
    }
}

fn plug(vcpu: u32) -> Result<()> {
    let mut monitor = BufReader::new(UnixStream::connect(SOCKET)?);
    execute(&mut monitor, "qmp_capabilities", json!({}))?;
    let driver = &execute(&mut monitor, "query-hotpluggable-cpus", json!({}))?[0]["type"];
    let cpu = json!({ "driver": driver, "socket-id": vcpu, "core-id": 0, "thread-id": 0 });
    execute(&mut monitor, "device_add", cpu).map(drop)
}

fn execute(monitor: &mut BufReader<UnixStream>, command: &str, arguments: Value) -> Result<Value> {
    writeln!(monitor.get_mut(), "{}", json!({ "execute": command, "arguments": arguments }))?;
    loop {
        let line = monitor.lines().next().context("QEMU has closed its monitor")??;
        let mut message: Value = serde_json::from_str(&line)?;
        if let Some(error) = message.get("error") {
            bail!("{}", error["desc"]);
        }
        if let Some(answer) = message.get_mut("return") {
            return Ok(answer.take());
        }
    }
}
