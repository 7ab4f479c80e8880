//! For the switch's tests: frontends that use their rings as Linux's does, their granted pages,
//! and a wire.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use backend::Memory;
use linux_agent::{Grant, PAGE_SIZE};
use xen_io::ring::{FIRST_SLOT, REQ_EVENT, REQ_PROD, RSP_PROD, needs_event};
use zerocopy::transmute;

use super::{Arrival, BUFFER_SIZE, Wire};
use crate::copier::{Copier, Worker};
use crate::netif::{self, Extra, RxReply, TxReply, TxRequest};
use crate::offload::Offload;

const SLOTS: u32 = 256;

thread_local! {
    /// How many more of the backend's stores reach a ring before it is rolled back.
    pub static STORES_LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
    /// The domains whose frontends have sent an event.
    pub static EVENTS: RefCell<Vec<u16>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub struct RingPage(pub Rc<Vec<Cell<u32>>>);

impl Memory for RingPage {
    fn words(&self) -> usize {
        self.0.len()
    }

    fn load(&self, word: usize) -> u32 {
        self.0[word].get()
    }

    fn store(&self, word: usize, value: u32) {
        if let Some(left) = STORES_LEFT.get().checked_sub(1) {
            STORES_LEFT.set(left);
            self.0[word].set(value);
        }
    }
}

impl RingPage {
    fn new() -> Self {
        Self(Rc::new(vec![Cell::new(0); PAGE_SIZE / 4]))
    }

    fn slot<const N: usize>(&self, index: u32) -> &[Cell<u32>; N] {
        self.0[FIRST_SLOT + (index % SLOTS) as usize * N..].first_chunk().unwrap()
    }

    /// It sends an event only if the backend has asked for one.
    fn push<const N: usize>(&self, domid: u16, request: [u32; N]) {
        let index = self.load(REQ_PROD);
        self.slot::<N>(index).iter().zip(request).for_each(|(word, value)| word.set(value));
        self.0[REQ_PROD].set(index + 1);
        if needs_event(index, index + 1, self.load(REQ_EVENT)) {
            EVENTS.with_borrow_mut(|events| events.push(domid));
        }
    }
}

pub type Grants = Rc<RefCell<HashMap<(u16, u32), Vec<u8>>>>;

pub struct Frontend {
    pub domid: u16,
    pub tx: RingPage,
    pub rx: RingPage,
    grants: Grants,
    tx_seen: u32,
    rx_seen: u32,
    /// The grant in each request that has no reply yet.
    offered: VecDeque<u32>,
}

#[derive(Debug, PartialEq)]
pub struct Received {
    pub bytes: Vec<u8>,
    pub flags: u16,
    pub extra: Option<RxReply>,
}

impl Frontend {
    pub fn new(domid: u16, grants: Grants) -> Self {
        let (tx, rx) = (RingPage::new(), RingPage::new());
        Self { domid, tx, rx, grants, tx_seen: 0, rx_seen: 0, offered: VecDeque::new() }
    }

    pub fn grant(&self, offset: usize, data: &[u8]) -> u32 {
        let mut page = vec![0; PAGE_SIZE];
        page[offset..][..data.len()].copy_from_slice(data);
        let mut grants = self.grants.borrow_mut();
        let reference = grants.len() as u32 + 8;
        grants.insert((self.domid, reference), page);
        reference
    }

    pub fn request(&self, request: TxRequest) {
        self.tx.push::<3>(self.domid, transmute!(request));
    }

    /// Sends `frame` in slots of 3,000 bytes, each with its index in the ring as its id.
    pub fn send(&self, frame: &[u8], segment_size: Option<u16>) {
        let parts = frame.chunks(3000).len();
        for (number, part) in frame.chunks(3000).enumerate() {
            let extra = segment_size.filter(|_| number == 0);
            self.request(TxRequest {
                grant: self.grant(100, part),
                offset: 100,
                flags: extra.map_or(0, |_| netif::EXTRA_INFO | netif::TX_CHECKSUM_BLANK)
                    | if number + 1 < parts { netif::MORE_DATA } else { 0 },
                id: self.tx.load(REQ_PROD) as u16,
                size: if number == 0 { frame.len() } else { part.len() } as u16,
            });
            if let Some(size) = extra {
                let [low, high]: [u32; 2] = transmute!(Extra::segmentation(size, false));
                self.tx.push(self.domid, [low, high, 0]);
            }
        }
    }

    /// How many slots of its ring are free for packets.
    pub fn room(&self) -> u32 {
        SLOTS - (self.tx.load(REQ_PROD) - self.tx.load(RSP_PROD))
    }

    pub fn replies(&mut self) -> Vec<TxReply> {
        let new = std::mem::replace(&mut self.tx_seen, self.tx.load(RSP_PROD))..self.tx_seen;
        new.map(|index| transmute!(self.tx.slot::<3>(index)[0].get())).collect()
    }

    /// How many of its pages have not come back with a frame.
    pub fn offered(&self) -> usize {
        self.offered.len()
    }

    pub fn offer(&mut self, pages: usize) {
        for _ in 0..pages {
            let grant = self.grant(0, &[]);
            self.rx.push(self.domid, [self.rx.load(REQ_PROD) % SLOTS, grant]);
            self.offered.push_back(grant);
        }
    }

    /// Panics at a frame that is not all there.
    pub fn received(&mut self) -> Vec<Received> {
        let mut frames = Vec::new();
        while self.rx_seen != self.rx.load(RSP_PROD) {
            let (mut reply, mut bytes) = self.next_data();
            let flags = reply.flags & (netif::RX_VALIDATED | netif::RX_CHECKSUM_BLANK);
            let extra = (reply.flags & netif::EXTRA_INFO != 0).then(|| self.next_slot().0);
            while reply.flags & netif::MORE_DATA != 0 {
                let more;
                (reply, more) = self.next_data();
                bytes.extend(more);
            }
            frames.push(Received { bytes, flags, extra });
        }
        frames
    }

    fn next_slot(&mut self) -> (RxReply, u32) {
        assert_ne!(self.rx_seen, self.rx.load(RSP_PROD), "a frame is cut short");
        let words = self.rx.slot::<2>(self.rx_seen).each_ref().map(Cell::get);
        self.rx_seen += 1;
        (transmute!(words), self.offered.pop_front().unwrap())
    }

    fn next_data(&mut self) -> (RxReply, Vec<u8>) {
        let (reply, grant) = self.next_slot();
        assert_eq!(u32::from(reply.id), (self.rx_seen - 1) % SLOTS);
        let length = usize::try_from(reply.status).unwrap_or(0);
        (reply, self.grants.borrow()[&(self.domid, grant)][..length].to_vec())
    }
}

pub struct Copies {
    pub worker: Worker,
    pub grants: Grants,
    buffer: Vec<u8>,
    batch: Vec<(bool, Grant, usize, usize)>,
}

impl Default for Copies {
    fn default() -> Self {
        let worker = Worker { number: 0, of: 1 };
        Self { worker, grants: Grants::default(), buffer: vec![0; BUFFER_SIZE], batch: Vec::new() }
    }
}

impl Copier for Copies {
    fn worker(&self) -> Worker {
        self.worker
    }

    fn buffer(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    fn fetch(&mut self, grant: Grant, position: usize, length: usize) -> usize {
        self.batch.push((false, grant, position, length));
        self.batch.len() - 1
    }

    fn send(&mut self, grant: Grant, position: usize, length: usize) -> usize {
        self.batch.push((true, grant, position, length));
        self.batch.len() - 1
    }

    fn run(&mut self) -> anyhow::Result<Vec<bool>> {
        let mut grants = self.grants.borrow_mut();
        let copy = |(to_guest, grant, position, length): (bool, Grant, usize, usize)| {
            let ours = &mut self.buffer[position..][..length];
            let page = grants.get_mut(&(grant.domid, grant.reference))?;
            let theirs = page.get_mut(grant.offset.into()..)?.get_mut(..length)?;
            if to_guest {
                theirs.copy_from_slice(ours)
            } else {
                ours.copy_from_slice(theirs)
            }
            Some(())
        };
        Ok(self.batch.drain(..).map(copy).map(|done| done.is_some()).collect())
    }
}

#[derive(Default)]
pub struct Cable {
    pub arriving: VecDeque<(Vec<u8>, Option<u16>)>,
    pub sent: Vec<(Vec<u8>, Option<u16>)>,
    /// It is congested while that many frames are in `sent`.
    pub capacity: Option<usize>,
}

impl Wire for Cable {
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Arrival> {
        let (frame, vlan) = self.arriving.pop_front()?;
        buffer[..frame.len()].copy_from_slice(&frame);
        Some(Arrival { size: frame.len(), offload: Offload::Nothing, vlan })
    }

    fn send(&mut self, frame: &[u8], _: Offload, vlan: Option<u16>) -> bool {
        self.sent.push((frame.to_vec(), vlan));
        true
    }

    fn is_congested(&mut self) -> bool {
        self.capacity.is_some_and(|capacity| self.sent.len() >= capacity)
    }
}
