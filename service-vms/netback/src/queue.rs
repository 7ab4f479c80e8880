//! One of a frontend's queues, which is a pair of rings: it takes packets from one and puts frames
//! into the other. The frontend is not trusted, and can hold up or lose only its own traffic.

use std::ops::Range;

use backend::{Memory, Start};
use linux_agent::{Grant, PAGE_SIZE};

use crate::backlog::Backlog;
use crate::copier::{Copier, Frame, Space, Worker};
use crate::netif::{self, Fault, Packet, RxReply, RxRing, TxReply, TxRing};
use crate::offload::Offload;

/// A packet whose data the copier has been asked for.
pub struct Fetched {
    pub packet: Packet,
    pub bytes: Range<usize>,
    pub copies: Vec<usize>,
}

pub struct Queue<M> {
    domid: u16,
    tx: TxRing<M>,
    rx: RxRing<M>,
    /// This round's replies. Each ring's fit its journal, so a rollback never splits a packet.
    tx_replies: Vec<TxReply>,
    /// With the copy that fills the slot's page.
    rx_replies: Vec<(RxReply, Option<usize>)>,
    /// The worker whose copies those are. No other may add a frame until it has published them.
    filler: Option<Worker>,
    /// Frames for which the frontend has not offered pages yet, or that found another filler.
    pub backlog: Backlog,
}

impl<M: Memory> Queue<M> {
    pub fn attach(domid: u16, [tx, rx]: [M; 2], start: Start) -> Result<Self, Fault> {
        let (tx, rx) = (TxRing::attach(tx, start)?, RxRing::attach(rx, start)?);
        let (tx_replies, rx_replies, filler, backlog) = Default::default();
        Ok(Self { domid, tx, rx, tx_replies, rx_replies, filler, backlog })
    }

    /// A ring that is broken has some, so that [`Self::fetch`] reports it.
    pub fn has_packets(&self) -> bool {
        self.tx.waiting() != Ok(0)
    }

    /// Takes packets for as long as `pay` agrees. Each is owed an [`Self::answer`], in order.
    pub fn fetch(
        &mut self,
        copier: &mut impl Copier,
        space: &mut Space,
        mut pay: impl FnMut(&Packet) -> bool,
    ) -> Result<Vec<Fetched>, Fault> {
        let (mut fetched, mut slots) = (Vec::new(), 0);
        while slots + netif::MAX_SLOTS <= self.tx.max_batch()
            && let Some(packet) = Packet::peek(&self.tx)?
            && Space(space.0.clone()).take(packet.size).is_some()
            && pay(&packet)
            && let Some(bytes) = space.take(packet.size)
        {
            self.tx.consume(packet.replies.len());
            slots += packet.replies.len();
            let (mut position, mut copies) = (bytes.start, Vec::new());
            for slot in &packet.fragments {
                let grant = Grant { domid: self.domid, reference: slot.grant, offset: slot.offset };
                copies.push(copier.fetch(grant, position, slot.size.into()));
                position += usize::from(slot.size);
            }
            fetched.push(Fetched { packet, bytes, copies });
        }
        Ok(fetched)
    }

    pub fn answer(&mut self, packet: &Packet) {
        self.tx_replies.extend(&packet.replies);
    }

    /// Shows the worker's frames, given the result of its last copies.
    pub fn publish_frames(&mut self, worker: Worker, copied: &[bool]) {
        if self.filler.take_if(|filler| *filler == worker).is_none() {
            return;
        }
        let checked = self.rx_replies.drain(..).map(|(reply, copy)| match copy {
            Some(copy) if !copied[copy] => RxReply { status: netif::ERROR, ..reply },
            _ => reply,
        });
        self.rx.publish(&checked.collect::<Vec<_>>());
    }

    pub fn publish_answers(&mut self) {
        self.tx.publish(&self.tx_replies);
        self.tx_replies.clear();
    }

    /// Whether the frontend must be notified of what was published.
    pub fn needs_notification(&mut self) -> bool {
        self.rx.needs_notification() | self.tx.needs_notification()
    }

    /// Asks for an event when there is more to do. True if there is already. A filler does that
    /// for the frames when it is done.
    pub fn arm(&self, taking: bool) -> Result<bool, Fault> {
        let wanted = self.backlog.front().map(|(data, offload)| slots(data.len(), *offload));
        let can_deliver = match wanted.filter(|_| self.filler.is_none()) {
            Some(wanted) => self.rx.arm(wanted)?,
            None => self.rx.waiting().map(|_| false)?,
        };
        Ok(can_deliver | (taking && self.tx.arm(1)?))
    }

    pub fn has_room(&self, worker: Worker, size: usize, offload: Offload) -> bool {
        // `arm` reports a broken ring.
        let offered = self.rx.waiting().unwrap_or(0);
        let room = offered.min(self.rx.max_batch() - self.rx_replies.len());
        self.filler.is_none_or(|filler| filler == worker) && slots(size, offload) <= room
    }

    /// There must be room.
    pub fn fill(&mut self, frame: &Frame, copier: &mut impl Copier) {
        self.filler = Some(copier.worker());
        let (mut flags, mut extra) = netif::describe(frame.offload);
        for position in frame.bytes.clone().step_by(PAGE_SIZE) {
            let length = PAGE_SIZE.min(frame.bytes.end - position);
            if position + length < frame.bytes.end {
                flags |= netif::MORE_DATA;
            }
            // Xen checks the grant, and the id is only echoed.
            let request = self.rx.peek(0);
            let (id, reference) = (request.map(|it| it.id), request.map(|it| it.grant));
            let grant = Grant { domid: self.domid, reference: reference.token(), offset: 0 };
            let reply = RxReply { id: id.token(), offset: 0, flags, status: length as i16 };
            self.rx_replies.push((reply, Some(copier.send(grant, position, length))));
            self.rx.consume(1);
            if let Some(extra) = extra.take() {
                self.rx_replies.push((extra, None));
                self.rx.consume(1);
            }
            flags = 0;
        }
    }
}

fn slots(size: usize, offload: Offload) -> usize {
    size.div_ceil(PAGE_SIZE) + usize::from(netif::describe(offload).1.is_some())
}
