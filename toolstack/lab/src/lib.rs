//! The lab: a host's image booted in QEMU, with disks that outlive it.
//!
//! One lab runs for each state folder, and keeps its files in `lab/` there. It trusts those
//! files. It gives the host in it no way out but the ports in [`network`].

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
mod process;
mod qemu;
mod serial;
mod up;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xoar_client::state;

use process::Process;
pub use qemu::Monitor;

/// Holds [`Running`].
const RUNNING: &str = "running.json";

pub struct Lab {
    home: PathBuf,
    folder: PathBuf,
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
pub struct ReadyImage {
    pub iso: PathBuf,
    pub credentials: PathBuf,
}

pub struct Options<'a> {
    pub host_folder: &'a Path,
    pub boot: Boot,
    /// Boots this as a real machine would: new disks are blank, and there is no database.
    pub image: Option<ReadyImage>,
    /// Files to put on the disks, in place of any volumes of those names.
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
}

impl Lab {
    pub fn new(home: &Path) -> Self {
        Self { home: home.into(), folder: home.join("lab") }
    }

    pub fn serial_log(&self) -> PathBuf {
        self.folder.join("serial.log")
    }

    /// The host's serial line. QEMU serves one connection at a time.
    pub fn serial_line(&self) -> Result<UnixStream> {
        qemu::connect(&self.folder, qemu::SERIAL)
    }

    /// The lab that was started and not taken down. Its QEMU may have ended.
    pub fn running(&self) -> Result<Option<Running>> {
        Ok(state::read(&self.folder.join(RUNNING))?)
    }
}
