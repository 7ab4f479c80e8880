//! `xoar host`: the host's power, its clock, and draining it.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use xoar_api::{Clock, HostInfo, Power, PowerAction, Route};
use xoar_client::Client;

use crate::session::Session;
use crate::time::{Deadline, seconds};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Stop the guests, the disks and the audit log, and power off
    #[command(alias = "poweroff")]
    PowerOff(Ending),
    /// Stop the guests, the disks and the audit log, and boot again
    Reboot {
        #[command(flatten)]
        ending: Ending,
        /// Wait until the host is ready again, for this long at most
        #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
        #[arg(num_args = 0..=1, default_missing_value = "600")]
        wait: Option<Duration>,
    },
    /// Set the host's clock, also for its later boots; one with an audit database follows that
    SetClock {
        /// Such as 2030-01-31T12:00:00Z or "2030-01-31 14:00 UTC+2", and with no offset in UTC; the
        /// default is this machine's time
        #[arg(value_parser = Clock::parse)]
        time: Option<Clock>,
    },
    /// Migrate every running guest away, each to the first of the hosts that takes it
    Drain {
        #[arg(value_name = "CONTEXT", required = true)]
        targets: Vec<String>,
    },
    /// Wait until the Toolstack answers
    Wait {
        #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "600")]
        timeout: Duration,
    },
    #[command(flatten)]
    Image(crate::update::Command),
}

#[derive(Clone, Copy, clap::Args)]
pub struct Ending {
    /// How long guests have to shut down before they are destroyed
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "60")]
    pub grace: Duration,
    /// Go ahead although audit records would be lost
    #[arg(long)]
    force: bool,
}

pub fn run(session: &Session, command: &Command) -> Result<()> {
    let power = |action, ending| power(&session.client()?, action, ending);
    match *command {
        Command::Image(ref command) => return crate::update::run(session, command),
        Command::Drain { ref targets } => return crate::moves::migrate::drain(session, targets),
        Command::PowerOff(ending) => power(PowerAction::Poweroff, ending)?,
        Command::Reboot { ending, wait } => {
            let before: HostInfo = session.client()?.call(&Route::Host)?;
            power(PowerAction::Reboot, ending)?;
            if let Some(timeout) = wait {
                await_boot(session, Some(&before.boot_id), timeout)?;
            }
        }
        Command::SetClock { time } => {
            let client = session.client()?;
            // The handshake comes first, so that it does not make the time late.
            let host: HostInfo = client.call(&Route::Host)?;
            let time = time.unwrap_or_else(|| Clock::at(SystemTime::now()));
            client.send::<()>(&Route::SetClock, &time)?;
            if let Some(database) = host.audit.and_then(|audit| audit.database) {
                note!("note: whenever the host reaches {database}, it takes that database's time");
            }
        }
        Command::Wait { timeout } => await_boot(session, None, timeout)?,
    }
    session.done()
}

pub fn power(client: &Client, action: PowerAction, Ending { grace, force }: Ending) -> Result<()> {
    let grace_ms = Some(grace.as_millis() as u64);
    Ok(client.send(&Route::Power, &Power { action, grace_ms, force })?)
}

/// Waits for an answer from any boot but `old_boot`.
pub fn await_boot(session: &Session, old_boot: Option<&str>, timeout: Duration) -> Result<()> {
    let client = session.client_with(timeout.min(Duration::from_secs(20)))?;
    let deadline = Deadline::after(Some(timeout));
    loop {
        match client.call::<HostInfo>(&Route::Host) {
            Ok(host) if Some(&*host.boot_id) != old_boot => {
                crate::update::warn_of_trial(&host);
                return Ok(());
            }
            Ok(_) | Err(xoar_client::Error::Unreachable(..)) => {}
            Err(error) => return Err(error.into()),
        }
        deadline.check().context("the host is not ready")?;
        std::thread::sleep(Duration::from_secs(1));
    }
}
