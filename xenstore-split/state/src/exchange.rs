//! Moves bytes between a client's ring and its connection. Trusts none of them.

use crate::connection::{Connection, RingFault};
use crate::notice::Reason;
use crate::quota::Quota;
use crate::store::Store;
use alloc::collections::BTreeSet;
use tainted::Tainted;
use xenstore_wire::{DomId, PAYLOAD_MAX};

impl Store {
    /// The clients that are new, or have had a reply or an event since the last call. The rings of
    /// the others need no look until they send an event.
    pub fn take_due(&mut self) -> BTreeSet<DomId> {
        core::mem::take(&mut self.due)
    }

    /// Takes a client's bytes, up to the end of one request. `read` fills the start of a buffer
    /// from the ring and returns that part.
    pub fn receive(
        &mut self,
        id: DomId,
        mut read: impl FnMut(&mut [u8]) -> Result<Tainted<&[u8]>, RingFault>,
    ) -> Result<(), RingFault> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        let connection = &mut client.connection;
        if connection.queued_replies > PAYLOAD_MAX {
            self.report(id, Reason::Over(Quota::UnreadReplies));
            return Ok(());
        }
        let mut buffer = [0; 256];
        while connection.request.is_none() {
            let missing = connection.framer.missing().map_err(|_| RingFault::Oversized)?;
            let wanted = missing.min(buffer.len());
            let bytes = read(&mut buffer[..wanted])?;
            if bytes.is_empty() {
                break;
            }
            let framer = &mut connection.framer;
            connection.request = bytes.validate(|bytes| {
                let request = framer.push(bytes);
                framer.missing().map(|_| request).map_err(|_| RingFault::Oversized)
            })?;
        }
        self.asking.extend(connection.request.is_some().then_some(id));
        Ok(())
    }

    /// Offers a client its replies and events. `write` returns how many bytes it took.
    pub fn send(
        &mut self,
        id: DomId,
        mut write: impl FnMut(&[u8]) -> Result<usize, RingFault>,
    ) -> Result<(), RingFault> {
        // A client that reads as fast as this writes must not keep the loop going.
        let mut may_catch_up = true;
        while let Some(client) = self.clients.get_mut(&id) {
            let connection = &mut client.connection;
            connection.start_next();
            if connection.sending.is_empty() {
                if !(may_catch_up && core::mem::take(&mut connection.behind)) {
                    break;
                }
                may_catch_up = false;
                self.catch_up(id);
                continue;
            }
            match write(&connection.sending)? {
                0 => break,
                taken => drop(connection.sending.drain(..taken)),
            }
        }
        Ok(())
    }

    /// Whether a whole request of this client waits for its turn.
    pub fn has_request(&self, id: DomId) -> bool {
        self.asking.contains(&id)
    }

    /// Forgets a connection whose ring the caller gives up on. The client's nodes stay.
    pub fn abandon(&mut self, id: DomId, fault: RingFault) {
        self.report(id, Reason::Ring(fault));
        self.reset(id);
    }

    /// Forgets a connection's watches, transactions, and half-read and unsent messages.
    pub fn reset(&mut self, id: DomId) {
        self.reset_watches(id);
        if let Some(client) = self.clients.get_mut(&id) {
            client.connection = Connection::new(client.limits.unread_events);
            self.asking.remove(&id);
            self.due.insert(id);
        }
    }
}
