//! The Builder's side of a channel. The Toolstack can write every byte of it at any moment.

use core::cell::Cell;
use core::time::Duration;

use builder_protocol::{self as protocol, Answer, REQUEST_SIZE, Request, WINDOW, WINDOW_SIZE};
use domain_builder::{Error, Part};
use nanos::event::Port;
use nanos::{DomId, Errno, Shared, grant, time};

/// How long a Toolstack may keep the others waiting for one window of data.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Channel {
    pub toolstack: DomId,
    pages: Shared<'static>,
    port: Port,
    /// The number of the request being served.
    taken: Cell<u32>,
}

impl Channel {
    pub fn open(toolstack: DomId, slot: usize) -> Result<Self, Errno> {
        let pages = Shared::ring(protocol::CHANNEL_PAGES)?;
        let port = Port::offer(toolstack)?;
        pages.store(protocol::PORT, port.number());
        pages.store(protocol::MAGIC, protocol::OPEN);
        grant::give(pages, toolstack, protocol::grant_references(slot).start)?;
        Ok(Self { toolstack, pages, port, taken: Cell::new(0) })
    }

    /// The header's numbers are only compared and echoed, so a lie harms only the liar.
    fn number(&self, offset: usize) -> u32 {
        self.pages.load(offset).token()
    }

    /// Answers the request that the last run took and did not finish. Call it first in each run.
    pub fn refuse_interrupted(&self) {
        self.taken.set(self.number(protocol::TAKEN));
        if self.taken.get() != self.number(protocol::ANSWERED) {
            self.answer(Answer::Refused(Error::Interrupted));
        }
    }

    pub fn has_request(&self) -> bool {
        self.number(protocol::POSTED) != self.taken.get()
    }

    fn mark_taken(&self, number: u32) {
        self.taken.set(number);
        self.pages.store(protocol::TAKEN, number);
    }

    pub fn take<'a>(&self, message: &'a mut [u8; REQUEST_SIZE]) -> Result<Request<'a>, Error> {
        self.mark_taken(self.number(protocol::POSTED));
        Request::decode(self.pages.read(protocol::REQUEST, message))
    }

    fn write_answer(&self, answer: Answer) {
        self.pages.write(protocol::ANSWER, &answer.encode());
        self.pages.store(protocol::ANSWERED, self.taken.get());
    }

    pub fn answer(&self, answer: Answer) {
        self.write_answer(answer);
        self.port.notify();
    }

    /// Asks for part of an image, and returns the window once the Toolstack has filled it.
    pub fn fetch(&self, part: Part, offset: u64, size: usize) -> Result<Shared<'_>, Error> {
        let deadline = time::now() + PATIENCE;
        self.write_answer(Answer::Need { part, offset, size });
        self.port.notify_and_wait(Some(deadline));
        while !self.has_request() {
            if time::now() >= deadline {
                return Err(Error::Stalled);
            }
            self.port.wait(Some(deadline));
        }
        // Anything else, such as a restarted Toolstack's next request, is left for the next run.
        let number = self.number(protocol::POSTED);
        if Request::decode(self.pages.read(protocol::REQUEST, &mut [0; 4])) != Ok(Request::Data) {
            return Err(Error::Stalled);
        }
        self.mark_taken(number);
        Ok(self.pages.part(WINDOW, WINDOW_SIZE))
    }
}
