//! This VM's own disks and vifs, which Linux sets up some time after the Toolstack has plugged them.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use linux_agent::network;
use rustix::io::{FdFlags, fcntl_setfd};
use vm_settings::qemu::Nic;

/// The Toolstack has given up by then.
const PATIENCE: Duration = Duration::from_secs(150);

pub fn open_disk(vdev: &str, writable: bool) -> Result<File> {
    let open = || File::options().read(true).write(writable).open(format!("/dev/{vdev}")).ok();
    until(open).with_context(|| format!("{vdev} has not appeared"))
}

/// Waits until Linux has no frontend for one of the disks `xvda` to `xvdp`.
pub fn await_removal(vdev: &str) -> Result<()> {
    let devid = 202 << 8 | u32::from(vdev.as_bytes()[3] - b'a') << 4;
    let is_gone = || !fs::exists(format!("/sys/devices/vbd-{devid}")).unwrap_or(true);
    ensure!(until(|| is_gone().then_some(())).is_some(), "{vdev} has not gone");
    Ok(())
}

/// Returns a file that QEMU inherits.
pub fn open_tap(nic: &Nic) -> Result<File> {
    let folder = format!("/sys/devices/vif-{}/net", nic.devid);
    let interface = until(|| {
        let name = fs::read_dir(&folder).ok()?.next()?.ok()?.file_name().into_string().ok()?;
        // Linux makes an interface's folder before the files in it.
        network::index(&name).is_ok().then_some(name)
    });
    let tap = network::open_tap(&interface.context("a vif has not appeared")?)?;
    fcntl_setfd(&tap, FdFlags::empty())?;
    Ok(tap)
}

fn until<T>(look: impl Fn() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match look() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            found => return found,
        }
    }
}
