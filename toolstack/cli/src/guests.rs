//! Creating, listing, stopping and waiting for guests, with `xl`'s flags and columns.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use xoar_api::{
    CreateGuest, Created, DomainState, ErrorKind, Exit, ExitReason, Guest, GuestAction, Route,
    Service, WaitQuery,
};
use xoar_client::Client;
use xoar_config::Source;

use crate::console::{self, POLL};
use crate::output::{Failure, word};
use crate::session::{Session, seconds};

#[derive(clap::Args)]
pub struct Create {
    /// The config file, and key=value settings that override it
    #[arg(value_name = "FILE|KEY=VALUE", required_unless_present = "defconfig")]
    words: Vec<String>,
    /// The config file, whatever its name looks like
    #[arg(short = 'f', long, value_name = "FILE")]
    defconfig: Option<PathBuf>,
    /// Attach to the guest's console
    #[arg(short, long)]
    console: bool,
    /// Leave the guest paused
    #[arg(short, long)]
    paused: bool,
    /// Print the config as it is read, and create nothing
    #[arg(short = 'n', long)]
    dryrun: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
}

#[derive(clap::Args)]
pub struct List {
    /// Only these
    names: Vec<String>,
    /// List the service VMs instead
    #[arg(long)]
    services: bool,
    /// The same as --json
    #[arg(short, long)]
    long: bool,
}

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

pub fn create(session: &Session, options: &Create) -> Result<()> {
    let (file, overrides) = match (&options.defconfig, options.words.as_slice()) {
        (Some(file), overrides) => (Some(file.clone()), overrides),
        (None, [file, overrides @ ..]) if !file.contains('=') => (Some(file.into()), overrides),
        (None, overrides) => (None, overrides),
    };
    let source = match &file {
        Some(file) => Source::read(file)?,
        None => Source::new("the command line", ""),
    };
    if let Some(file) = file.filter(|_| !options.quiet && !session.json && !options.dryrun) {
        note!("Parsing config from {}", file.display());
    }
    let checked = xoar_config::Guest::parse(&source, overrides)?;
    checked.value.runnable()?;
    for warning in &checked.warnings {
        note!("{warning}");
    }
    if options.dryrun {
        return Ok(crate::output::json(&checked.value)?);
    }
    let request = CreateGuest {
        config: source.text().to_owned(),
        overrides: overrides.to_vec(),
        paused: options.paused,
    };
    let Created { guest, warnings } = session.client()?.send(&Route::CreateGuest, &request)?;
    let shown = |warning: &&String| checked.warnings.iter().any(|w| warning.contains(&w.message));
    for warning in warnings.iter().filter(|warning| !shown(warning)) {
        note!("warning: {warning}");
    }
    session.show(&guest, |_| ())?;
    if options.console {
        console::attach(session, &guest.name, Some(guest.serial), None)
    } else {
        Ok(())
    }
}

pub fn list(session: &Session, options: &List) -> Result<()> {
    const HEADER: &str =
        "Name                                        ID   Mem VCPUs\tState\tTime(s)";
    let client = session.client()?;
    let json = session.json || options.long;
    if options.services {
        let services: Vec<Service> =
            fetch(&client, &options.names, Route::Services, Route::Service)?;
        if json {
            return Ok(crate::output::json(&services)?);
        }
        say!("{HEADER}  Class          Restarts");
        for vm in &services {
            let row = row(&vm.name, vm.domid, vm.memory_mib, vm.vcpus, vm.state, vm.cpu_ns);
            say!("{row}  {:<14} {:>8}", vm.class, vm.restarts);
        }
    } else {
        let guests: Vec<Guest> = fetch(&client, &options.names, Route::Guests, Route::Guest)?;
        if json {
            return Ok(crate::output::json(&guests)?);
        }
        say!("{HEADER}");
        for vm in &guests {
            say!("{}", row(&vm.name, vm.domid, vm.memory_mib, vm.vcpus, vm.state, vm.cpu_ns));
        }
    }
    Ok(())
}

fn fetch<T: serde::de::DeserializeOwned>(
    client: &Client,
    names: &[String],
    all: Route,
    one: fn(String) -> Route,
) -> Result<Vec<T>, xoar_client::Error> {
    match names {
        [] => client.call(&all),
        names => names.iter().map(|name| client.call(&one(name.clone()))).collect(),
    }
}

fn row(name: &str, domid: u16, mib: u64, vcpus: u16, state: DomainState, cpu_ns: u64) -> String {
    let flags = match state {
        DomainState::Running => "r-----",
        DomainState::Blocked => "-b----",
        DomainState::Paused | DomainState::Held => "--p---",
        DomainState::Shutdown => "---s--",
        DomainState::Restarting | DomainState::Upgrading => "---sr-",
        DomainState::Crashed => "---sc-",
        DomainState::Dying => "-----d",
    };
    format!("{name:<40} {domid:>5} {mib:>5} {vcpus:>5}     {flags}  {:>8.1}", cpu_ns as f64 / 1e9)
}

pub fn identify<T: Display + Serialize>(
    session: &Session,
    guest: String,
    part: fn(Guest) -> T,
) -> Result<()> {
    let guest = session.client()?.call(&Route::Guest(guest))?;
    session.show(&part(guest), |part| say!("{part}"))
}

pub fn destroy(session: &Session, guest: String) -> Result<()> {
    session.client()?.call::<()>(&Route::DestroyGuest(guest))?;
    session.done()
}

pub fn act(session: &Session, guest: String, action: GuestAction) -> Result<()> {
    session.client()?.call::<()>(&Route::GuestAction(guest, action))?;
    session.done()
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
            Err(xoar_client::Error::Refused(refusal))
                if options.all && refusal.kind == ErrorKind::NotFound => {}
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
    let client = session.client()?;
    let deadline = Deadline::after(options.timeout);
    if let Some(text) = &options.text {
        console::await_text(&client, &options.guest, text, deadline)?;
        return session.done();
    }
    let mut exit = await_exit(&client, &options.guest, None, deadline)?;
    while let (ExitReason::Reboot, Some(next)) = (exit.reason, exit.restarted_as) {
        exit = await_exit(&client, &exit.name, Some(next), deadline)?;
    }
    if let Some(error) = &exit.restart_error {
        bail!("{} did not start again: {error}", exit.name);
    }
    session.show(&exit, |exit| say!("{}", word(exit.reason)))?;
    let status = match exit.reason {
        ExitReason::Poweroff | ExitReason::Reboot => return Ok(()),
        ExitReason::Crash | ExitReason::Watchdog => 3,
        ExitReason::Destroyed => 4,
    };
    Err(Failure { status, message: None }.into())
}

fn await_exit(
    client: &Client,
    guest: &str,
    serial: Option<u64>,
    deadline: Deadline,
) -> Result<Exit> {
    loop {
        let query = WaitQuery { serial, wait_ms: deadline.next_wait_ms() };
        if let Some(exit) = client.call(&Route::WaitGuest(guest.into(), query))? {
            return Ok(exit);
        }
        deadline.check().with_context(|| format!("{guest} still runs"))?;
    }
}

/// When to give up a wait, if ever.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.map(|timeout| Instant::now() + timeout))
    }

    pub fn next_wait_ms(self) -> u64 {
        let left = self.0.map_or(POLL, |end| end.saturating_duration_since(Instant::now()));
        left.min(POLL).as_millis() as u64
    }

    pub fn check(self) -> Result<(), Failure> {
        match self.0 {
            Some(end) if Instant::now() >= end => {
                Err(Failure { status: 124, message: Some("the time ran out".into()) })
            }
            _ => Ok(()),
        }
    }
}
