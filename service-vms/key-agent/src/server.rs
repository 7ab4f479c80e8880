//! Serves the clients of one socket. `sshd` keeps a connection for each of its own, since it signs
//! again whenever that changes its session keys.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use nanos_calls::{Error, Fd, Interest, MAX_DESCRIPTORS, Machine, Result, System};
use tainted::Tainted;

use crate::key::Key;
use crate::request::{Frame, MAX_REQUEST, Outcome, answer, frame};

/// This leaves descriptors for the listener, the user interface and one more client.
const MAX_CLIENTS: usize = MAX_DESCRIPTORS - 4;

pub struct Server {
    listener: Fd,
    clients: BTreeMap<Fd, Client>,
    turns: u64,
}

#[derive(Default)]
struct Client {
    /// These are the guest's bytes, which only `request.rs` looks at.
    received: Vec<u8>,
    unsent: Vec<u8>,
    last_turn: u64,
}

impl Server {
    pub fn new(listener: Fd) -> Self {
        Self { listener, clients: BTreeMap::new(), turns: 0 }
    }

    /// Waits for work and does it. Returns how many signatures that took.
    pub fn turn(&mut self, system: &mut System<impl Machine>, key: &Key) -> Result<u64> {
        let interest =
            |it: &Client| if it.unsent.is_empty() { Interest::Read } else { Interest::Write };
        let clients = self.clients.iter().map(|(fd, client)| (*fd, interest(client)));
        let wanted = Vec::from_iter(clients.chain([(self.listener, Interest::Read)]));
        let (ready, mut signatures) = (system.poll(&wanted, None)?, 0);
        self.turns += 1;
        for &fd in &ready {
            let Some(client) = self.clients.get_mut(&fd) else { continue };
            client.last_turn = self.turns;
            match client.serve(system, fd, key, &mut signatures) {
                Ok(true) | Err(Error::WouldBlock) => {}
                Err(error) if error.ends_session() => return Err(error),
                Ok(false) | Err(_) => self.remove(system, fd),
            }
        }
        if ready.contains(&self.listener) {
            self.accept(system)?;
        }
        Ok(signatures)
    }

    /// When it is full, the client that has been silent for longest makes room.
    fn accept(&mut self, system: &mut System<impl Machine>) -> Result<()> {
        let fd = match system.accept(self.listener) {
            Err(Error::WouldBlock) => return Ok(()),
            accepted => accepted?,
        };
        if self.clients.len() >= MAX_CLIENTS
            && let Some((&idlest, _)) = self.clients.iter().min_by_key(|(_, it)| it.last_turn)
        {
            self.remove(system, idlest);
        }
        self.clients.insert(fd, Client { last_turn: self.turns, ..Client::default() });
        Ok(())
    }

    fn remove(&mut self, system: &mut System<impl Machine>, fd: Fd) {
        self.clients.remove(&fd);
        // If this ends the session, the next call says so.
        let _ = system.close(fd);
    }

    pub fn close(self, system: &mut System<impl Machine>) {
        self.clients.into_keys().chain([self.listener]).for_each(|fd| _ = system.close(fd));
    }
}

impl Client {
    /// Returns whether the connection stays. It reads no more until its replies have been taken.
    fn serve(
        &mut self,
        system: &mut System<impl Machine>,
        fd: Fd,
        key: &Key,
        signatures: &mut u64,
    ) -> Result<bool> {
        if self.unsent.is_empty() {
            let mut buffer = [0; MAX_REQUEST];
            let bytes = system.read(fd, &mut buffer[self.received.len()..])?;
            if bytes.is_empty() {
                return Ok(false);
            }
            self.received.reserve_exact(bytes.len());
            self.received.extend(bytes.opaque());
        }
        loop {
            while !self.unsent.is_empty() {
                self.unsent.drain(..system.write(fd, &self.unsent)?);
            }
            let length = match frame(Tainted::new(&self.received)) {
                Frame::Whole(length) => length,
                other => return Ok(other == Frame::Partial),
            };
            let (reply, outcome) = answer(key, Tainted::new(&self.received[..length]));
            *signatures += u64::from(outcome == Outcome::Signed);
            (self.unsent, self.received) = (reply, self.received.split_off(length));
        }
    }
}
