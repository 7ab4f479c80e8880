//! A probe's own XenStore ring, as the client's transport.

use alloc::string::ToString;
use nanos::ring::{self, Corrupt};
use xenstore_client::{Client, Error, Transport};

pub struct Ring(pub ring::Client);

pub fn open_store() -> Result<Client<Ring>, Error> {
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
        loop {
            let count = replies.read(buffer).map_err(broken)?.len();
            if count > 0 || !wait {
                return Ok(count);
            }
            // The store may be waiting for the room that earlier reads have made.
            self.0.port.notify_and_wait(None);
        }
    }
}
