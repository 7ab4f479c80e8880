//! A vif's two rings and the pages that its frames pass through. Each frame takes one page, and
//! the backend has nothing else of this domain.

use nanos::event::Port;
use nanos::grant::{self, FIRST_REFERENCE};
use nanos::{DomId, PAGE_SIZE, Result, Shared, Tainted};
use xen_io::netif::{EXTRA_INFO, MORE_DATA, RxReply, RxRequest, TxReply, TxRequest, node};

use crate::ring::Ring;
use crate::vif::Frontend;

/// An Ethernet header and 1,500 bytes.
pub const MAX_FRAME: usize = 1514;

// The pages in order: the two rings, those for sending, and those for receiving.
pub const TX_RING: usize = 0;
pub const RX_RING: usize = 1;
const FIRST_TX: usize = 2;
const TX_PAGES: usize = 8;
const FIRST_RX: usize = FIRST_TX + TX_PAGES;
/// A power of two, so that a request's index says which page it has offered.
const RX_PAGES: usize = 16;

/// The grant of a page.
pub fn reference(page: usize) -> u32 {
    FIRST_REFERENCE + page as u32
}

fn rx_page(index: u32) -> usize {
    FIRST_RX + index as usize % RX_PAGES
}

/// Where a reply's frame starts in its page, and its size, if that is one whole frame.
fn place(reply: RxReply) -> core::result::Result<(usize, usize), ()> {
    let (offset, size) = (usize::from(reply.offset), usize::try_from(reply.status).map_err(drop)?);
    let is_whole = reply.flags & (MORE_DATA | EXTRA_INFO) == 0;
    (is_whole && size <= MAX_FRAME && offset + size <= PAGE_SIZE)
        .then_some((offset, size))
        .ok_or(())
}

pub struct Queues {
    pages: Shared<'static>,
    port: Port,
    tx: Ring<TxRequest, TxReply>,
    rx: Ring<RxRequest, RxReply>,
    /// For each page for sending, whether the backend has yet to answer.
    sending: [bool; TX_PAGES],
}

impl Frontend for Queues {
    const FEATURES: &[&str] = &[node::NO_CHECKSUM_OFFLOAD];

    fn offer(backend: DomId) -> Result<Self> {
        let (pages, port) = (Shared::allocate(FIRST_RX + RX_PAGES)?, Port::offer(backend)?);
        grant::give(pages, backend, reference(0))?;
        let page = |index: usize| pages.part(index * PAGE_SIZE, PAGE_SIZE);
        let (tx, rx) = (Ring::new(page(TX_RING)), Ring::new(page(RX_RING)));
        let mut queues = Self { pages, port, tx, rx, sending: [false; TX_PAGES] };
        (0..RX_PAGES).for_each(|_| _ = queues.offer_page());
        Ok(queues)
    }

    fn port(&self) -> &Port {
        &self.port
    }
}

impl Queues {
    /// True if the backend wants an event.
    fn offer_page(&mut self) -> bool {
        let page = rx_page(self.rx.produced);
        self.rx.push(RxRequest { id: page as u16, padding: 0, grant: reference(page) })
    }

    /// Copies the next frame to `to`. After `None`, the next one brings an event.
    pub fn receive<'a>(&mut self, to: &'a mut [u8; MAX_FRAME]) -> Option<Tainted<&'a [u8]>> {
        self.port.take();
        self.rx.arm();
        let page = rx_page(self.rx.consumed);
        // A reply that is an error, or makes no sense, counts as an empty frame.
        let (offset, size) = self.rx.pop()?.validate(place).unwrap_or_default();
        let frame = self.pages.read(page * PAGE_SIZE + offset, &mut to[..size]);
        if self.offer_page() {
            self.port.notify();
        }
        Some(frame)
    }

    /// The frame is lost if the backend has yet to take all those before it.
    pub fn send(&mut self, frame: &[u8]) {
        while let Some(reply) = self.tx.pop() {
            if let Some(id) = reply.map(|it| usize::from(it.id)).at_most(TX_PAGES - 1) {
                self.sending[id] = false;
            }
        }
        let Some(id) = self.sending.iter().position(|is_sending| !is_sending) else { return };
        self.sending[id] = true;
        let (page, size) = (FIRST_TX + id, frame.len().min(MAX_FRAME));
        self.pages.write(page * PAGE_SIZE, &frame[..size]);
        let (grant, id, size) = (reference(page), id as u16, size as u16);
        if self.tx.push(TxRequest { grant, offset: 0, flags: 0, id, size }) {
            self.port.notify();
        }
    }
}
