//! A vif's rings for a program that moves much: a frame may take many pages, checksums and the
//! cutting of TCP are left to the backend, and one event covers many frames. It takes 2 MiB.

use nanos::event::Port;
use nanos::{DomId, PAGE_SIZE, Result, Shared, Tainted, grant};
use xen_io::netif::*;
use zerocopy::transmute;

use crate::queues::{RX_RING, TX_RING, reference};
use crate::ring::Ring;
use crate::vif::Frontend;

pub const MAX_BULK_FRAME: usize = 0xffff;
/// Each slot of a ring has a page of its own.
const SLOTS: usize = 256;
const FIRST_TX: usize = 2;
const FIRST_RX: usize = FIRST_TX + SLOTS;
/// Those of the longest frame, with one for its segment size.
const FRAME_SLOTS: usize = MAX_BULK_FRAME.div_ceil(PAGE_SIZE) + 1;

pub struct BulkQueues {
    pages: Shared<'static>,
    port: Port,
    tx: Ring<TxRequest, TxReply>,
    rx: Ring<RxRequest, RxReply>,
}

impl Frontend for BulkQueues {
    const FEATURES: &[&str] = &["feature-sg", "feature-gso-tcpv4"];

    fn offer(backend: DomId) -> Result<Self> {
        let (pages, port) = (Shared::allocate(FIRST_RX + SLOTS)?, Port::offer(backend)?);
        grant::give(pages, backend, reference(0))?;
        let page = |index: usize| pages.part(index * PAGE_SIZE, PAGE_SIZE);
        let (tx, rx) = (Ring::new(page(TX_RING)), Ring::new(page(RX_RING)));
        let mut queues = Self { pages, port, tx, rx };
        (0..SLOTS).for_each(|_| queues.offer_page());
        queues.rx.publish();
        Ok(queues)
    }

    fn port(&self) -> &Port {
        &self.port
    }
}

impl BulkQueues {
    fn offer_page(&mut self) {
        let page = FIRST_RX + self.rx.produced as usize % SLOTS;
        self.rx.stage(RxRequest { id: page as u16, padding: 0, grant: reference(page) });
    }

    /// The next reply, and where its page starts. The page is reused only after [`Self::flush`].
    fn pop(&mut self) -> Option<(Tainted<RxReply>, usize)> {
        let page = FIRST_RX + self.rx.consumed as usize % SLOTS;
        let reply = self.rx.pop()?;
        self.offer_page();
        Some((reply, page * PAGE_SIZE))
    }

    /// Copies the next frame to `to`, and says whether its checksum needs no checking. A frame
    /// whose replies make no sense is empty. After `None`, the next one brings an event.
    pub fn receive<'a>(&mut self, to: &'a mut [u8]) -> Option<(Tainted<&'a [u8]>, bool)> {
        let (mut reply, mut page) = self.pop().or_else(|| {
            self.rx.arm();
            self.pop()
        })?;
        let has = |reply: Tainted<RxReply>, flags| !reply.map(|it| it.flags & flags).is(0);
        let (is_checked, mut size) = (has(reply, RX_VALIDATED | RX_CHECKSUM_BLANK), Some(0));
        if has(reply, EXTRA_INFO) {
            size = self.pop().and(size);
        }
        loop {
            size = size.and_then(|size| {
                let part =
                    |it: RxReply| Some((usize::from(it.offset), usize::try_from(it.status).ok()?));
                let fits = |&(offset, length): &(usize, usize)| offset + length <= PAGE_SIZE;
                let (offset, length) = reply.validate(|it| part(it).filter(fits).ok_or(())).ok()?;
                Some(size + self.pages.read(page + offset, to.get_mut(size..size + length)?).len())
            });
            if !has(reply, MORE_DATA) {
                return Some((Tainted::new(&to[..size.unwrap_or(0)]), is_checked));
            }
            (reply, page) = self.pop()?;
        }
    }

    /// Whether the longest frame can be sent. If not, an event comes once the backend has taken some.
    pub fn has_room(&mut self) -> bool {
        let is_free = |tx: &mut Ring<TxRequest, TxReply>| {
            while tx.pop().is_some() {}
            tx.produced.wrapping_sub(tx.consumed) as usize + FRAME_SLOTS <= SLOTS
        };
        is_free(&mut self.tx) || {
            self.tx.arm();
            is_free(&mut self.tx)
        }
    }

    /// With `is_blank` the backend fills in the checksum of TCP or UDP. A frame is lost if there is
    /// no room.
    pub fn send(&mut self, frame: &[u8], is_blank: bool, segment_size: Option<u16>) {
        if frame.len() > MAX_BULK_FRAME || !self.has_room() {
            return;
        }
        let mut extra = segment_size.map(|size| Extra::segmentation(size, false));
        let mut flags =
            if is_blank { TX_CHECKSUM_BLANK } else { 0 } | extra.map_or(0, |_| EXTRA_INFO);
        for (index, part) in frame.chunks(PAGE_SIZE).enumerate() {
            let page = FIRST_TX + self.tx.produced as usize % SLOTS;
            self.pages.write(page * PAGE_SIZE, part);
            flags |= if (index + 1) * PAGE_SIZE < frame.len() { MORE_DATA } else { 0 };
            let (grant, size) =
                (reference(page), if index == 0 { frame } else { part }.len() as u16);
            self.tx.stage(TxRequest { grant, offset: 0, flags, id: page as u16, size });
            if let Some(extra) = extra.take() {
                let [low, high]: [u32; 2] = transmute!(extra);
                self.tx.stage(transmute!([low, high, 0]));
            }
            flags = 0;
        }
    }

    /// Shows the backend the frames that were sent, and the pages that are free again.
    pub fn flush(&mut self) {
        if self.tx.publish() | self.rx.publish() {
            self.port.notify();
        }
    }
}
