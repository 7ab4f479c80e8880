//! A guest that uses and abuses its XenStore ring as the lines on its console say.
//! Each answer ends with a line `done`. In a payload, `|` stands for NUL.
//!
//! | Line                        | Does                                                      |
//! |-----------------------------|-----------------------------------------------------------|
//! | `ask TYPE PAYLOAD`          | One request; prints the reply                             |
//! | `repeat COUNT TYPE PAYLOAD` | Up to the first error, with `#` counting; prints how many |
//! | `events`                    | Prints the events so far                                  |
//! | `play SEED TURNS ID ID ID`  | Plays a game; prints the transcript                       |
//! | `flood`                     | Keeps the ring full until the next line; prints how many  |
//! | `deaf`                      | Sends, and reads nothing, until the next line             |
//! | `corrupt INDEX`, `oversize` | Breaks the ring; prints its error field                   |
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::{format, string::String, string::ToString, vec::Vec};
use nanos::{event, log, ring, ring::Corrupt};
use nanos_heap as _;
use nanos_store::{Ring, broken};
use xenstore_client::{Client, Error, Kind};
use xenstore_probes::{Game, ask};
use xenstore_wire::{Framer, Header, Message};

struct Probe {
    console: ring::Client,
    store: Client<Ring>,
}

nanos::entry!(run);

fn run(_: nanos::Boot) -> Result<(), Error> {
    let missing = |errno: nanos::Errno| Error::Transport(errno.to_string());
    nanos::log::use_console_ring();
    let store = nanos_store::open()?;
    let mut probe = Probe { console: ring::Client::console().map_err(missing)?, store };
    loop {
        log!("done");
        let line = probe.line()?;
        log!("{}", probe.obey(&line)?);
    }
}

fn number<T: core::str::FromStr>(word: &str) -> T {
    word.parse().ok().expect("a number")
}

fn kind(word: &str) -> Kind {
    (0..32).filter_map(Kind::from_number).find(|it| format!("{it:?}") == word).expect("a type")
}

fn message(kind: Kind, payload: &[u8]) -> Vec<u8> {
    Message { header: Header::new(kind, 0, 0), payload: payload.into() }.encode()
}

impl Probe {
    fn line(&self) -> Result<String, Error> {
        let mut line = String::new();
        loop {
            match self.console.receive(&mut [0]).map_err(broken)?.opaque()[0] {
                b'\r' | b'\n' => return Ok(line),
                byte => line.push(byte.into()),
            }
        }
    }

    fn obey(&mut self, line: &str) -> Result<String, Error> {
        let ring = &self.store.transport().0;
        Ok(match line.split(' ').collect::<Vec<_>>()[..] {
            ["ask", name, payload] => {
                ask(&mut self.store, 0, kind(name), payload)?.unwrap_or_else(|e| e.name().into())
            }
            ["repeat", count, name, payload] => {
                for done in 0..number::<u32>(count) {
                    let payload = payload.replace('#', &done.to_string());
                    if let Err(errno) = ask(&mut self.store, 0, kind(name), &payload)? {
                        return Ok(format!("{done} {}", errno.name()));
                    }
                }
                count.into()
            }
            ["events"] => {
                // Its reply comes after every event so far.
                self.store.exists("name")?;
                let events = core::iter::from_fn(|| self.store.poll_event().ok()?);
                events.map(|event| event.path).collect::<Vec<_>>().join(" ")
            }
            ["play", seed, turns, x, y, z] => {
                let game = Game {
                    seed: number(seed),
                    turns: number(turns),
                    players: [x, y, z].map(number),
                };
                let me = self.store.read_as("domid")?;
                let seat = game.players.iter().position(|&id| Some(id) == me).expect("a seat");
                game.play(&mut self.store, seat)?.join("\r\n")
            }
            ["flood"] => self.flood(true).map_err(broken)?.to_string(),
            ["deaf"] => self.flood(false).map_err(broken)?.to_string(),
            ["corrupt", index] => {
                let offset = match index {
                    "req_prod" => 2052,
                    _ => 2056,
                };
                ring.page.store(offset, 0x8000_0000);
                // A bad reply index shows once there is a reply to send.
                let _ = ring.rings.to_service.write(&message(Kind::Read, b"name\0"));
                self.ring_error()
            }
            ["oversize"] => {
                ring.send(&Header::new(Kind::Read, 0, 0).encode(u32::MAX)).map_err(broken)?;
                self.ring_error()
            }
            _ => format!("unknown command {line:?}"),
        })
    }

    fn ring_error(&self) -> String {
        let ring = &self.store.transport().0;
        while ring.page.load(ring::store::ERROR).token() == 0 {
            ring.port.notify_and_wait(None);
        }
        format!("error {}", ring.page.load(ring::store::ERROR).token())
    }

    /// Keeps the request ring full until a line is typed, and returns the number of replies.
    fn flood(&self, reads: bool) -> Result<usize, Corrupt> {
        let (ring, request) = (&self.store.transport().0, message(Kind::Write, b"flood\0"));
        let (mut sent, mut replies, mut framer) = (0, 0, Framer::default());
        log!("flooding");
        while self.console.rings.to_client.used()? == 0 {
            while let count @ 1.. = ring.rings.to_service.write(&request[sent % request.len()..])? {
                sent += count;
            }
            while reads && ring.rings.to_client.used()? > 0 {
                let byte = &mut [0];
                replies += framer.push(ring.rings.to_client.read(byte)?.opaque()).iter().count();
            }
            ring.port.notify();
            event::wait(None);
            ring.port.take();
            self.console.port.take();
        }
        let _ = self.line();
        Ok(replies)
    }
}
