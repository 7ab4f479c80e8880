//! The real [`Machine`]: the buffer that the guest grants, as `private_protocol::meeting` describes
//! it, and the VM's own console. The guest may write anything to the buffer and the offer at any time.

use core::time::Duration;

use nanos::event::{self, Port};
use nanos::grant::Mapping;
use nanos::{Boot, DomId, log, ring, time};
use private_protocol::Bundle;
use private_protocol::meeting::{
    ANSWER_LENGTH, ANSWERED, CALL_LENGTH, CALLED, CANCELLED, CLOSED, MESSAGE, OFFER, Offer,
};
use tainted::Tainted;

use crate::machine::{Machine, Wait};
use crate::{Error, Result, System};

/// A guest that keeps rewriting its offer cannot hold a call for longer than these take.
const EVENTS_AT_ONCE: usize = 64;

pub struct Xen {
    guest: DomId,
    store: nanos_store::Store,
    console: ring::Client,
    /// The latest offer, and whether it has yet to be tried.
    offer: Option<Offer>,
    is_fresh: bool,
    link: Option<Link>,
    sessions: u64,
}

struct Link {
    buffer: Mapping,
    port: Port,
    calls: u32,
}

/// Sends the log to the application's own console, and returns its calls.
pub fn start(boot: &Boot) -> Result<System<'static>> {
    log::use_console_ring();
    let bundle = Bundle::decode(boot.module).ok_or(Error::NotPrivate)?;
    let mut store = nanos_store::open().map_err(|_| Error::NotPrivate)?;
    store.watch(OFFER, OFFER).map_err(|_| Error::NotPrivate)?;
    let console = ring::Client::console().map_err(|_| Error::NoConsole)?;
    let (guest, (offer, is_fresh, link, sessions)) = (bundle.guest, Default::default());
    Ok(System::new(bundle, Xen { guest, store, console, offer, is_fresh, link, sessions }))
}

fn after(limit: Option<Duration>) -> Option<Duration> {
    limit.map(|limit| time::now().saturating_add(limit))
}

fn has_passed(deadline: Option<Duration>) -> bool {
    deadline.is_some_and(|deadline| time::now() >= deadline)
}

impl Xen {
    /// Ends the session if there is another offer.
    fn follow_offer(&mut self) {
        let events = (0..EVENTS_AT_ONCE).map_while(|_| self.store.poll_event().ok()?).count();
        if events == 0 {
            return;
        }
        let offer = self.store.read_as(OFFER).ok().flatten();
        if offer != self.offer {
            self.hang_up();
            (self.offer, self.is_fresh) = (offer, true);
        }
    }

    /// Waits for any event. The caller has taken that of the link.
    fn idle(&mut self, deadline: Option<Duration>) {
        let store = &self.store.transport().0;
        if !self.store.has_events() && !is_filled(&store.rings.to_client) {
            event::wait(deadline);
        }
        self.console.port.take();
    }

    fn take_offer(&mut self) -> Option<Link> {
        let offer = self.offer.filter(|_| core::mem::take(&mut self.is_fresh))?;
        let buffer = Mapping::new(self.guest, offer.grants).ok()?;
        Some(Link { buffer, port: Port::bind(self.guest, offer.port).ok()?, calls: 0 })
    }
}

fn is_filled(ring: &ring::Ring) -> bool {
    ring.peek(&mut [0]).is_ok_and(|(_, bytes)| !bytes.is_empty())
}

impl Machine for Xen {
    fn attach(&mut self, patience: Duration) -> Result<u64> {
        let deadline = after(Some(patience));
        loop {
            self.follow_offer();
            if let Some(link) = self.take_offer() {
                (self.link, self.sessions) = (Some(link), self.sessions + 1);
            }
            match self.session() {
                Some(session) => return Ok(session),
                None if has_passed(deadline) => return Err(Error::NoHost),
                None => self.idle(deadline),
            }
        }
    }

    fn session(&self) -> Option<u64> {
        self.link.as_ref().map(|_| self.sessions)
    }

    fn exchange<'a>(
        &mut self,
        call: &[u8],
        answer: &'a mut [u8],
        Wait { limit, mut after_input }: Wait,
    ) -> Result<Tainted<&'a [u8]>> {
        let link = self.link.as_mut().ok_or(Error::HostGone)?;
        link.calls = link.calls.checked_add(1).unwrap_or(1);
        let (buffer, number, mut deadline) = (link.buffer.shared(), link.calls, after(limit));
        buffer.write(MESSAGE, call);
        buffer.store(CALL_LENGTH, call.len() as u32);
        buffer.store(CALLED, number);
        link.port.take();
        link.port.notify();
        loop {
            let Link { buffer, port, .. } = self.link.as_ref().ok_or(Error::HostGone)?;
            let buffer = buffer.shared();
            port.take();
            if buffer.load(ANSWERED).is(number) {
                let length = buffer.load(ANSWER_LENGTH).at_most(answer.len() as u32);
                return Ok(
                    buffer.read(MESSAGE, &mut answer[..length.ok_or(Error::FalseAnswer)? as usize])
                );
            } else if has_passed(deadline) {
                return Err(Error::Silent);
            }
            if let Some(limit) = after_input.take_if(|_| is_filled(&self.console.rings.to_client)) {
                buffer.store(CANCELLED, number);
                port.notify();
                deadline = after(Some(limit));
            }
            self.idle(deadline);
            self.follow_offer();
        }
    }

    fn hang_up(&mut self) {
        if let Some(Link { buffer, port, .. }) = self.link.take() {
            buffer.shared().store(CLOSED, 1);
            port.notify();
        }
    }

    fn await_input(&mut self, limit: Option<Duration>) -> bool {
        let deadline = after(limit);
        while !is_filled(&self.console.rings.to_client) {
            if has_passed(deadline) {
                return false;
            }
            self.console.port.wait(deadline);
        }
        true
    }

    fn read_console(&mut self, to: &mut [u8]) -> usize {
        let count = self.console.rings.to_client.read(to).map_or(0, |bytes| bytes.len());
        self.console.port.notify();
        count
    }

    fn write_console(&mut self, bytes: &[u8]) {
        // Only the Console could have corrupted the ring, and there is nowhere else to say so.
        let _ = self.console.send(bytes);
    }
}
