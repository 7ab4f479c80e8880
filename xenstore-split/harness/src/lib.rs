//! State and Logic in one process, with function calls in place of rings and the mailbox.
//! It is for tests, so it panics on any slip.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tainted::Tainted;
use xenstore_client::{Client, DomId, Errno, Error, Kind, Transport};
use xenstore_mailbox::{BODY_MAX, Job, decode, encode};
use xenstore_state::{Domain, Role, Store};
use xenstore_wire::{Header, Message};

pub const HEAP: usize = 14 << 20;

pub type Peer = Client<Link>;

#[derive(Clone)]
pub struct Host(Arc<Mutex<Store>>);

impl Host {
    pub fn new(heap: usize) -> Self {
        Self(Arc::new(Mutex::new(Store::new(heap))))
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap()
    }

    pub fn admit(&self, id: DomId, role: Role, delegates: &[DomId]) -> Peer {
        self.store().admit(domain(id, role, delegates)).unwrap();
        self.peer(id)
    }

    pub fn guest(&self, id: DomId, owner: DomId) -> Peer {
        self.admit(id, Role::Guest { owner }, &[])
    }

    pub fn peer(&self, id: DomId) -> Peer {
        Client::new(Link { host: self.clone(), id })
    }

    pub fn log(&self) -> Vec<String> {
        self.store().take_notices().iter().map(ToString::to_string).collect()
    }
}

pub fn domain(id: DomId, role: Role, delegates: &[DomId]) -> Domain {
    Domain { id, name: format!("vm{id}"), role, delegates: delegates.into() }
}

/// The shipped Logic, with the job passed through the mailbox's encoding.
pub fn honest(job: &Job) -> Option<Tainted<Vec<u8>>> {
    let job = encode(job);
    let step = encode(&xenstore_logic::serve(&decode(&job).unwrap()));
    assert!(job.len().max(step.len()) <= BODY_MAX);
    Some(Tainted::new(step))
}

pub fn request(kind: Kind, transaction: u32, payload: &[u8]) -> Vec<u8> {
    Message { header: Header::new(kind, 1, transaction), payload: payload.into() }.encode()
}

/// Offers bytes to the store, and returns how many it took.
pub fn offer(store: &mut Store, id: DomId, bytes: &[u8]) -> usize {
    let mut rest = bytes;
    let received = store.receive(id, |buffer| {
        let count = std::io::Read::read(&mut rest, buffer).unwrap();
        Ok(Tainted::new(&buffer[..count]))
    });
    received.unwrap();
    bytes.len() - rest.len()
}

pub struct Link {
    host: Host,
    id: DomId,
}

impl Transport for Link {
    fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        let mut store = self.host.store();
        assert_eq!(offer(&mut store, self.id, message), message.len());
        let now = store.next_turn().unwrap();
        assert!(store.serve_next(now, honest));
        Ok(())
    }

    fn receive(&mut self, buffer: &mut [u8], wait: bool) -> Result<usize, Error> {
        let (size, mut room) = (buffer.len(), buffer);
        loop {
            let write = |bytes: &[u8]| Ok(std::io::Write::write(&mut room, bytes).unwrap());
            self.host.store().send(self.id, write).unwrap();
            if room.len() < size || !wait {
                return Ok(size - room.len());
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Shorthand in which `|` stands for NUL.
pub trait Raw {
    fn ask_in(&mut self, transaction: u32, kind: Kind, payload: &str) -> Result<String, Errno>;

    /// The events that wait, as `path token`.
    fn events(&mut self) -> Vec<String>;

    fn ask(&mut self, kind: Kind, payload: &str) -> Result<String, Errno> {
        self.ask_in(0, kind, payload)
    }

    fn begin(&mut self) -> u32 {
        self.ask(Kind::TransactionStart, "|").unwrap().trim_end_matches('|').parse().unwrap()
    }

    fn commit(&mut self, transaction: u32) -> Result<(), Errno> {
        self.ask_in(transaction, Kind::TransactionEnd, "T|").map(drop)
    }

    /// Repeats a request with `#` counting up. Returns how many succeed, and the error after them.
    fn until_refused(&mut self, transaction: u32, kind: Kind, payload: &str) -> (usize, Errno) {
        let mut ask =
            |n: usize| self.ask_in(transaction, kind, &payload.replace('#', &n.to_string()));
        (0..10_000).find_map(|n| Some((n, ask(n).err()?))).expect("no limit")
    }
}

impl Raw for Peer {
    fn ask_in(&mut self, transaction: u32, kind: Kind, payload: &str) -> Result<String, Errno> {
        let reply = self.request_in(transaction, kind, payload.replace('|', "\0").as_bytes());
        let reply = reply.map_err(|error| error.errno().unwrap())?;
        Ok(String::from_utf8(reply).unwrap().replace('\0', "|"))
    }

    fn events(&mut self) -> Vec<String> {
        let events = std::iter::from_fn(|| self.poll_event().unwrap());
        events.map(|event| format!("{} {}", event.path, event.token)).collect()
    }
}
