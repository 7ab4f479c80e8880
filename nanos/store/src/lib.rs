//! The XenStore client for nanOS programs, over the domain's own ring. It needs a heap, and trusts
//! the store to answer.
#![no_std]

extern crate alloc;

use alloc::string::ToString;

use nanos::ring::{self, Corrupt};
use xenstore_client::{Client, Error, Transport};

pub type Store = Client<Ring>;

pub struct Ring(pub ring::Client);

/// Opens the domain's one connection. Its port has an event until [`Store::poll_event`] has
/// returned `None`.
pub fn open() -> Result<Store, Error> {
    let ring = ring::Client::store().map_err(|errno| Error::Transport(errno.to_string()))?;
    Ok(Client::new(Ring(ring)))
}

pub fn broken(_: Corrupt) -> Error {
    Error::Transport("the ring is corrupt".into())
}

impl Transport for Ring {
    fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        self.0.send(message).map_err(broken)
    }

    fn receive(&mut self, buffer: &mut [u8], wait: bool) -> Result<usize, Error> {
        let replies = self.0.rings.to_client;
        self.0.port.take();
        loop {
            let was_full = replies.room() == Ok(0);
            let count = replies.read(buffer).map_err(broken)?.len();
            if was_full {
                self.0.port.notify();
            }
            if count > 0 || !wait {
                return Ok(count);
            }
            // The store may be waiting for the room that earlier reads have made.
            self.0.port.notify_and_wait(None);
        }
    }
}
