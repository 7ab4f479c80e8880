//! The lab: a host's image booted in QEMU, with disks that outlive it.
//!
//! One lab of one or two hosts runs for each state folder, and keeps its files in `lab/` there. It
//! trusts those files. It gives a host no way out but the ports in [`network`].

mod backlog;
pub mod cables;
mod cache;
mod database;
mod disks;
mod down;
pub mod drive;
pub mod icount;
mod machine;
pub mod network;
mod outside;
mod pair;
mod process;
mod qemu;
mod serial;
pub mod switch;
mod up;

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xoar_client::state;

use process::Process;
pub use qemu::Monitor;

/// Holds [`Running`].
const RUNNING: &str = "running.json";

/// One host's place in a lab.
#[derive(Clone)]
pub struct Lab {
    home: PathBuf,
    /// Has what the hosts share: the database, the credentials, the forwards and the networks.
    shared: PathBuf,
    /// Has this host's own files. The first host's is the shared one.
    folder: PathBuf,
    /// 1 or 2.
    number: u8,
}

/// How the machine starts. The default is a BIOS and a USB stick.
#[derive(Clone, Copy, Default)]
pub struct Boot {
    pub uefi: bool,
    pub cd: bool,
    /// The machine has neither an image nor GRUB, and is tuned for the emulator's speed.
    pub quick: bool,
    /// The machine has one CPU, and counts its instructions; see [`icount`].
    pub icount: bool,
}

/// What `xoar image` has made of the host.
#[derive(Clone)]
pub struct ReadyImage {
    pub iso: PathBuf,
    pub credentials: PathBuf,
}

#[derive(Clone)]
pub struct Options<'a> {
    pub host_folder: &'a Path,
    pub boot: Boot,
    /// Boots this as a real machine would: new disks are blank, and there is no database.
    pub image: Option<ReadyImage>,
    /// The hosts are on networks that they can share with another.
    pub paired: bool,
    /// Files to put on the first host's disks, in place of any volumes of those names.
    pub volumes: &'a [(String, PathBuf)],
    /// QEMU ends when the calling thread does.
    pub attached: bool,
    /// Whether the host sends its audit log to a private PostgreSQL.
    pub audit: bool,
    pub timeout: Duration,
    pub progress: &'a dyn Fn(&str),
    /// Whether to give the boot up.
    pub cancelled: &'a dyn Fn() -> bool,
}

/// What is stored about a lab that has been started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Running {
    pub host: String,
    pub qemu: Process,
    /// One for each Toolstack, the host's first.
    pub contexts: Vec<String>,
    /// Whether it was started as one of two hosts.
    #[serde(default)]
    pub paired: bool,
}

impl Lab {
    /// The lab's first host, or its only one.
    pub fn new(home: &Path) -> Self {
        Self { home: home.into(), shared: home.join("lab"), folder: home.join("lab"), number: 1 }
    }

    /// The places of the first and the second host, whether or not they run.
    pub fn hosts(&self) -> [Self; 2] {
        let second = Self { folder: self.shared.join("2"), number: 2, ..self.clone() };
        [Self::new(&self.home), second]
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    /// Keeps other processes from starting or ending what the hosts share while the result lives.
    fn lock_shared_parts(&self) -> Result<File> {
        let path = self.shared.join("lock");
        let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
        lock.with_context(|| format!("cannot lock {}", path.display()))
    }

    pub fn serial_log(&self) -> PathBuf {
        self.folder.join("serial.log")
    }

    /// The host's serial line. QEMU serves one connection at a time.
    pub fn serial_line(&self) -> Result<UnixStream> {
        qemu::connect(&self.folder, qemu::SERIAL)
    }

    /// The host, if its QEMU runs.
    pub fn alive(&self) -> Result<Option<Running>> {
        Ok(self.running()?.filter(|running| running.qemu.is_alive()))
    }

    /// The host that was started and not taken down. Its QEMU may have ended.
    pub fn running(&self) -> Result<Option<Running>> {
        Ok(state::read(&self.folder.join(RUNNING))?)
    }
}
