//! `xoar shutdown`, `reboot` and `wait`: asking for a guest's end, and waiting for it.

use std::time::Duration;

use anyhow::{Result, bail};
use xoar_api::{ExitReason, Guest, GuestAction, Route};

use super::exit::await_exit;
use super::list::fetch;
use crate::console;
use crate::output::{Failure, word};
use crate::session::Session;
use crate::time::{Deadline, seconds};

#[derive(clap::Args)]
pub struct Stop {
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    guest: Option<String>,
    /// Every guest of this Toolstack
    #[arg(short, long)]
    all: bool,
    /// Wait until it has happened
    #[arg(short, long)]
    wait: bool,
    /// As in xl; an HVM guest with no PV drivers always gets the power button
    #[arg(short = 'F', hide = true)]
    _fallback: bool,
    /// Give up waiting after this long, with status 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds, requires = "wait")]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Wait {
    guest: String,
    /// Wait for this text on the guest's console
    #[arg(long = "for", value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    text: Option<String>,
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

pub fn stop(session: &Session, options: &Stop, action: GuestAction) -> Result<()> {
    let client = session.client()?;
    let deadline = Deadline::after(options.timeout);
    let guests: Vec<Guest> = fetch(&client, options.guest.as_slice(), Route::Guests, Route::Guest)?;
    let verb = if action == GuestAction::Reboot { "Rebooting" } else { "Shutting down" };
    let (mut asked, mut failures) = (Vec::new(), Vec::new());
    for guest in guests {
        if !session.json {
            note!("{verb} domain {}", guest.domid);
        }
        match client.call::<()>(&Route::GuestAction(guest.name.clone(), action)) {
            Ok(()) => asked.push(guest),
            Err(error) if options.all && error.is_not_found() => {}
            // One guest that cannot be asked does not spare the others.
            Err(error) if options.all => failures.push(format!("{}: {error}", guest.name)),
            Err(error) => return Err(error.into()),
        }
    }
    for guest in asked.iter().filter(|_| options.wait) {
        let exit = await_exit(&client, &guest.name, Some(guest.serial), deadline)?;
        if let Some(error) = exit.restart_error {
            failures.push(format!("{} did not start again: {error}", exit.name));
        }
    }
    if !failures.is_empty() {
        bail!("{}", failures.join("\n"));
    }
    session.done()
}

pub fn wait(session: &Session, options: &Wait) -> Result<()> {
    let deadline = Deadline::after(options.timeout);
    let Some(text) = &options.text else {
        return await_end(session, &options.guest, None, deadline);
    };
    console::await_text(&session.client()?, &options.guest, text, deadline)?;
    session.done()
}

/// Waits across reboots, and tells how the guest ended by the exit status.
pub fn await_end(
    session: &Session,
    guest: &str,
    serial: Option<u64>,
    deadline: Deadline,
) -> Result<()> {
    let client = session.client()?;
    let mut exit = await_exit(&client, guest, serial, deadline)?;
    while let (ExitReason::Reboot, Some(next)) = (exit.reason, exit.restarted_as) {
        exit = await_exit(&client, &exit.name, Some(next), deadline)?;
    }
    if let Some(error) = &exit.restart_error {
        bail!("{} did not start again: {error}", exit.name);
    }
    if let Some(id) = &exit.transaction {
        return crate::transactions::await_verdict(session, &exit, id, deadline);
    }
    session.show(&exit, |exit| say!("{}", word(exit.reason)))?;
    let status = match exit.reason {
        ExitReason::Poweroff | ExitReason::Reboot => return Ok(()),
        ExitReason::Crash | ExitReason::Watchdog => 3,
        ExitReason::Destroyed => 4,
    };
    let message = exit.boot_error.map(|cause| format!("{} cannot boot: {cause}", exit.name));
    Err(Failure { status, message: message.filter(|_| !session.json) }.into())
}
