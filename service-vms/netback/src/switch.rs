//! Moves frames between vifs and the wire, in rounds of two batches of grant copies each.
//!
//! It learns no MACs: a vif has the one that its Toolstack gave it, and every other is on the
//! wire. A packet is answered only after it was passed on, so a rollback may repeat it but not
//! lose it, unless it was waiting for a new address.
//!
//! A round looks only at the vifs that have sent an event or get a frame.

mod outcome;
mod port;
mod ports;
pub mod wiring;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use backend::{DeviceId, Memory};
use vm_settings::{Bridge, Permit, Reservation};

use crate::addresses::{Addresses, Client, Probe, Verdict};
use crate::frame::{Ethernet, MAX_FRAME, is_multicast};
use crate::neighbour::{self, SWITCH};
use crate::offload::Offload;
use crate::vif::{Copier, Fetched, Frame, Space};
use crate::violation::Violation;
use outcome::Outcome;
use ports::Ports;

/// A round's buffer. A quarter each is for waiting frames and the wire, and half for the guests.
pub const BUFFER_SIZE: usize = 4 * QUARTER;
const QUARTER: usize = 256 << 10;
/// What one guest sends in a round before the next has its turn.
const QUOTA: usize = 128 << 10;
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
    /// Takes the next frame, if there is one, into a buffer of [`MAX_FRAME`] bytes.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Arrival>;
    /// The frame is lost if the wire is down or full.
    fn send(&mut self, frame: &[u8], offload: Offload, vlan: Option<u16>);
}

/// Xen's word on the frontends' domains.
pub trait Domains {
    fn describe(&self, domid: u16) -> Client;
    /// Whether one is the other's QemuVM.
    fn are_one_machine(&self, a: u16, b: u16) -> bool;
}

pub struct Switch<M> {
    bridges: Vec<Bridge>,
    /// One for each bridge.
    pub addresses: Vec<Addresses>,
    vifs: Ports<M>,
    max_vifs: usize,
    /// The vifs that have frames which wait for a new address.
    holding: BTreeSet<DeviceId>,
    /// While false, the guests' packets stay in their rings.
    pub taking: bool,
    /// While false, an address that looks free may be in a note that has not been read yet.
    pub has_recovered: bool,
    /// The time since the host's boot, which the caller keeps right.
    pub now: Duration,
    /// When the last round began.
    last_round: Duration,
}

impl<M: Memory> Switch<M> {
    pub fn new(bridges: Vec<Bridge>, reservations: &[Reservation], max_vifs: usize) -> Self {
        let on = |bridge: &Bridge| {
            Addresses::new(reservations.iter().filter(|it| it.bridge == bridge.name))
        };
        let (addresses, vifs) = (bridges.iter().map(on).collect(), Ports::default());
        let (holding, has_recovered, now, last_round) = Default::default();
        Self {
            bridges,
            addresses,
            vifs,
            max_vifs,
            holding,
            taking: true,
            has_recovered,
            now,
            last_round,
        }
    }

    /// A vif's frontend has sent an event, so the next round looks at its rings.
    pub fn wake(&mut self, id: DeviceId) {
        self.vifs.wake(id);
    }

    /// Fails only if the copier does.
    pub fn round(
        &mut self,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
        domains: &impl Domains,
    ) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let turns = self.vifs.turns();
        let fetched = self.fetch(&turns, copier, &mut outcome);
        let copied = copier.run()?;

        let mut space = Space(0..QUARTER);
        let released = self.release(copier, &mut space);
        for &id in &turns {
            self.vifs.rings(id).into_iter().for_each(|rings| rings.flush(copier, &mut space));
        }
        for (sender, frame) in released {
            self.pass_on(sender, Some(frame), copier, wire, &mut outcome);
        }
        for (sender, mut fetched) in fetched {
            let frame = port::frame_of(&fetched, &copied, copier.buffer());
            if !self.pass_on(sender, frame, copier, wire, &mut outcome) {
                fetched.packet.refuse();
            }
            if let Some(rings) = self.vifs.rings(sender) {
                rings.answer(&fetched.packet);
            }
        }
        outcome.busy = self.take_from_wire(copier, wire);
        self.send_probes(wire, domains);
        let due = self.addresses.iter().filter_map(Addresses::due).min();
        outcome.again_in =
            due.filter(|_| self.has_recovered).map(|due| due.saturating_sub(self.now));

        let copied = copier.run()?;
        self.publish(&copied, &mut outcome);
        Ok(outcome)
    }

    /// Shows the round's work to the frontends, and lets those vifs rest that have no more.
    fn publish(&mut self, copied: &[bool], outcome: &mut Outcome) {
        let awake = self.vifs.take_awake();
        for &id in &awake {
            self.vifs.rings(id).into_iter().for_each(|rings| rings.publish_frames(copied));
        }
        for id in awake {
            let Some(vif) = self.vifs.get_mut(id) else { continue };
            let Some(rings) = &mut vif.rings else { continue };
            if rings.publish_answers() {
                outcome.notify.push(id);
            }
            let busy = rings.arm(self.taking).unwrap_or_else(|fault| {
                vif.fail(fault, outcome);
                false
            });
            outcome.busy |= busy;
            // No second event would come for packets that were left in their ring.
            if busy || !self.taking {
                self.vifs.wake(id);
            }
        }
    }

    fn fetch(
        &mut self,
        turns: &[DeviceId],
        copier: &mut impl Copier,
        outcome: &mut Outcome,
    ) -> Vec<(DeviceId, Fetched)> {
        let (mut all, mut space) = (Vec::new(), Space(2 * QUARTER..BUFFER_SIZE));
        for &id in turns.iter().filter(|_| self.taking) {
            let Some(vif) = self.vifs.get_mut(id) else { continue };
            match vif.rings.as_mut().map(|rings| rings.fetch(copier, &mut space, QUOTA)) {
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
            if !self.has_recovered || addresses.due().is_none_or(|due| heard_until < due) {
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

    /// Forwards a guest's frame if it may go now. False if it breaks a rule.
    fn pass_on(
        &mut self,
        sender: DeviceId,
        frame: Option<Frame>,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
        outcome: &mut Outcome,
    ) -> bool {
        let Some(vif) = self.vifs.get_mut(sender) else { return false };
        let (bridge, addresses) = (vif.bridge, &mut self.addresses[vif.bridge]);
        let Some(frame) = frame else {
            vif.report(Violation::Malformed, self.now, outcome);
            return false;
        };
        let data = &copier.buffer()[frame.bytes.clone()];
        match vif.judge((data, frame.offload), addresses, self.now) {
            Ok(Verdict::Pass) => {}
            Ok(Verdict::Wait) => {
                self.holding.insert(sender);
                return true;
            }
            Ok(Verdict::Discard) => return true,
            Err(violation) => {
                vif.report(violation, self.now, outcome);
                return false;
            }
        }
        if vif.identity.permits(Permit::DhcpServer) || vif.identity.permits(Permit::Router) {
            addresses.overhear(data, false, self.now);
        }
        let is_local = self.deliver(bridge, &frame, copier);
        let Bridge { uplink, vlan, .. } = self.bridges[bridge];
        if uplink && !is_local {
            wire.send(&copier.buffer()[frame.bytes], frame.offload, vlan);
        }
        true
    }

    fn send_probes(&mut self, wire: &mut impl Wire, domains: &impl Domains) {
        let limit = self.backlog_limit() + PROBE_BACKLOG;
        for (bridge, addresses) in self.addresses.iter_mut().enumerate() {
            let Bridge { uplink, vlan, .. } = self.bridges[bridge];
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
                        rings.keep(&neighbour::probe(SWITCH, address), Offload::Nothing, limit);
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

    /// True if it stopped for lack of space.
    fn take_from_wire(&mut self, copier: &mut impl Copier, wire: &mut impl Wire) -> bool {
        let mut space = Space(QUARTER..2 * QUARTER);
        while let Some(room) = Space(space.0.clone()).take(MAX_FRAME) {
            let buffer = &mut copier.buffer()[room.clone()];
            let Some(Arrival { size, offload, vlan }) = wire.receive(buffer) else { return false };
            space.0.start = room.start + size.max(1);
            let Some(Ethernet { source, .. }) = Ethernet::parse(&buffer[..size]) else { continue };
            let Some(bridge) = self.bridges.iter().position(|it| it.uplink && it.vlan == vlan)
            else {
                continue;
            };
            // Nobody on the wire speaks for one of our guests.
            if self.vifs.with_mac(bridge, source).next().is_none() {
                self.addresses[bridge].overhear(&buffer[..size], true, self.now);
                let frame = Frame { bytes: room.start..room.start + size, offload };
                self.deliver(bridge, &frame, copier);
            }
        }
        true
    }

    /// Gives a frame to the vifs that it is for. True if it is for one of them alone.
    fn deliver(&mut self, bridge: usize, frame: &Frame, copier: &mut impl Copier) -> bool {
        let data = &copier.buffer()[frame.bytes.clone()];
        let Some(Ethernet { destination, source, .. }) = Ethernet::parse(data) else { return true };
        let is_group = is_multicast(destination);
        let audience = is_group.then(|| self.addresses[bridge].audience(data, self.now));
        let (limit, mut is_found) = (self.backlog_limit(), false);
        let mut give = |macs| {
            self.vifs.visit(bridge, macs, |vif| {
                is_found = true;
                if vif.identity.mac != source
                    && !vif.superseded
                    && let Some(rings) = &mut vif.rings
                {
                    rings.deliver(frame, copier, limit);
                }
            });
        };
        match audience {
            None => give(destination..=destination),
            Some(None) => give([0; 6]..=[0xff; 6]),
            Some(Some(macs)) => macs.into_iter().for_each(|mac| give(mac..=mac)),
        }
        destination == SWITCH || is_found && !is_group
    }
}

#[cfg(test)]
mod crowds;
#[cfg(test)]
mod frontend;
#[cfg(test)]
mod spoofing;
#[cfg(test)]
mod tests;
