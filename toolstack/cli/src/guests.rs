//! Creating, listing, stopping and waiting for guests, with `xl`'s flags and columns.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use xoar_api::{
    CreateGuest, Created, DefineGuest, DomainState, ErrorKind, Exit, ExitReason, Guest,
    GuestAction, Rename, Route, Service, WaitQuery,
};
use xoar_client::Client;
use xoar_config::{Checked, Diagnostic, Source};

use crate::console::{self, POLL};
use crate::output::{Failure, word};
use crate::session::{Session, seconds};

/// A config file, as `xl create` takes it.
#[derive(clap::Args)]
pub struct Config {
    /// The config file, and key=value settings that override it
    #[arg(value_name = "FILE|KEY=VALUE", required_unless_present = "defconfig")]
    words: Vec<String>,
    /// The config file, whatever its name looks like
    #[arg(short = 'f', long, value_name = "FILE")]
    defconfig: Option<PathBuf>,
}

/// How a guest is started.
#[derive(clap::Args)]
pub struct Launch {
    /// Attach to the guest's console
    #[arg(short, long)]
    console: bool,
    /// Leave the guest paused
    #[arg(short, long)]
    pub paused: bool,
    /// Stay until the guest ends, and end as `wait` does
    #[arg(short = 'F', long)]
    foreground: bool,
}

#[derive(clap::Args)]
pub struct Create {
    #[command(flatten)]
    config: Config,
    #[command(flatten)]
    launch: Launch,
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
    /// List the configs that are stored on the host instead
    #[arg(long, conflicts_with = "services")]
    stored: bool,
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

impl Config {
    fn parts(&self) -> (Option<PathBuf>, &[String]) {
        match (&self.defconfig, self.words.as_slice()) {
            (Some(file), overrides) => (Some(file.clone()), overrides),
            (None, [file, overrides @ ..]) if !file.contains('=') => (Some(file.into()), overrides),
            (None, overrides) => (None, overrides),
        }
    }

    /// Checks it and shows its warnings, before any host is asked.
    pub fn read(&self) -> Result<(Checked<xoar_config::Guest>, DefineGuest)> {
        let (file, overrides) = self.parts();
        let source = file.map_or_else(|| Ok(Source::new("the command line", "")), Source::read)?;
        let checked = xoar_config::Guest::parse(&source, overrides)?;
        checked.value.runnable()?;
        checked.warnings.iter().for_each(|warning| note!("{warning}"));
        Ok((checked, DefineGuest { config: source.text().into(), overrides: overrides.into() }))
    }
}

pub fn create(session: &Session, options: &Create) -> Result<()> {
    let is_quiet = options.quiet || session.json || options.dryrun;
    if let Some(file) = options.config.parts().0.filter(|_| !is_quiet) {
        note!("Parsing config from {}", file.display());
    }
    let (checked, DefineGuest { config, overrides }) = options.config.read()?;
    if options.dryrun {
        return Ok(crate::output::json(&checked.value)?);
    }
    let request = CreateGuest { config, overrides, paused: options.launch.paused };
    let created = session.client()?.send(&Route::CreateGuest, &request)?;
    follow(session, &options.launch, created, &checked.warnings)
}

/// Goes on from a guest's start. The Toolstack's warnings include those `shown` already.
pub fn follow(
    session: &Session,
    launch: &Launch,
    created: Created,
    shown: &[Diagnostic],
) -> Result<()> {
    let Created { guest, warnings } = created;
    let is_new = |warning: &&String| !shown.iter().any(|old| warning.contains(&old.message));
    warnings.iter().filter(is_new).for_each(|warning| note!("warning: {warning}"));
    if !launch.foreground {
        session.show(&guest, |_| ())?;
    }
    if launch.console {
        console::attach(session, &guest.name, Some(guest.serial), None)?;
    }
    if launch.foreground {
        await_end(session, &guest.name, Some(guest.serial), Deadline::after(None))?;
    }
    Ok(())
}

pub fn list(session: &Session, options: &List) -> Result<()> {
    const HEADER: &str =
        "Name                                        ID   Mem VCPUs\tState\tTime(s)";
    let client = session.client()?;
    let json = session.json || options.long;
    if options.stored {
        let stored = fetch(&client, &options.names, Route::StoredGuests, Route::StoredGuest)?;
        if json {
            return Ok(crate::output::json(&stored)?);
        }
        crate::stored::print(&stored);
    } else if options.services {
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

pub fn fetch<T: serde::de::DeserializeOwned>(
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

/// The state as `xl list` shows it.
pub fn flags(state: DomainState) -> &'static str {
    match state {
        DomainState::Running => "r-----",
        DomainState::Blocked => "-b----",
        DomainState::Paused | DomainState::Held => "--p---",
        DomainState::Shutdown => "---s--",
        DomainState::Restarting | DomainState::Upgrading => "---sr-",
        DomainState::Crashed => "---sc-",
        DomainState::Dying => "-----d",
    }
}

fn row(name: &str, domid: u16, mib: u64, vcpus: u16, state: DomainState, cpu_ns: u64) -> String {
    let flags = flags(state);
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

pub fn rename(session: &Session, guest: String, name: String) -> Result<()> {
    session.client()?.send::<()>(&Route::RenameGuest(guest), &Rename { name })?;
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
    let deadline = Deadline::after(options.timeout);
    let Some(text) = &options.text else {
        return await_end(session, &options.guest, None, deadline);
    };
    console::await_text(&session.client()?, &options.guest, text, deadline)?;
    session.done()
}

/// Waits across reboots, and tells how the guest ended by the exit status.
fn await_end(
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
