//! What transactions need from the host around them.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use tainted::Tainted;
use volumes::Volume;
use volumes::protocol::Pair;
use xoar_api::ExitReason;
use xoar_config::Disk;
use xoar_guests::guest::Config;

use crate::error::Result;
use crate::record::Record;

pub type HostResult<T> = xoar_guests::Result<T>;

/// The volume that a disk means.
pub struct Found {
    pub volume: String,
    /// These BlkBacks have a volume of that name. There is at least one.
    pub backends: Vec<String>,
    /// It has just been cloned from the disk's `base`.
    pub is_new: bool,
}

/// What has become of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Runs,
    WaitsForRoom,
    Ended(ExitReason),
    /// It is over, and how it ended is no longer known.
    Forgotten,
}

/// What a manifest has refused of the things that a run has sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Breach {
    None,
    /// This names the first of them, if that is still known.
    Some(Option<String>),
    /// The run is over, and its NetBack or its Gate has not given a count.
    Unknown,
}

/// Any call may block, and any thread may make one. A BlkBack is named by its name.
pub trait Host: Send + Sync {
    /// Returns what the host's disk has, with the oldest first.
    fn records(&self) -> HostResult<Vec<Record>>;
    /// Changes the records on the disk, wholly or not at all and one caller at a time.
    fn change_records(&self, change: &mut dyn FnMut(&mut Vec<Record>) -> Result<()>) -> Result<()>;
    /// This differs in each boot of the host.
    fn boot(&self) -> HostResult<String>;
    fn random(&self) -> HostResult<[u8; 6]>;
    /// The host has booted this long after 1970.
    fn boot_ns(&self) -> HostResult<u64>;
    fn is_shutting_down(&self) -> bool;

    fn first_backend(&self) -> HostResult<String>;
    fn resolve(&self, disk: &Disk) -> HostResult<Found>;
    /// Is called for each volume that a commit may write to, with the path that names it.
    fn prepare_to_write(&self, backend: &str, volume: &str, path: &str) -> HostResult<()>;
    /// Names a guest that has reserved a volume.
    fn user_of(&self, backend: &str, volume: &str) -> HostResult<Option<String>>;
    /// Asks BlkBack itself, and remembers no answer.
    fn find(&self, backend: &str, volume: &str) -> HostResult<Option<Volume>>;
    /// Makes snapshots or clones, all at one instant.
    fn copy(&self, backend: &str, pairs: Vec<Pair>, read_only: bool) -> HostResult<()>;
    /// Gives each target its source's content and deletes the sources, in one record of the pool.
    fn replace(&self, backend: &str, pairs: Vec<Pair>) -> HostResult<()>;
    /// Returns ascending ranges outside of which two volumes are the same, and at most `most`.
    fn changed(
        &self,
        backend: &str,
        volumes: [&Volume; 2],
        most: usize,
    ) -> HostResult<Vec<Range<u64>>>;
    /// Makes a volume of that size that starts with `content`.
    fn create_volume(
        &self,
        backend: &str,
        volume: &str,
        bytes: u64,
        content: &[u8],
    ) -> HostResult<()>;
    /// Reads the message at the start of a scratch volume. It is empty if it states no sound length.
    fn read_message(&self, backend: &str, volume: &str) -> HostResult<Tainted<Vec<u8>>>;
    /// Deletes a volume, unless it is gone.
    fn delete(&self, backend: &str, volume: &str) -> HostResult<()>;

    fn create(&self, config: Config, paused: bool) -> HostResult<xoar_api::Guest>;
    /// Destroys the guest of that name, if there is one and it is part of that transaction.
    fn destroy(&self, guest: &str, transaction: &str) -> HostResult<()>;
    fn fate(&self, serial: u64) -> Fate;
    fn breach(&self, serial: u64) -> Breach;
    /// Names the NetBack of a guest's first vif, once that is connected.
    fn netback_of(&self, guest: &str) -> HostResult<Option<String>>;
    fn ask_to_power_off(&self, guest: &str) -> HostResult<()>;

    /// Has Xen add a verdict on a guest to the audit log.
    fn audit(&self, guest: &str, detail: &str, policy: &str) -> HostResult<()>;
    /// Is called when a transaction has begun to wait, or is over.
    fn announce(&self, record: &Record);
    fn log(&self, line: fmt::Arguments);

    /// This rises when a guest ends, a record changes, or a BlkBack's room or guards have news.
    fn news(&self) -> u64;
    /// Returns once [`Host::news`] is no longer `seen`, or after `most`.
    fn await_news(&self, seen: u64, most: Duration);
}
