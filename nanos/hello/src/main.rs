//! An example unikernel guest: it reads its name from XenStore and greets. It then answers pings,
//! if it has a vif, and echoes what is typed until the end of the line.
#![cfg_attr(nanos, no_std, no_main)]

use nanos::ring::{self, Corrupt};
use nanos::{Boot, Errno, event, log};
use nanos_heap as _;
use nanos_net::{Network, Vif};
use xenstore_client::xenbus::State;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Store(#[from] xenstore_client::Error),
    #[error(transparent)]
    Network(#[from] nanos_net::Error),
    #[error("cannot use the console: {0}")]
    Console(#[from] Errno),
}

nanos::entry!(run);

fn run(boot: Boot) -> Result<(), Error> {
    log::use_console_ring();
    let mut store = nanos_store::open()?;
    let name = store.read_text("name")?.unwrap_or_default();
    let mib = nanos::memory::free_pages() / 256;
    log!("Hello from {name}, with {mib} MiB free and the command line {:?}.", boot.command_line);

    let mut network = None;
    if let Some(vif) = <Vif>::connect(&mut store)? {
        let started = Network::start(vif, store.read_as("domid")?.unwrap_or_default());
        log!("I answer pings at {}.", network.insert(started).address);
    }

    log!("Type a line, and I will power off.");
    let console = ring::Client::console()?;
    loop {
        while store.poll_event()?.is_some() {
            let state = network.as_ref().map(|it| it.vif.follow_backend(&mut store)).transpose()?;
            network.take_if(|_| state == Some(State::Closed));
        }
        if let Some(leased) = network.as_mut().and_then(Network::poll) {
            log!("DHCP has given me {leased} as well.");
        }
        if echo(&console).map_err(|Corrupt| Errno::EIO)? {
            log!("\nGoodbye.");
            return Ok(());
        }
        event::wait(network.as_mut().and_then(Network::deadline));
    }
}

/// Sends back what has been typed. True at the end of a line.
fn echo(console: &ring::Client) -> Result<bool, Corrupt> {
    console.port.take();
    let mut key = [0];
    while let typed = console.rings.to_client.read(&mut key)?
        && !typed.is_empty()
    {
        console.send(typed.opaque())?;
        if typed.is(b"\r") || typed.is(b"\n") {
            return Ok(true);
        }
    }
    Ok(false)
}
