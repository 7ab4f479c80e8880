//! Pairs requests with replies on one connection, and keeps the events that arrive between.
//! Trusts the store to answer.

use crate::error::Error;
use alloc::{collections::VecDeque, string::String, vec::Vec};
use xenstore_wire::{Errno, Framer, Header, Kind, Message, PAYLOAD_MAX, strings};

/// A stream of bytes to and from the store.
pub trait Transport {
    /// Sends one whole message.
    fn send(&mut self, message: &[u8]) -> Result<(), Error>;

    /// Fills the start of `buffer` and says how much. With `wait`, that is at least one byte.
    fn receive(&mut self, buffer: &mut [u8], wait: bool) -> Result<usize, Error>;
}

/// A watch has fired. Whoever wrote the node chose `path`, from the characters of a valid path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub path: String,
    pub token: String,
}

pub struct Client<T> {
    transport: T,
    framer: Framer,
    events: VecDeque<Event>,
    last_request: u32,
    pub(crate) transaction: u32,
}

impl<T: Transport> Client<T> {
    pub fn new(transport: T) -> Self {
        let (framer, events) = Default::default();
        Self { transport, framer, events, last_request: 0, transaction: 0 }
    }

    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// Sends any request and returns the reply's payload.
    pub fn request(&mut self, kind: Kind, payload: &[u8]) -> Result<Vec<u8>, Error> {
        self.request_in(self.transaction, kind, payload)
    }

    /// As [`Self::request`], for a caller that keeps track of transactions itself.
    pub fn request_in(&mut self, id: u32, kind: Kind, payload: &[u8]) -> Result<Vec<u8>, Error> {
        let refused = |errno| Error::Refused { kind, subject: first_string(payload), errno };
        if payload.len() > PAYLOAD_MAX {
            return Err(refused(Errno::TooBig));
        }
        self.last_request = self.last_request.wrapping_add(1);
        let header = Header::new(kind, self.last_request, id);
        self.transport.send(&Message { header, payload: payload.into() }.encode())?;
        let reply = loop {
            match self.receive(true)? {
                Some(event) if event.is(Kind::WatchEvent) => self.keep(&event)?,
                reply => break reply.ok_or(Error::BadReply)?,
            }
        };
        if reply.header == header {
            Ok(reply.payload)
        } else if reply.is(Kind::Error) && reply.header.request == header.request {
            Err(refused(Errno::from_name(&first_string(&reply.payload))))
        } else {
            Err(Error::BadReply)
        }
    }

    /// The next event, if one has arrived. Requests can take events off the transport, so call
    /// this until it returns `None` before each wait for the transport to become readable.
    pub fn poll_event(&mut self) -> Result<Option<Event>, Error> {
        self.next_event(false)
    }

    pub fn wait_event(&mut self) -> Result<Event, Error> {
        self.next_event(true)?.ok_or(Error::BadReply)
    }

    /// Whether [`Self::poll_event`] has an event even though the transport may not be readable.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    fn next_event(&mut self, wait: bool) -> Result<Option<Event>, Error> {
        if !self.has_events()
            && let Some(message) = self.receive(wait)?
        {
            self.keep(&message)?;
        }
        Ok(self.events.pop_front())
    }

    fn keep(&mut self, message: &Message) -> Result<(), Error> {
        match strings(&message.payload).as_deref() {
            Some(&[path, token]) if message.is(Kind::WatchEvent) => {
                self.events.push_back(Event { path: path.into(), token: token.into() });
                Ok(())
            }
            _ => Err(Error::BadReply),
        }
    }

    fn receive(&mut self, wait: bool) -> Result<Option<Message>, Error> {
        let mut buffer = [0; PAYLOAD_MAX];
        loop {
            let missing = self.framer.missing().map_err(|_| Error::BadReply)?;
            let count = self.transport.receive(&mut buffer[..missing], wait)?;
            let message = self.framer.push(&buffer[..count]);
            if message.is_some() || count == 0 {
                return Ok(message);
            }
        }
    }
}

fn first_string(payload: &[u8]) -> String {
    String::from_utf8_lossy(payload.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}
