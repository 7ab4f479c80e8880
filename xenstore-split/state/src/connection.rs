//! The bytes to and from one client, in buffers of bounded size. Trusts none of them.

use alloc::{collections::VecDeque, vec::Vec};
use xenstore_wire::{Errno, Framer, Header, Kind, Message, PAYLOAD_MAX, terminated};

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
    pub framer: Framer,
    /// The request that waits for this client's turn.
    pub request: Option<Message>,
    /// What is left of the message that is going into the ring.
    pub sending: Vec<u8>,
    queue: VecDeque<Message>,
    pub queued_replies: usize,
    queued_events: usize,
    events_max: usize,
    /// Some watch has missed an event.
    pub behind: bool,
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

    pub fn start_next(&mut self) {
        if self.sending.is_empty()
            && let Some(message) = self.queue.pop_front()
        {
            if message.is(Kind::WatchEvent) {
                self.queued_events -= size(&message);
            } else {
                self.queued_replies -= size(&message);
            }
            self.sending = message.encode();
            self.queue.shrink_to(2 * self.queue.len() + 4);
        }
    }
}
