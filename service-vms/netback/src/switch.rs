//! Moves frames between vifs and the wire, in rounds of two batches of grant copies each.
//!
//! It learns no MACs: a vif has the one that its Toolstack gave it, and every other is on the
//! wire. A packet is answered only after it was passed on, so a rollback may repeat it but not
//! lose it, unless it was waiting for a new address.

mod port;
mod wiring;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use backend::{DeviceId, Memory};
use vm_settings::{Bridge, Permit, Reservation};

use crate::addresses::{Addresses, Client, Probe, Verdict};
use crate::frame::{Ethernet, MAX_FRAME, is_multicast};
use crate::neighbour::{self, SWITCH};
use crate::netif::Fault;
use crate::offload::Offload;
use crate::vif::{Copier, Fetched, Frame, Space};
use crate::violation::Violation;
use port::Port;
pub use wiring::Wanted;

pub const MAX_VIFS: usize = 128;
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

/// What a round leaves for its caller to do.
#[derive(Debug, Default)]
pub struct Outcome {
    pub notify: Vec<DeviceId>,
    /// The drops that are to be logged.
    pub violations: Vec<(DeviceId, Violation)>,
    /// These are disconnected.
    pub failed: Vec<(DeviceId, Fault)>,
    /// There is more to do, for which no event may come.
    pub busy: bool,
    /// Another round is needed after this long.
    pub again_in: Option<Duration>,
}

pub struct Switch<M> {
    bridges: Vec<Bridge>,
    /// One for each bridge.
    pub addresses: Vec<Addresses>,
    /// Rotated, so that each comes first in turn.
    vifs: VecDeque<Port<M>>,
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
    pub fn new(bridges: Vec<Bridge>, reservations: &[Reservation]) -> Self {
        let on = |bridge: &Bridge| {
            Addresses::new(reservations.iter().filter(|it| it.bridge == bridge.name))
        };
        let (addresses, vifs) = (bridges.iter().map(on).collect(), VecDeque::new());
        let (has_recovered, now, last_round) = Default::default();
        Self { bridges, addresses, vifs, taking: true, has_recovered, now, last_round }
    }

    /// Fails only if the copier does.
    pub fn round(
        &mut self,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
        domains: &impl Domains,
    ) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let fetched = self.fetch(copier, &mut outcome);
        let copied = copier.run()?;

        let mut space = Space(0..QUARTER);
        let released = self.release(copier, &mut space);
        for rings in self.vifs.iter_mut().filter_map(|vif| vif.rings.as_mut()) {
            rings.flush(copier, &mut space);
        }
        for (sender, frame) in released {
            self.pass_on(sender, Some(frame), copier, wire, &mut outcome);
        }
        for (sender, mut fetched) in fetched {
            let frame = port::frame_of(&fetched, &copied, copier.buffer());
            if !self.pass_on(sender, frame, copier, wire, &mut outcome) {
                fetched.packet.refuse();
            }
            if let Some(rings) = &mut self.vifs[sender].rings {
                rings.answer(&fetched.packet);
            }
        }
        outcome.busy = self.take_from_wire(copier, wire);
        self.send_probes(wire, domains);
        let due = self.addresses.iter().filter_map(Addresses::due).min();
        outcome.again_in =
            due.filter(|_| self.has_recovered).map(|due| due.saturating_sub(self.now));

        let copied = copier.run()?;
        for rings in self.vifs.iter_mut().filter_map(|vif| vif.rings.as_mut()) {
            rings.publish_frames(&copied);
        }
        for vif in &mut self.vifs {
            let Some(rings) = &mut vif.rings else { continue };
            if rings.publish_answers() {
                outcome.notify.push(vif.id);
            }
            match rings.arm(self.taking) {
                Ok(busy) => outcome.busy |= busy,
                Err(fault) => vif.fail(fault, &mut outcome),
            }
        }
        self.vifs.rotate_left(self.vifs.len().min(1));
        Ok(outcome)
    }

    fn fetch(&mut self, copier: &mut impl Copier, outcome: &mut Outcome) -> Vec<(usize, Fetched)> {
        let (mut all, mut space) = (Vec::new(), Space(2 * QUARTER..BUFFER_SIZE));
        for (index, vif) in self.vifs.iter_mut().enumerate().filter(|_| self.taking) {
            match vif.rings.as_mut().map(|rings| rings.fetch(copier, &mut space, QUOTA)) {
                Some(Ok(packets)) => all.extend(packets.into_iter().map(|packet| (index, packet))),
                Some(Err(fault)) => vif.fail(fault, outcome),
                None => {}
            }
        }
        all
    }

    /// Settles the addresses that have waited long enough, and gives the frames that waited too.
    fn release(&mut self, copier: &mut impl Copier, space: &mut Space) -> Vec<(usize, Frame)> {
        let mut released = Vec::new();
        // This VM may have stood still, and an objection that came in time must be heard first.
        let heard_until = std::mem::replace(&mut self.last_round, self.now);
        for (bridge, addresses) in self.addresses.iter_mut().enumerate() {
            if !self.has_recovered || addresses.due().is_none_or(|due| heard_until < due) {
                continue;
            }
            addresses.settle(heard_until);
            for (sender, vif) in
                self.vifs.iter_mut().enumerate().filter(|(_, it)| it.bridge == bridge)
            {
                for (data, offload) in vif.held.drain(..) {
                    let Some(bytes) = space.take(data.len()) else { continue };
                    copier.buffer()[bytes.clone()].copy_from_slice(&data);
                    released.push((sender, Frame { bytes, offload }));
                }
            }
        }
        released
    }

    /// Forwards a guest's frame if it may go now. False if it breaks a rule.
    fn pass_on(
        &mut self,
        sender: usize,
        frame: Option<Frame>,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
        outcome: &mut Outcome,
    ) -> bool {
        let vif = &mut self.vifs[sender];
        let (bridge, addresses) = (vif.bridge, &mut self.addresses[vif.bridge]);
        let Some(frame) = frame else {
            vif.report(Violation::Malformed, self.now, outcome);
            return false;
        };
        let data = &copier.buffer()[frame.bytes.clone()];
        match vif.judge((data, frame.offload), addresses, self.now) {
            Ok(Verdict::Pass) => {}
            Ok(Verdict::Wait | Verdict::Discard) => return true,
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
                for vif in self.vifs.iter_mut().filter(|vif| vif.has(bridge, mac)) {
                    is_paused |= domains.describe(vif.id.domid).is_paused;
                    if let Some(rings) = vif.rings.as_mut().filter(|_| !vif.superseded) {
                        rings.keep(&neighbour::probe(SWITCH, address), Offload::Nothing, limit);
                        is_sent = true;
                    }
                }
                if is_sent && !is_paused {
                    addresses.asked(mac, address);
                }
            }
        }
    }

    fn backlog_limit(&self) -> usize {
        VIF_BACKLOG.min(BACKLOG / self.vifs.len().max(1))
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
            if !self.vifs.iter().any(|vif| vif.has(bridge, source)) {
                self.addresses[bridge].overhear(&buffer[..size], true, self.now);
                let frame = Frame { bytes: room.start..room.start + size, offload };
                self.deliver(bridge, &frame, copier);
            }
        }
        true
    }

    /// Gives a frame to the vifs that it is for. True if it is for one of them alone.
    fn deliver(&mut self, bridge: usize, frame: &Frame, copier: &mut impl Copier) -> bool {
        let header = Ethernet::parse(&copier.buffer()[frame.bytes.clone()]);
        let Some(Ethernet { destination, source, .. }) = header else { return true };
        let (limit, mut is_local) = (self.backlog_limit(), destination == SWITCH);
        for vif in self.vifs.iter_mut().filter(|vif| vif.bridge == bridge) {
            let is_addressed = vif.identity.mac == destination;
            is_local |= is_addressed;
            if (is_addressed || is_multicast(destination))
                && vif.identity.mac != source
                && !vif.superseded
                && let Some(rings) = &mut vif.rings
            {
                rings.deliver(frame, copier, limit);
            }
        }
        is_local
    }
}

#[cfg(test)]
mod frontend;
#[cfg(test)]
mod spoofing;
#[cfg(test)]
mod tests;
