//! Has a guest write out what it holds for a disk, before the disk is taken from it.
//!
//! The guest is asked and not trusted: one that only pretends loses nothing but its own data.

use std::time::Duration;

use xen_abi::DomId;
use xenstore_client::path::home;

use crate::context::Context;
use crate::device::Device;
use crate::domain::is_paused;
use crate::error::{Error, Result};
use crate::host::PATIENCE;
use crate::lifecycle::Record;
use crate::store::read_foreign;
use crate::xenbus::Ends;

/// How long a guest has to take the request to sync.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// A sync is over when no disk of the guest has had a request in one such period.
const QUIET: Duration = Duration::from_secs(1);
/// It is also over when this disk has had none in so many periods, as the others may never be idle.
const QUIET_ALONE: u32 = 15;

/// Returns once the guest has nothing unwritten for a device, and says whether it had to sync.
pub fn sync(cx: &Context, record: &Record, device: &Device, backend: DomId) -> Result<bool> {
    let ends = cx.ends(record.run.domain, device, backend);
    let Some(info) = cx.live_domain(record)? else { return Ok(false) };
    if !device.is_writable_disk() || !ends.is_connected()? {
        return Ok(false);
    }
    if is_paused(&info) {
        return Err(Error::PausedAtSync);
    }
    // A disk's removal syncs only the file systems that lie directly on it. This request reaches
    // those on LVM or dm-crypt too, but Linux says only that it has begun.
    let request = format!("{}/control/sysrq", home(info.domid));
    cx.store.connect()?.write(&request, "s")?;
    let taken = cx.store.wait_for(&request, ANSWER_TIME, |store| {
        Ok((read_foreign::<String>(store, &request)?.as_deref() != Some("s")).then_some(()))
    })?;
    taken.ok_or(Error::SyncUnanswered)?;

    let mut disks = vec![ends];
    for (other, backend) in
        record.devices().filter(|(it, _)| *it != device && it.is_writable_disk())
    {
        let ends = cx.ends(record.run.domain, other, backend);
        disks.extend(ends.is_connected()?.then_some(ends));
    }
    wait_until_idle(cx, &disks).map(|()| true)
}

/// The first of `disks` is the one that is to go.
fn wait_until_idle(cx: &Context, disks: &[Ends]) -> Result<()> {
    let count = || disks.iter().map(|disk| disk.answered(QUIET)).collect::<Result<Vec<_>>>();
    let clock = &cx.host.clock;
    let (deadline, mut before, mut quiet) = (clock.now() + PATIENCE, count()?, 0);
    while clock.now() < deadline {
        clock.sleep(QUIET);
        let now = count()?;
        let is_idle = |index: usize| now[index].is_some() && now[index] == before[index];
        quiet = if is_idle(0) { quiet + 1 } else { 0 };
        if quiet == QUIET_ALONE || (0..now.len()).all(is_idle) {
            return Ok(());
        }
        before = now;
    }
    Err(Error::DiskBusy)
}
