//! The `/init` of a QemuVM: runs Debian's QEMU for one HVM guest, on this VM's own disks and vifs.
//!
//! The guest may take QEMU over, so nothing relies on this VM: Xen limits it to that one guest.
//! Its console is the guest's serial port. When QEMU ends, the VM crashes.

mod flash;
mod frontends;
mod last_resort;
mod options;
mod qmp;
mod requests;
mod screen;
mod vcpus;

use std::convert::Infallible;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use linux_agent::IoServer;
use rustix::io::{FdFlags, fcntl_setfd};
use vm_settings::qemu::{MACHINE, Machine, NVRAM_VDEV};
use xenstore_client::Client;

use flash::Flash;
use qmp::Qmp;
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
    for drive in machine.drives.iter().filter(|drive| !drive.empty) {
        frontends::open_disk(&drive.place.vdev(), false)?;
    }
    let taps = machine.nics.iter().map(frontends::open_tap).collect::<Result<Vec<_>>>()?;
    if machine.pc.vnc {
        let screen = Screen::offer(machine.toolstack, &mut store)?;
        spawn(|| screen.serve());
    }
    if machine.pc.uefi {
        let volume = frontends::open_disk(NVRAM_VDEV, true)?;
        let mut flash = Flash::open(volume, &fs::read(flash::EMPTY_STORE)?)?;
        let server = IoServer::claim(machine.guest, flash::ADDRESSES)?;
        spawn(move || server.serve(&mut flash));
    }
    fs::write(last_resort::PATH, last_resort::rom())?;

    let (monitor, qemus_end) = UnixStream::pair()?;
    fcntl_setfd(&qemus_end, FdFlags::empty())?;
    let files = Vec::from_iter(taps.iter().map(AsRawFd::as_raw_fd));
    let options = options::of(&machine, &files, qemus_end.as_raw_fd());
    let options = [options, vcpus::prepare(machine.vcpus)?].concat();
    let qemu = Command::new(QEMU).args(options).stdin(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut qemu = qemu.context("cannot start QEMU")?;
    spawn(|| requests::serve(store, Qmp::new(monitor)?));
    for line in BufReader::new(qemu.stderr.take().context("no pipe")?).split(b'\n') {
        let line = line?;
        if !line.starts_with(HARMLESS) {
            linux_agent::log!("{}\r", String::from_utf8_lossy(&line));
        }
    }
    bail!("QEMU has ended with {}", qemu.wait()?)
}

/// Starts a thread that the guest cannot do without.
fn spawn(work: impl FnOnce() -> Result<Infallible> + Send + 'static) {
    std::thread::spawn(|| {
        let Err(error) = work();
        linux_agent::crash(&error)
    });
}
