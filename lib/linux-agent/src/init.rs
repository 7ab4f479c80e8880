//! The life of process 1: mounts, drivers and settings, then the service.
//!
//! When process 1 ends the kernel panics and tells Xen that the VM has crashed, which after the
//! snapshot is a rollback. So every failure here simply ends the process.

use std::convert::Infallible;
use std::io::Write;
use std::{fmt, fs, process};

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::de::DeserializeOwned;
use vm_settings::Settings;

use crate::modules;

/// Writes one line to the VM's console.
#[macro_export]
macro_rules! log {
    ($($argument:tt)*) => { $crate::write_log(format_args!($($argument)*)) };
}

/// Twice the ports that a domain can have.
const OPEN_FILES: u64 = 8192;

/// Starts the VM and runs `service` in it. An error, or a panic in any thread, crashes the VM.
pub fn run<T: DeserializeOwned>(service: impl FnOnce(Settings<T>) -> Result<Infallible>) -> ! {
    let Err(error) = start().and_then(|()| service(Settings::load()?));
    crash(&error)
}

/// Logs `error` and crashes the VM, from any thread.
pub fn crash(error: &anyhow::Error) -> ! {
    log!("fatal: {error:#}");
    process::exit(1)
}

/// The start-up part of [`run`], for a program that has no settings.
pub fn start() -> Result<()> {
    ensure!(process::id() == 1, "this program runs only as /init of a Xoar service VM");
    std::panic::set_hook(Box::new(|panic| {
        log!("fatal: {panic}");
        process::exit(1);
    }));
    for (kind, folder) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        fs::create_dir_all(folder)?;
        mount(kind, folder, kind, MountFlags::NOSUID | MountFlags::NOEXEC, None)
            .with_context(|| format!("cannot mount {folder}"))?;
    }
    // A backend has a file open for each device, and Linux's usual limit is 1,024.
    setrlimit(Resource::Nofile, Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) })
        .context("cannot raise the limit on open files")?;
    modules::load()
}

/// Use [`log!`].
pub fn write_log(message: fmt::Arguments) {
    // One write for the whole line costs one notification. A VM may have no console at all.
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}
