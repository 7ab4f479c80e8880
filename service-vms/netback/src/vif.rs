//! One frontend's pair of rings: takes packets from one and puts frames into the other.
//! The frontend is not trusted, and can hold up or lose only its own traffic.

use std::ops::Range;

use backend::{Memory, Start};
use linux_agent::{Grant, PAGE_SIZE};

use crate::backlog::{Backlog, Sender};
use crate::netif::{self, Fault, Packet, RxReply, RxRing, TxReply, TxRing};
use crate::offload::{Abilities, Offload};

/// Grant copies between guests and one buffer, as [`linux_agent::CopyBatch`] makes them.
pub trait Copier {
    fn buffer(&mut self) -> &mut [u8];
    /// Each returns the copy's index in the result of the next `run`.
    fn fetch(&mut self, grant: Grant, position: usize, length: usize) -> usize;
    fn send(&mut self, grant: Grant, position: usize, length: usize) -> usize;
    fn run(&mut self) -> anyhow::Result<Vec<bool>>;
}

/// A frame in the copier's buffer.
#[derive(Clone, Debug)]
pub struct Frame {
    pub bytes: Range<usize>,
    pub offload: Offload,
}

/// Hands out the copier's buffer for one round.
pub struct Space(pub Range<usize>);

impl Space {
    pub fn take(&mut self, size: usize) -> Option<Range<usize>> {
        let start = self.0.start;
        // A copy that crosses one of our pages costs two.
        let start = if start % PAGE_SIZE + size > PAGE_SIZE {
            start.next_multiple_of(PAGE_SIZE)
        } else {
            start
        };
        let taken = Some(start..start + size).filter(|taken| taken.end <= self.0.end)?;
        self.0.start = taken.end;
        Some(taken)
    }
}

/// A packet whose data the copier has been asked for.
pub struct Fetched {
    pub packet: Packet,
    pub bytes: Range<usize>,
    pub copies: Vec<usize>,
}

/// What a guest has been given, and what it has lost, since this was last taken.
#[derive(Default)]
pub struct Received {
    pub bytes: u64,
    pub packets: u64,
    pub drops: u64,
}

pub struct Rings<M> {
    domid: u16,
    abilities: Abilities,
    tx: TxRing<M>,
    rx: RxRing<M>,
    /// This round's replies. Each ring's fit its journal, so a rollback never splits a packet.
    tx_replies: Vec<TxReply>,
    /// With the copy that fills the slot's page.
    rx_replies: Vec<(RxReply, Option<usize>)>,
    /// Frames for which the frontend has not offered pages yet.
    backlog: Backlog,
    pub received: Received,
}

impl<M: Memory> Rings<M> {
    pub fn attach(
        domid: u16,
        [tx, rx]: [M; 2],
        abilities: Abilities,
        start: Start,
    ) -> Result<Self, Fault> {
        let (tx, rx) = (TxRing::attach(tx, start)?, RxRing::attach(rx, start)?);
        let (tx_replies, rx_replies, backlog, received) = Default::default();
        Ok(Self { domid, abilities, tx, rx, tx_replies, rx_replies, backlog, received })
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

    /// Gives the guest a frame, now or later. At most `limit` bytes wait for it.
    pub fn deliver(
        &mut self,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
        limit: usize,
    ) {
        if let (Offload::Pending(work), false) =
            (frame.offload, self.abilities.cover(frame.offload))
        {
            for finished in work.finish(&copier.buffer()[frame.bytes.clone()]).unwrap_or_default() {
                self.keep(sender, &finished, Offload::Verified, limit);
            }
        } else if self.backlog.is_empty() && self.has_room(frame.bytes.len(), frame.offload) {
            self.fill(frame, copier);
        } else {
            self.keep(sender, &copier.buffer()[frame.bytes.clone()], frame.offload, limit);
        }
    }

    /// Delivers what waits, as far as the frontend has offered pages.
    pub fn flush(&mut self, copier: &mut impl Copier, space: &mut Space) {
        while let Some((data, offload)) = self.backlog.front()
            && self.has_room(data.len(), *offload)
            && let Some(bytes) = space.take(data.len())
        {
            copier.buffer()[bytes.clone()].copy_from_slice(data);
            self.fill(&Frame { bytes, offload: *offload }, copier);
            self.backlog.pop_front();
        }
    }

    /// Shows the round's frames, given the result of its last copies.
    pub fn publish_frames(&mut self, copied: &[bool]) {
        let checked = self.rx_replies.drain(..).map(|(reply, copy)| match copy {
            Some(copy) if !copied[copy] => RxReply { status: netif::ERROR, ..reply },
            _ => reply,
        });
        self.rx.publish(&checked.collect::<Vec<_>>());
    }

    /// Shows the round's answers. True if the frontend must be notified, of those or of frames.
    pub fn publish_answers(&mut self) -> bool {
        self.tx.publish(&self.tx_replies);
        self.tx_replies.clear();
        self.rx.needs_notification() | self.tx.needs_notification()
    }

    /// Asks for an event when there is more to do. True if there is already.
    pub fn arm(&self, taking: bool) -> Result<bool, Fault> {
        let wanted = self.backlog.front().map(|(data, offload)| slots(data.len(), *offload));
        let can_deliver = match wanted {
            Some(wanted) => self.rx.arm(wanted)?,
            None => self.rx.waiting().map(|_| false)?,
        };
        Ok(can_deliver | (taking && self.tx.arm(1)?))
    }

    fn takes(&self, size: usize) -> bool {
        size <= PAGE_SIZE || self.abilities.scatter_gather
    }

    fn has_room(&self, size: usize, offload: Offload) -> bool {
        // `arm` reports a broken ring.
        let offered = self.rx.waiting().unwrap_or(0);
        let room = offered.min(self.rx.max_batch() - self.rx_replies.len());
        self.takes(size) && slots(size, offload) <= room
    }

    /// Queues a frame that is not in the copier's buffer. At most `limit` bytes wait.
    pub fn keep(&mut self, sender: Sender, data: &[u8], offload: Offload, limit: usize) {
        self.received.drops += match self.takes(data.len()) {
            true => self.backlog.push(sender, data, offload, limit),
            false => 1,
        };
    }

    /// Queues all of a frame's segments behind those that wait, or none of them. Says which.
    pub fn keep_whole(&mut self, data: &[u8], offload: Offload, limit: usize) -> bool {
        if !self.backlog.is_empty() && self.backlog.size() + data.len() > limit {
            return false;
        }
        let frames = match offload {
            Offload::Pending(work) => work.finish(data).unwrap_or_default(),
            _ => vec![data.to_vec()],
        };
        frames.iter().for_each(|it| self.keep(Sender::Switch, it, Offload::Nothing, usize::MAX));
        true
    }

    fn fill(&mut self, frame: &Frame, copier: &mut impl Copier) {
        self.received.bytes += frame.bytes.len() as u64;
        self.received.packets += 1;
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
