//! The `/init` of a QemuVM: runs Debian's QEMU for one HVM guest, on this VM's own disks and vifs.
//!
//! The guest may take QEMU over, so nothing relies on this VM: Xen limits it to that one guest.
//! Its console is the guest's serial port. When QEMU ends, the VM crashes.

mod last_resort;
mod options;
mod screen;
mod vcpus;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use linux_agent::network;
use rustix::io::{FdFlags, fcntl_setfd};
use vm_settings::qemu::{MACHINE, Machine, Nic};
use xenstore_client::Client;

use screen::Screen;

const QEMU: &str = "/usr/libexec/xen-qemu-system-i386";
/// QEMU tries to give domain 0 the nodes of PV backends that it is never asked for.
const HARMLESS: &[u8] = b"xen be core: xs_set_permissions";

fn main() {
    let Err(error) = linux_agent::start().and_then(|()| emulate());
    linux_agent::crash(&error)
}

fn emulate() -> Result<Infallible> {
    let mut store = Client::open()?;
    let machine = store.read_text(MACHINE)?.context("the Toolstack has described no machine")?;
    let machine: Machine = serde_json::from_str(&machine)?;
    for drive in &machine.drives {
        until_there(|| File::open(format!("/dev/{}", drive.vdev())).ok());
    }
    let taps = machine.nics.iter().map(open_tap).collect::<Result<Vec<_>>>()?;
    if machine.pc.vnc {
        let screen = Screen::offer(machine.toolstack, &mut store)?;
        std::thread::spawn(|| {
            let Err(error) = screen.serve();
            linux_agent::crash(&error)
        });
    }
    fs::write(last_resort::PATH, last_resort::rom())?;
    let options = options::of(&machine, &Vec::from_iter(taps.iter().map(AsRawFd::as_raw_fd)));
    let options = [options, vcpus::prepare(machine.vcpus)?].concat();
    let qemu = Command::new(QEMU).args(options).stdin(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut qemu = qemu.context("cannot start QEMU")?;
    for line in BufReader::new(qemu.stderr.take().context("no pipe")?).split(b'\n') {
        let line = line?;
        if !line.starts_with(HARMLESS) {
            linux_agent::log!("{}\r", String::from_utf8_lossy(&line));
        }
    }
    bail!("QEMU has ended with {}", qemu.wait()?)
}

/// A file that QEMU inherits.
fn open_tap(nic: &Nic) -> Result<File> {
    let folder = format!("/sys/devices/vif-{}/net", nic.devid);
    let interface = until_there(|| {
        let name = fs::read_dir(&folder).ok()?.next()?.ok()?.file_name().into_string().ok()?;
        // Linux makes an interface's folder before the files in it.
        network::index(&name).is_ok().then_some(name)
    });
    let tap = network::open_tap(&interface)?;
    fcntl_setfd(&tap, FdFlags::empty())?;
    Ok(tap)
}

/// The Toolstack bounds the wait for a frontend.
fn until_there<T>(look: impl Fn() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}
