//! A private application that makes the calls which are typed on its console. Each line is answered
//! with `=> RESULT`. It trusts the test that types them, and panics on a slip.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::time::Duration;

use nanos::event::Port;
use nanos::grant::Mapping;
use nanos::{Boot, log};
use nanos_calls::{Address, Error, Fd, Interest, Mode, Result, System};
use nanos_heap as _;

nanos::entry!(run);

fn run(boot: Boot) -> Result<()> {
    let system = &mut nanos_calls::start(&boot)?;
    let (ui, mut line) = (system.open_ui()?, String::new());
    log!("probe ready");
    loop {
        match read(system, ui)?.as_str() {
            "" => return Ok(()),
            text => line += text,
        }
        while let Some(end) = line.find('\n') {
            let command = String::from_iter(line.drain(..=end));
            log!("=> {:?}", obey(system, ui, &Vec::from_iter(command.split_whitespace())));
        }
    }
}

fn obey(system: &mut System, ui: Fd, words: &[&str]) -> Result<String> {
    let number = |word: &str| word.parse::<u32>().expect("a number");
    let done = |()| String::new();
    match *words {
        ["patience", ms] => {
            system.set_patience(Duration::from_millis(number(ms).into()));
            Ok(String::new())
        }
        ["cat", path] => with_file(system, path, Mode::Read, read),
        ["put", path, text] => with_file(system, path, Mode::Replace, |system, file| {
            system.write(file, text.as_bytes()).map(|count| format!("{count}"))
        }),
        ["null", times] => (0..number(times)).try_for_each(|_| system.null()).map(done),
        ["open", path, times] => (0..number(times))
            .try_for_each(|_| with_file(system, path, Mode::Read, |_, _| Ok(())))
            .map(done),
        // Greets a TCP server, and returns its reply.
        ["greet", address] => {
            let socket = system.connect(Address::Tcp(address.parse().expect("an address")))?;
            system.write(socket, b"greetings\n")?;
            let reply = read(system, socket);
            system.close(socket).and(reply)
        }
        // Waits for a client or for the console, and says which it was.
        ["either", path] => {
            let listener = system.listen(Address::Unix(path))?;
            log!("waiting");
            let ready = system.poll(&[(listener, Interest::Read), (ui, Interest::Read)], None)?;
            system.close(listener)?;
            Ok(if ready == [ui] { read(system, ui)? } else { format!("{ready:?}") })
        }
        ["reach", domid, grant, port] => {
            let domid = number(domid) as u16;
            let map = Mapping::new(domid, [number(grant)]).err();
            Ok(format!("{map:?} {:?}", Port::bind(domid, number(port)).err()))
        }
        ["crash"] => nanos::crash(),
        ["exit"] => nanos::power_off(),
        _ => panic!("unknown command {words:?}"),
    }
}

fn with_file<T>(
    system: &mut System,
    path: &str,
    mode: Mode,
    work: impl FnOnce(&mut System, Fd) -> Result<T>,
) -> Result<T> {
    let file = system.open(path, mode)?;
    let (outcome, closed) = (work(system, file), system.close(file));
    outcome.and_then(|value| closed.map(|()| value))
}

fn read(system: &mut System, fd: Fd) -> Result<String> {
    let mut buffer = vec![0; 256];
    loop {
        match system.read(fd, &mut buffer) {
            Err(Error::WouldBlock) => _ = system.poll(&[(fd, Interest::Read)], None)?,
            bytes => return Ok(String::from_utf8_lossy(bytes?.opaque()).into()),
        }
    }
}
