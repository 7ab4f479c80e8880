//! The agent's VM. Its command line may have `key=PATH` and `socket=PATH`.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::{format, vec};
use core::convert::Infallible;
use core::time::Duration;

use key_agent::{BadKey, Key, MAX_KEY_FILE, Server};
use nanos::{Boot, time};
use nanos_calls::{Address, Fd, Mode, Side, System, Tainted};
use nanos_heap as _;

const KEY: &str = "/keys/host";
const SOCKET: &str = "/run/key-agent.sock";
/// The wait before another try of a call that the guest has refused.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Start(#[from] nanos_calls::Error),
    #[error("cannot read {0}: {1}")]
    Unreadable(&'static str, nanos_calls::Error),
    #[error("cannot use {0}: {1}")]
    Key(&'static str, BadKey),
}

nanos::entry!(run);

fn run(boot: Boot) -> Result<Infallible, Error> {
    let system = &mut nanos_calls::start(&boot)?;
    let (path, socket) =
        (boot.option("key").unwrap_or(KEY), boot.option("socket").unwrap_or(SOCKET));
    let (key, side) = loop {
        match load(system, path) {
            Err(Error::Unreadable(_, nanos_calls::Error::NoHost)) => {}
            loaded => break loaded?,
        }
    };
    let place = if side == Side::Private { "private" } else { "the guest's, and so no secret" };
    say(system, &format!("the key {} in {path} is {place}", key.fingerprint));

    let (mut signatures, mut last_error) = (0, None);
    loop {
        let error = match system.listen(Address::Unix(socket)) {
            Ok(listener) => {
                say(system, &format!("listening on {socket}"));
                last_error = None;
                serve(system, listener, &key, &mut signatures)
            }
            Err(error) => error,
        };
        if last_error.replace(error) != Some(error) {
            say(system, &format!("{socket}: {error}"));
        }
        if !error.ends_session() {
            time::sleep(RETRY);
        }
    }
}

fn load(system: &mut System, path: &'static str) -> Result<(Key, Side), Error> {
    let (mut content, mut length) = (vec![0; MAX_KEY_FILE], 0);
    let mut read = || {
        let file = system.open(path, Mode::Read)?;
        while let count @ 1.. = system.read(file, &mut content[length..])?.len() {
            length += count;
        }
        let side = system.side(file)?;
        system.close(file).map(|()| side)
    };
    let side = read().map_err(|error| Error::Unreadable(path, error))?;
    let key = Key::read(Tainted::new(&content[..length])).map_err(|it| Error::Key(path, it))?;
    Ok((key, side))
}

/// Returns once the listener is of no use any more.
fn serve(system: &mut System, listener: Fd, key: &Key, signatures: &mut u64) -> nanos_calls::Error {
    let mut server = Server::new(listener);
    let error = loop {
        match server.turn(system, key) {
            Ok(0) => {}
            Ok(count) => {
                *signatures += count;
                say(system, &format!("signatures so far: {signatures}"));
            }
            Err(error) => break error,
        }
    };
    server.close(system);
    error
}

/// A line that the guest's terminal does not take is lost.
fn say(system: &mut System, text: &str) {
    if let Ok(ui) = system.open_ui() {
        let _ = system.write(ui, format!("key-agent: {text}\r\n").as_bytes());
        let _ = system.close(ui);
    }
}
