//! The bytes to and from one client, in buffers of bounded size. Trusts none of them.

use crate::quota::Quota;
use crate::{Reason, Store};
use alloc::{collections::VecDeque, vec::Vec};
use tainted::Tainted;
use xenstore_wire::{DomId, Errno, Framer, Header, Kind, Message, PAYLOAD_MAX, terminated};

/// A slot in a queue with room to grow, and an allocation's header.
const MESSAGE_OVERHEAD: usize = 96;

/// Why a ring cannot be followed any further. The numbers are those of its `error` field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RingFault {
    #[error("its indices are corrupt")]
    Indices = 2,
    #[error("it holds a request of more than {PAYLOAD_MAX} bytes")]
    Oversized = 3,
}

#[derive(Default)]
pub(crate) struct Connection {
    framer: Framer,
    /// The request that waits for this client's turn.
    pub request: Option<Message>,
    /// What is left of the message that is going into the ring.
    sending: Vec<u8>,
    queue: VecDeque<Message>,
    queued_replies: usize,
    queued_events: usize,
    events_max: usize,
    /// Some watch has missed an event.
    behind: bool,
    pub watches: usize,
}

fn size(message: &Message) -> usize {
    MESSAGE_OVERHEAD + message.payload.len()
}

impl Connection {
    pub fn new(events_max: usize) -> Self {
        Self { events_max, ..Self::default() }
    }

    /// Where a reply belongs if it is to precede the events that are queued from now on.
    pub fn position(&self) -> usize {
        self.queue.len()
    }

    pub fn queue_reply(&mut self, position: usize, to: Header, result: Result<Vec<u8>, Errno>) {
        let result = result.and_then(|payload| match payload.len() {
            0..=PAYLOAD_MAX => Ok(payload),
            _ => Err(Errno::TooBig),
        });
        let mut reply = match result {
            // Not even Logic may pass a reply off as an event.
            Ok(payload) if to.kind != Kind::WatchEvent as u32 => Message { header: to, payload },
            refused => Message {
                header: Header { kind: Kind::Error as u32, ..to },
                payload: terminated([refused.err().unwrap_or(Errno::Unsupported).name()]),
            },
        };
        reply.payload.shrink_to_fit();
        self.queued_replies += size(&reply);
        self.queue.insert(position, reply);
    }

    /// False if there is no room. An event that is too long to send is dropped.
    pub fn queue_event(&mut self, payload: Vec<u8>) -> bool {
        let mut event = Message { header: Header::new(Kind::WatchEvent, 0, 0), payload };
        let special = event.payload.starts_with(b"@");
        if event.payload.len() > PAYLOAD_MAX || (!special && self.queue.contains(&event)) {
            return true;
        }
        if self.queued_events + size(&event) > self.events_max {
            self.behind = true;
            return false;
        }
        event.payload.shrink_to_fit();
        self.queued_events += size(&event);
        self.queue.push_back(event);
        true
    }

    fn start_next(&mut self) {
        if self.sending.is_empty()
            && let Some(message) = self.queue.pop_front()
        {
            if message.is(Kind::WatchEvent) {
                self.queued_events -= size(&message);
            } else {
                self.queued_replies -= size(&message);
            }
            self.sending = message.encode();
        }
    }
}

impl Store {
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
            connection.request = connection.framer.push(bytes.opaque());
        }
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
        self.clients.get(&id).is_some_and(|client| client.connection.request.is_some())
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
            client.connection = Connection::new(client.connection.events_max);
        }
    }
}
