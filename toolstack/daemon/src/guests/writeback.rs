//! Has a guest write out what it holds for a disk, before the disk is taken from it.
//!
//! The guest is asked and not trusted: one that only pretends loses nothing but its own data.

use std::time::{Duration, Instant};

use xen_abi::sys;
use xenstore_client::path::home;

use super::ledger::Record;
use crate::devices::{Device, Ends};
use crate::error::{Result, refusal};
use crate::store::{self, Store, read_foreign};
use crate::{PATIENCE, Toolstack};

/// How long a guest has to take the request to sync.
const ANSWER_TIME: Duration = Duration::from_secs(20);
/// A sync is over when no disk of the guest has had a request in one such period.
const QUIET: Duration = Duration::from_secs(1);
/// Or when this disk has had none in so many, where the others are never idle.
const QUIET_ALONE: u32 = 15;

fn is_writable(device: &Device) -> bool {
    device.volume().is_some_and(|(_, writable)| writable)
}

impl Toolstack {
    /// Returns once the guest has let go of a disk that it can write to, with nothing unwritten.
    pub(super) fn write_back(&self, record: &Record, device: &Device) -> Result<()> {
        let (ends, mut store) = (Ends::of(record.domid, device), Store::open()?);
        let Ok(info) = self.live_domain_of(record) else { return Ok(()) };
        if !is_writable(device) || !ends.is_connected(&mut store)? {
            return Ok(());
        }
        if info.is(sys::XOAR_STATE_paused) {
            return Err(refusal!(Conflict, "the guest is paused, so it cannot sync"));
        }
        // A disk's removal syncs only the file systems that lie directly on it. This one reaches
        // those on LVM or dm-crypt too, but Linux says only that it has begun.
        let request = format!("{}/control/sysrq", home(record.domid));
        store.write(&request, "s")?;
        let taken = store::wait_for(&request, ANSWER_TIME, |store| {
            Ok((read_foreign::<String>(store, &request)?.as_deref() != Some("s")).then_some(()))
        })?;
        taken.ok_or_else(|| refusal!(Timeout, "the guest does not answer a request to sync"))?;
        wait_until_idle(&mut store, record, device)?;
        ends.withdraw(&mut store, self.domid)
    }
}

fn wait_until_idle(store: &mut Store, record: &Record, device: &Device) -> Result<()> {
    let mut disks = vec![Ends::of(record.domid, device)];
    for other in record.devices.iter().filter(|other| *other != device && is_writable(other)) {
        let ends = Ends::of(record.domid, other);
        disks.extend(ends.is_connected(store)?.then_some(ends));
    }
    let mut count = || -> Result<Vec<Option<u32>>> {
        disks.iter().map(|disk| disk.answered(store, QUIET)).collect()
    };
    let (deadline, mut before, mut quiet) = (Instant::now() + PATIENCE, count()?, 0);
    while Instant::now() < deadline {
        std::thread::sleep(QUIET);
        let now = count()?;
        let is_idle = |index: usize| now[index].is_some() && now[index] == before[index];
        quiet = if is_idle(0) { quiet + 1 } else { 0 };
        if quiet == QUIET_ALONE || (0..now.len()).all(is_idle) {
            return Ok(());
        }
        before = now;
    }
    Err(refusal!(Timeout, "the guest keeps using it; unmount it there"))
}
