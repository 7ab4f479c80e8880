//! The `/init` of a QemuVM: runs Debian's QEMU for one HVM guest, on this VM's own disks and vifs.
//!
//! The guest may take QEMU over, so nothing relies on this VM: Xen limits it to that one guest.
//! Its console is the guest's serial port. When QEMU ends, the VM crashes.

mod flash;
mod frontends;
mod last_resort;
mod options;
mod parking;
mod qmp;
mod requests;
mod screen;
mod vcpus;

use std::convert::Infallible;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use linux_agent::{EmulatedGuest, IoServer};
use rustix::io::{FdFlags, fcntl_setfd};
use vm_settings::qemu::{MACHINE, Machine, NVRAM_VDEV};
use xenstore_client::{Client, Xenbus};

use flash::Flash;
use parking::Parking;
use qmp::Qmp;
use requests::Devices;
use screen::Screen;

const QEMU: &str = "/usr/libexec/xen-qemu-system-i386";
/// QEMU tries to give domain 0 the nodes of PV backends that it is never asked for, and says of a
/// guest that has arrived that it has its memory already.
const HARMLESS: [&[u8]; 3] = [
    b"xen be core: xs_set_permissions",
    b"xen_ram_alloc: do not alloc",
    b"Replacing a dummy mapcache",
];

fn main() {
    let Err(error) = linux_agent::start().and_then(|()| emulate());
    linux_agent::crash(&error)
}

fn emulate() -> Result<Infallible> {
    let mut store = Client::open()?;
    let machine = await_machine(&mut store)?;
    let (parking, parked) = Parking::open(&machine)?;
    let (header, state) = parked.unzip();
    for drive in machine.drives.iter().filter(|drive| !drive.empty) {
        frontends::open_disk(&drive.place.vdev(), false)?;
    }
    let taps = machine.nics.iter().map(frontends::open_tap).collect::<Result<Vec<_>>>()?;
    if machine.pc.vnc {
        let screen = Screen::offer(machine.toolstack, &mut store)?;
        spawn(|| screen.serve());
    }
    let mode = header.as_ref().map(|it| it.flash).unwrap_or_default();
    let flash = machine.pc.uefi.then(|| serve_flash(machine.guest, mode)).transpose()?;
    fs::write(last_resort::PATH, last_resort::rom())?;

    let (monitor, qemus_end) = UnixStream::pair()?;
    fcntl_setfd(&qemus_end, FdFlags::empty())?;
    let files = Vec::from_iter(taps.iter().map(AsRawFd::as_raw_fd));
    let options = options::of(&machine, &files, qemus_end.as_raw_fd());
    let mut options = [options, vcpus::prepare(machine.vcpus, header.map(|it| it.vcpus))?].concat();
    if let Some(state) = state {
        fs::write(requests::STATE, state)?;
        let file = fs::File::open(requests::STATE)?;
        fcntl_setfd(&file, FdFlags::empty())?;
        // The guest may yet stay at its source, so the network is told only when it goes on.
        let more =
            format!("-S -global migration.announce-rounds=0 -incoming fd:{}", file.into_raw_fd());
        options.extend(more.split(' ').map(String::from));
    }
    let qemu = Command::new(QEMU).args(options).stdin(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut qemu = qemu.context("cannot start QEMU")?;
    spawn(|| requests::serve(store, Devices { qmp: Qmp::new(monitor)?, parking, flash }));
    for line in BufReader::new(qemu.stderr.take().context("no pipe")?).split(b'\n') {
        let line = line?;
        if !HARMLESS.iter().any(|start| line.starts_with(start)) {
            linux_agent::log!("{}\r", String::from_utf8_lossy(&line));
        }
    }
    bail!("QEMU has ended with {}", qemu.wait()?)
}

/// The QemuVM of a guest that migrates here boots ahead of it, which shortens the downtime.
fn await_machine(store: &mut Client<Xenbus>) -> Result<Machine> {
    store.watch(MACHINE, MACHINE)?;
    loop {
        store.wait_event()?;
        if let Some(machine) = store.read_text(MACHINE)? {
            return Ok(serde_json::from_str(&machine)?);
        }
    }
}

fn serve_flash(guest: u16, mode: flash::Mode) -> Result<Arc<Mutex<Flash>>> {
    let volume = frontends::open_disk(NVRAM_VDEV, true)?;
    let flash = Arc::new(Mutex::new(Flash::open(volume, &fs::read(flash::EMPTY_STORE)?, mode)?));
    let (server, served) =
        (IoServer::claim(EmulatedGuest::open(guest)?, flash::ADDRESSES)?, flash.clone());
    spawn(move || server.serve(&served));
    Ok(flash)
}

/// Starts a thread that the guest cannot do without.
fn spawn(work: impl FnOnce() -> Result<Infallible> + Send + 'static) {
    std::thread::spawn(|| {
        let Err(error) = work();
        linux_agent::crash(&error)
    });
}
