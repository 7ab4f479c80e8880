//! `xoar list`: guests, service VMs or stored guests.

use anyhow::Result;
use xoar_api::{DomainState, Guest, Route, Service, StoredGuest};
use xoar_client::Client;

use crate::output::table;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Options {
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

pub fn run(session: &Session, options: &Options) -> Result<()> {
    const HEADER: &str =
        "Name                                        ID   Mem VCPUs\tState\tTime(s)";
    let client = session.client()?;
    let json = session.json || options.long;
    if options.stored {
        let stored = fetch(&client, &options.names, Route::StoredGuests, Route::StoredGuest)?;
        if json {
            return Ok(crate::output::json(&stored)?);
        }
        print_stored(&stored);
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
            let row = row(&vm.name, vm.domid, vm.memory_mib, vm.vcpus, vm.state, vm.cpu_ns);
            say!("{row}{}", if vm.waits_for_space { "  waits for disk space" } else { "" });
        }
    }
    Ok(())
}

/// Each of `names`, or all if there are none.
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

fn print_stored(guests: &[StoredGuest]) {
    let rows = guests.iter().map(|guest| {
        [
            guest.name.clone(),
            guest.domid.map(|domid| domid.to_string()).unwrap_or_default(),
            if guest.autostart { "yes" } else { "no" }.into(),
            guest.order.to_string(),
            guest.error.clone().unwrap_or_default(),
        ]
    });
    table(["Name", "ID", "Autostart", "Order", "Error"], rows);
}
