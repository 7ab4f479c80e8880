//! Moves frames between vifs and the wire, in rounds of two batches of grant copies each.
//!
//! It learns no MACs: a vif has the one that its Toolstack gave it, and every other is on the
//! wire. A packet is answered only after it was passed on, so a rollback may repeat it but not
//! lose it, unless it was waiting for a new address.
//!
//! A round looks only at the vifs that have sent an event or get a frame. It has three steps with
//! Xen's copies between them, and the steps of several workers' rounds may come in any order.

mod announcing;
mod anticipation;
pub mod bridges;
mod confinement;
mod forwarding;
mod outcome;
mod port;
mod ports;
mod recording;
mod shares;
mod splicing;
mod throttle;
pub mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use backend::{DeviceId, Memory};
use vm_settings::{Bridge, Reservation};

use crate::addresses::{Addresses, Client, Probe};
use crate::backlog::Sender;
use crate::copier::{Copier, Frame, Space, Worker};
use crate::counts::Counters;
use crate::neighbour::{self, SWITCH};
use crate::netif::Packet;
use crate::offload::Offload;
use crate::queue::Fetched;
use announcing::Announcing;
use anticipation::Anticipation;
use confinement::{Pair, Unreported};
pub use outcome::Outcome;
use ports::Ports;
use shares::Shares;

/// A round's buffer. A quarter each is for waiting frames and the wire, and half for the guests.
pub const BUFFER_SIZE: usize = 4 * QUARTER;
const QUARTER: usize = 256 << 10;
/// The frames that may wait for all guests, in equal shares, and for any one.
const BACKLOG: usize = 8 << 20;
const VIF_BACKLOG: usize = 1 << 20;
/// Probes may wait beyond that, so that a flood does not silence a guest.
const PROBE_BACKLOG: usize = 16 << 10;

/// A frame from the wire.
pub struct Arrival {
    pub size: usize,
    pub offload: Offload,
    pub vlan: Option<u16>,
}

pub trait Wire {
    /// Takes the next frame, if there is one, into a buffer that holds the longest.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Arrival>;
    /// False if the frame is lost, because the wire is down or full.
    fn send(&mut self, frame: &[u8], offload: Offload, vlan: Option<u16>) -> bool;
    /// Whether so much waits to be sent that there is room only for a little more.
    fn is_congested(&mut self) -> bool;
}

/// Xen's word on the frontends' domains.
pub trait Domains {
    fn describe(&self, domid: u16) -> Client;
    /// Whether one is the other's QemuVM.
    fn are_one_machine(&self, a: u16, b: u16) -> bool;
}

/// One worker's round, between its steps.
pub struct Round {
    worker: Worker,
    turns: Vec<DeviceId>,
    fetched: Vec<(DeviceId, Fetched)>,
    /// What [`Switch::taking`] was at its start.
    taking: bool,
    outcome: Outcome,
}

pub struct Switch<M> {
    /// By their index in `addresses`.
    bridges: BTreeMap<usize, Bridge>,
    pub addresses: Vec<Addresses>,
    vifs: Ports<M>,
    shares: Shares,
    pub counters: Counters,
    announcing: Option<Announcing>,
    max_vifs: usize,
    /// The vifs that have frames which wait for a new address.
    holding: BTreeSet<DeviceId>,
    /// Each Gate's vif.
    gates: BTreeMap<Pair, DeviceId>,
    pub unreported: Unreported,
    /// While false, the guests' packets stay in their rings.
    pub taking: bool,
    /// While false, an address that looks free may be in a note that has not been read yet.
    pub has_recovered: bool,
    /// The time since the host's boot, which the caller keeps right.
    pub now: Duration,
    /// When the last round began.
    last_round: Duration,
    rounds: u64,
}

impl<M: Memory> Switch<M> {
    pub fn new(bridges: Vec<Bridge>, reservations: &[Reservation], max_vifs: usize) -> Self {
        let on = |bridge: &Bridge| {
            Addresses::new(reservations.iter().filter(|it| it.bridge == bridge.name))
        };
        Self {
            addresses: bridges.iter().map(on).collect(),
            bridges: bridges.into_iter().enumerate().collect(),
            vifs: Ports::default(),
            shares: Shares::default(),
            counters: Counters::default(),
            announcing: None,
            max_vifs,
            holding: BTreeSet::new(),
            gates: BTreeMap::new(),
            unreported: Unreported::default(),
            taking: true,
            has_recovered: false,
            now: Duration::ZERO,
            last_round: Duration::ZERO,
            rounds: 0,
        }
    }

    /// What follows is this worker's doing.
    fn enter(&mut self, worker: Worker) {
        (self.vifs.worker, self.shares.worker) = (worker.number, worker.number);
    }

    /// A vif's frontend has sent an event, so the worker's next round looks at its rings.
    pub fn wake(&mut self, worker: Worker, id: DeviceId) {
        self.enter(worker);
        self.vifs.wake(id);
    }

    /// Asks the copier for the guests' packets.
    pub fn begin_round(&mut self, copier: &mut impl Copier, wire: &mut impl Wire) -> Round {
        let (worker, mut outcome) = (copier.worker(), Outcome::default());
        self.enter(worker);
        let turns = self.vifs.turns(self.now);
        self.shares.begin_round(wire.is_congested(), self.now);
        let fetched = self.fetch(&turns, copier, &mut outcome);
        Round { worker, turns, fetched, taking: self.taking, outcome }
    }

    /// Passes those packets and the wire's frames on, and asks the copier to give guests theirs.
    pub fn forward_round(
        &mut self,
        round: &mut Round,
        copied: &[bool],
        copier: &mut impl Copier,
        wire: &mut impl Wire,
        domains: &impl Domains,
    ) {
        let Round { worker, turns, fetched, outcome, .. } = round;
        self.enter(*worker);
        let mut space = Space(0..QUARTER);
        let released = self.release(copier, &mut space);
        for &mut id in turns {
            self.vifs.rings(id).into_iter().for_each(|rings| rings.flush(copier, &mut space));
        }
        for (sender, frame) in released {
            self.pass_on(sender, Some(frame), copier, wire, outcome);
        }
        for (sender, mut fetched) in fetched.drain(..) {
            let frame = port::frame_of(&fetched, copied, copier.buffer());
            let may_go = frame.as_ref().is_none_or(|frame| self.record(sender, frame, copier));
            if may_go && !self.pass_on(sender, frame, copier, wire, outcome) {
                fetched.packet.refuse();
            }
            if let Some(queue) = self.vifs.rings(sender).and_then(|rings| rings.queue(*worker)) {
                queue.answer(&fetched.packet);
            }
        }
        outcome.busy = self.take_from_wire(copier, wire);
        self.send_probes(wire, domains);
        outcome.has_announced = self.go_on_announcing(wire);
    }

    pub fn publish_round(&mut self, mut round: Round, copied: &[bool]) -> Outcome {
        self.enter(round.worker);
        let (patience, mut outcome) = (self.publish(&mut round, copied), round.outcome);
        let settling = self.addresses.iter().filter_map(Addresses::due).min();
        let settling = settling.filter(|_| self.has_recovered);
        let due = [settling, self.vifs.next_alarm(), self.announcing.map(|it| it.due), patience];
        outcome.again_in = due.into_iter().flatten().min().map(|it| it.saturating_sub(self.now));
        outcome
    }

    /// Tells the switch when its caller was done with the round that had this outcome.
    pub fn end_round(&mut self, outcome: &Outcome, ended: Duration) {
        let is_idle = outcome.awaits_neighbour && !outcome.busy;
        self.shares.anticipation.end_round(self.now, ended, is_idle);
    }

    /// Shows the round's work to the frontends, and lets those vifs rest that have no more. If
    /// some wait for the wire or for a neighbour, it says until when at the most.
    fn publish(&mut self, round: &mut Round, copied: &[bool]) -> Option<Duration> {
        let (worker, outcome) = (round.worker, &mut round.outcome);
        let (awake, mut patience) = (self.vifs.take_awake(), None);
        let expected = self.shares.lowest_expected();
        for &id in &awake {
            self.vifs.rings(id).into_iter().for_each(|rings| rings.publish_frames(worker, copied));
        }
        for id in awake {
            let Some(vif) = self.vifs.get_mut(id) else { continue };
            vif.count_received();
            let (throttled, queued) =
                (vif.throttled_until(self.now), self.shares.awaits_wire(vif.guest));
            let Some(rings) = &mut vif.rings else { continue };
            outcome.notify.extend(rings.publish_answers(worker).map(|queue| (id, queue)));
            let is_ahead = expected.is_some_and(|other| self.shares.is_ahead(vif.guest, other));
            let yields = is_ahead && throttled.is_none() && rings.has_packets(worker);
            let is_stopped = !round.taking || queued.is_some() || yields;
            let busy =
                rings.arm(worker, !is_stopped && throttled.is_none()).unwrap_or_else(|fault| {
                    vif.fail(fault, outcome);
                    false
                });
            outcome.busy |= busy;
            outcome.awaits_wire |= queued.is_some();
            outcome.awaits_neighbour |= yields;
            let waits = [patience, queued, yields.then(|| Anticipation::deadline(self.now))];
            patience = waits.into_iter().flatten().min();
            // No second event would come for packets that were left in their ring.
            if busy || is_stopped {
                self.vifs.wake(id);
            } else if let Some(time) = throttled {
                self.vifs.wake_at(time, id);
            }
        }
        patience
    }

    /// Takes packets from the guests that have been served least.
    fn fetch(
        &mut self,
        turns: &[DeviceId],
        copier: &mut impl Copier,
        outcome: &mut Outcome,
    ) -> Vec<(DeviceId, Fetched)> {
        let (now, worker, mut senders) = (self.now, copier.worker(), Vec::new());
        for &id in turns.iter().filter(|_| self.taking) {
            if let Some(vif) = self.vifs.get_mut(id)
                && vif.rings.as_ref().is_some_and(|rings| rings.has_packets(worker))
                && vif.throttled_until(now).or(self.shares.awaits_wire(vif.guest)).is_none()
            {
                senders.push((vif.guest, vif.last_turn, id));
            }
        }
        self.shares.admit(senders.iter().map(|(guest, ..)| *guest));
        senders.sort_by_key(|(guest, last_turn, _)| (self.shares.served(*guest), *last_turn));
        self.rounds += 1;

        let (mut all, mut space) = (Vec::new(), Space(2 * QUARTER..BUFFER_SIZE));
        for (guest, _, id) in senders {
            let Some(mut turn) = self.shares.turn(guest) else { continue };
            let Some(vif) = self.vifs.get_mut(id) else { continue };
            vif.last_turn = self.rounds;
            let throttle = vif.throttle.as_ref();
            let pay = |packet: &Packet| {
                let may_go = throttle.is_none_or(|it| it.holds_until(now).is_none())
                    && turn.pay(packet.size, packet.replies.len());
                throttle.iter().filter(|_| may_go).for_each(|it| it.pay(packet.size, now));
                may_go
            };
            let queue = vif.rings.as_mut().and_then(|rings| rings.queue(worker));
            match queue.map(|queue| queue.fetch(copier, &mut space, pay)) {
                Some(Ok(packets)) => all.extend(packets.into_iter().map(|packet| (id, packet))),
                Some(Err(fault)) => vif.fail(fault, outcome),
                None => {}
            }
        }
        all
    }

    /// Settles the addresses that have waited long enough, and gives the frames that waited too.
    fn release(&mut self, copier: &mut impl Copier, space: &mut Space) -> Vec<(DeviceId, Frame)> {
        let mut released = Vec::new();
        // This VM may have stood still, and an objection that came in time must be heard first.
        let heard_until = std::mem::replace(&mut self.last_round, self.now);
        for (bridge, addresses) in self.addresses.iter_mut().enumerate() {
            if !self.has_recovered {
                continue;
            }
            addresses.resume(self.now);
            if addresses.due().is_none_or(|due| heard_until < due) {
                continue;
            }
            addresses.settle(heard_until);
            self.holding.retain(|&sender| {
                let Some(vif) = self.vifs.get_mut(sender) else { return false };
                if vif.bridge != bridge {
                    return true;
                }
                for (data, offload) in std::mem::take(&mut vif.held) {
                    let Some(bytes) = space.take(data.len()) else { continue };
                    copier.buffer()[bytes.clone()].copy_from_slice(&data);
                    released.push((sender, Frame { bytes, offload }));
                }
                false
            });
        }
        released
    }

    fn send_probes(&mut self, wire: &mut impl Wire, domains: &impl Domains) {
        let limit = self.backlog_limit() + PROBE_BACKLOG;
        for (&bridge, &Bridge { uplink, vlan, .. }) in &self.bridges {
            let addresses = &mut self.addresses[bridge];
            for probe in std::mem::take(&mut addresses.probes) {
                let (mac, address) = match probe {
                    Probe::Station(mac, address) => (mac, address),
                    Probe::Wire(from, address) => {
                        if uplink {
                            wire.send(&neighbour::probe(from, address), Offload::Nothing, vlan);
                        }
                        continue;
                    }
                };
                let (mut is_sent, mut is_paused) = (false, false);
                self.vifs.visit(bridge, mac..=mac, |vif| {
                    is_paused |= domains.describe(vif.id.domid).is_paused;
                    if let Some(rings) = vif.rings.as_mut().filter(|_| !vif.superseded) {
                        let probe = neighbour::probe(SWITCH, address);
                        rings.keep(Sender::Switch, &probe, Offload::Nothing, limit);
                        is_sent = true;
                    }
                });
                if is_sent && !is_paused {
                    addresses.asked(mac, address);
                }
            }
        }
    }

    fn backlog_limit(&self) -> usize {
        VIF_BACKLOG.min(BACKLOG / self.vifs.count().max(1))
    }
}

#[cfg(test)]
mod crowds;
#[cfg(test)]
mod fairness;
#[cfg(test)]
mod frontend;
#[cfg(test)]
mod manifests;
#[cfg(test)]
mod queues;
#[cfg(test)]
mod servers;
#[cfg(test)]
mod spoofing;
#[cfg(test)]
mod tests;
