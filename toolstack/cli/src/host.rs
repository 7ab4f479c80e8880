//! The host as a whole: its description, its log, its store and its power.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::json;
use xoar_api::{
    Clock, Dmesg, HostInfo, Power, PowerAction, Route, StoreCounters, StoreNode, StoreQuery,
};

use crate::guests::Deadline;
use crate::output::{self, field};
use crate::session::{Session, seconds};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Stop the guests, the disks and the audit log, and power off
    #[command(alias = "poweroff")]
    PowerOff {
        /// How long guests have to shut down before they are destroyed
        #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "60")]
        grace: Duration,
    },
    /// Stop the guests, the disks and the audit log, and boot again
    Reboot {
        /// How long guests have to shut down before they are destroyed
        #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "60")]
        grace: Duration,
        /// Wait until the host is ready again, for this long at most
        #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
        #[arg(num_args = 0..=1, default_missing_value = "600")]
        wait: Option<Duration>,
    },
    /// Set the host's clock, also for its later boots
    SetClock {
        /// In UTC, such as 2030-01-31T12:00:00Z; the default is this machine's time
        #[arg(value_parser = Clock::parse)]
        time: Option<Clock>,
    },
    /// Wait until the Toolstack answers
    Wait {
        #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "600")]
        timeout: Duration,
    },
}

#[derive(clap::Args)]
pub struct Store {
    /// The subtree to print; the default is all that this Toolstack may read
    path: Option<String>,
    /// Print XenStore's counters instead
    #[arg(long, conflicts_with = "path")]
    counters: bool,
}

pub fn run(session: &Session, command: &Command) -> Result<()> {
    let client = session.client()?;
    let power = |action, grace: Duration| {
        client
            .send::<()>(&Route::Power, &Power { action, grace_ms: Some(grace.as_millis() as u64) })
    };
    match *command {
        Command::PowerOff { grace } => power(PowerAction::Poweroff, grace)?,
        Command::Reboot { grace, wait } => {
            let before: HostInfo = client.call(&Route::Host)?;
            power(PowerAction::Reboot, grace)?;
            if let Some(timeout) = wait {
                await_boot(session, Some(&before.boot_id), timeout)?;
            }
        }
        Command::SetClock { time } => {
            // The handshake comes first, so that it does not make the time late.
            client.call::<HostInfo>(&Route::Host)?;
            client.send(&Route::SetClock, &time.unwrap_or_else(|| Clock::at(SystemTime::now())))?
        }
        Command::Wait { timeout } => await_boot(session, None, timeout)?,
    }
    session.done()
}

/// Waits for an answer from any boot but `old_boot`.
fn await_boot(session: &Session, old_boot: Option<&str>, timeout: Duration) -> Result<()> {
    let client = session.client_with(timeout.min(Duration::from_secs(20)))?;
    let deadline = Deadline::after(Some(timeout));
    loop {
        match client.call::<HostInfo>(&Route::Host) {
            Ok(host) if Some(&*host.boot_id) != old_boot => return Ok(()),
            Ok(_) | Err(xoar_client::Error::Unreachable(..)) => {}
            Err(error) => return Err(error.into()),
        }
        deadline.check().context("the host is not ready")?;
        std::thread::sleep(Duration::from_secs(1));
    }
}

pub fn info(session: &Session) -> Result<()> {
    let host: HostInfo = session.client()?.call(&Route::Host)?;
    let mib = |kib: u64| json!(kib >> 10);
    let fields = [
        ("host", json!(host.host)),
        ("machine", json!("x86_64")),
        ("nr_cpus", json!(host.nr_cpus)),
        ("virt_caps", json!(host.virt_caps.join(" "))),
        ("total_memory", mib(host.memory.total_kib)),
        ("free_memory", mib(host.memory.free_kib)),
        ("service_memory", mib(host.memory.service_kib)),
        ("snapshot_memory", mib(host.memory.snapshot_kib)),
        ("image_memory", mib(host.memory.image_kib)),
        ("xen_version", json!(host.xen_version)),
        ("xoar_version", json!(host.xoar_version)),
        ("toolstack", json!(host.toolstack)),
        ("host_controls", json!(host.host_controls)),
        ("max_guests", json!(host.max_guests)),
        ("max_guest_memory", json!(host.max_guest_memory_mib)),
        ("boot_id", json!(host.boot_id)),
        ("uptime", json!(host.uptime_ns / 1_000_000_000)),
        ("time", json!(Clock { wallclock_ns: host.wallclock_ns }.to_string())),
    ];
    let mut object = json!(host);
    for (key, value) in &fields {
        if object.get(key).is_none() {
            object[key] = value.clone();
        }
    }
    session.show(&object, |_| {
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            field(key, value.as_str().map_or_else(|| value.to_string(), String::from));
        }
    })
}

pub fn dmesg(session: &Session) -> Result<()> {
    let log: Dmesg = session.client()?.call(&Route::Dmesg)?;
    session.show(&log, |log| output::text(&log.text))
}

pub fn store(session: &Session, Store { path, counters }: Store) -> Result<()> {
    let client = session.client()?;
    if counters {
        let counters: StoreCounters = client.call(&Route::StoreCounters)?;
        return session
            .show(&counters, |all| all.iter().for_each(|(key, count)| field(key, count)));
    }
    let nodes: Vec<StoreNode> = client.call(&Route::Store(StoreQuery { path }))?;
    session.show(&nodes, |nodes| {
        nodes.iter().for_each(|node| say!("{} = {:?}", node.path, node.value))
    })
}
