//! The `/init` of a Toolstack VM: serves the API, and runs the guests that it has had built.
//!
//! It trusts Xen, XenStore, the Builder and its settings. It trusts backends and the Console only
//! with their own jobs, and guests and their images with nothing. Its own checks give good
//! messages; what it may do is Xen's decision.

mod access;
mod audit;
mod builder;
mod channel;
mod console;
mod devices;
mod domain;
mod error;
mod events;
mod followers;
mod guests;
mod host;
mod https;
mod json;
mod kept;
mod kernel;
mod management;
mod metrics;
mod power;
mod routes;
mod screen;
mod serial;
mod services;
mod storage;
mod store;
mod sync;
mod toolstack;

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use linux_agent::log;

use domain::{is_called, is_driver, mib};
use toolstack::{Settings, Toolstack, spawn_vital};

/// How long another domain gets for one step. It only bounds a failure, so it is generous.
const PATIENCE: Duration = Duration::from_secs(120);

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [role, length] = arguments.as_slice()
        && let (kernel::confined::ROLE, Ok(length)) = (role.as_str(), length.parse())
    {
        return kernel::confined::main(length);
    }
    linux_agent::run(serve)
}

fn serve(settings: Settings) -> anyhow::Result<Infallible> {
    // An unpacker reserves more than it touches; see `kernel::confined` for its limits.
    std::fs::write("/proc/sys/vm/overcommit_memory", "1").context("cannot allow overcommit")?;
    let tls = https::Tls::new(&settings.service.tls)?;
    https::raise_limits()?;
    let restarts = linux_agent::snapshot()?;

    let toolstack = &*Box::leak(Box::new(Toolstack::open(settings, restarts)?));
    toolstack.remove_own_devices().context("cannot remove the last life's devices")?;
    if toolstack.host_controls {
        std::thread::spawn(|| toolstack.serve_serial_line());
    }
    std::thread::spawn(|| toolstack.resume_from_disk());
    std::thread::spawn(|| toolstack.tend_disks());
    // The Builder may be busy or held, and the API must not wait for it.
    std::thread::spawn(|| {
        if let Err(error) = toolstack.builder.lock().end_stale_build() {
            log!("cannot end the last life's build: {error}");
        }
    });
    if let Some(console) = &toolstack.console {
        std::thread::spawn(|| console.wake_followers());
    }
    toolstack.prepare_for_power_off()?;
    spawn_vital(|| toolstack.watch_guests())?;
    toolstack.start_audit()?;

    toolstack.connect_management().context("cannot connect the management interface")?;
    let port = toolstack.settings.service.management.port;
    let listener = https::listen((std::net::Ipv4Addr::UNSPECIFIED, port).into())?;
    log!("xoar: {} ready", toolstack.settings.name);
    toolstack.access.await_first_reading();
    Ok(https::serve(listener, tls, toolstack)?)
}
