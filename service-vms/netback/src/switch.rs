//! Moves frames between vifs and the wire, in rounds of two batches of grant copies each.
//!
//! It learns no addresses: a vif has the one MAC that its Toolstack gave it, and every other
//! address is on the wire. So it has no state that a rollback could lose or a guest could poison.
//! A packet is answered only after it was passed on, so a rollback may repeat it but not lose it.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use backend::{DeviceId, Memory};
use vm_settings::Bridge;

use crate::filter::{Identity, Violation};
use crate::frame::{Ethernet, MAX_FRAME, is_multicast};
use crate::netif::Fault;
use crate::offload::{Offload, Pending};
use crate::vif::{Copier, Fetched, Frame, Rings, Space};

pub const MAX_VIFS: usize = 128;
/// A round's buffer. A quarter each is for waiting frames and the wire, and half for the guests.
pub const BUFFER_SIZE: usize = 4 * QUARTER;
const QUARTER: usize = 256 << 10;
/// What one guest sends in a round before the next has its turn.
const QUOTA: usize = 128 << 10;
/// The frames that may wait for all guests, in equal shares, and for any one.
const BACKLOG: usize = 8 << 20;
const VIF_BACKLOG: usize = 1 << 20;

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
    fn is_qemu(&self, domid: u16) -> bool;
    /// Whether one is the other's QemuVM.
    fn are_one_machine(&self, a: u16, b: u16) -> bool;
}

struct Vif<M> {
    id: DeviceId,
    bridge: usize,
    identity: Identity,
    rings: Option<Rings<M>>,
    /// It is a QemuVM's, and may share its MAC with the vif of that QemuVM's guest.
    emulated: bool,
    /// That vif is connected, and gets the frames.
    superseded: bool,
    /// Each kind is reported once, so that a guest cannot flood the log.
    violations: Vec<Violation>,
}

/// What a round leaves for its caller to do.
#[derive(Debug, Default)]
pub struct Outcome {
    pub notify: Vec<DeviceId>,
    /// The first of each kind that a vif has committed.
    pub violations: Vec<(DeviceId, Violation)>,
    /// These are disconnected.
    pub failed: Vec<(DeviceId, Fault)>,
    /// There is more to do, for which no event may come.
    pub busy: bool,
}

pub struct Switch<M> {
    bridges: Vec<Bridge>,
    /// Rotated, so that each comes first in turn.
    vifs: VecDeque<Vif<M>>,
    /// While false, the guests' packets stay in their rings.
    pub taking: bool,
}

impl<M: Memory> Switch<M> {
    pub fn new(bridges: Vec<Bridge>) -> Self {
        Self { bridges, vifs: VecDeque::new(), taking: true }
    }

    /// Gives a vif its place on a bridge, or on the first if it names none.
    pub fn add(
        &mut self,
        id: DeviceId,
        bridge: Option<&str>,
        identity: Identity,
        domains: &impl Domains,
    ) -> Result<()> {
        let named = |candidate: &Bridge| bridge.is_none_or(|name| name == candidate.name);
        let Some(bridge) = self.bridges.iter().position(named) else {
            let names: Vec<_> = self.bridges.iter().map(|bridge| &*bridge.name).collect();
            bail!(
                "there is no bridge {}; there is {}",
                bridge.unwrap_or("at all"),
                names.join(", ")
            );
        };
        ensure!(self.vifs.len() < MAX_VIFS, "a NetBack serves at most {MAX_VIFS} vifs");
        ensure!(
            !is_multicast(identity.mac) && identity.mac != [0; 6],
            "its MAC address is not that of one station; choose another mac="
        );
        let mut namesakes = self.vifs.iter().filter(|vif| vif.has(bridge, identity.mac));
        ensure!(
            namesakes.all(|vif| domains.are_one_machine(vif.id.domid, id.domid)),
            "its MAC address is in use on {}; choose another mac=",
            self.bridges[bridge].name
        );
        let (emulated, rings, violations) = (domains.is_qemu(id.domid), None, Vec::new());
        let vif = Vif { id, bridge, identity, rings, emulated, superseded: false, violations };
        self.vifs.push_back(vif);
        Ok(())
    }

    pub fn set_rings(&mut self, id: DeviceId, rings: Option<Rings<M>>) {
        if let Some(vif) = self.vifs.iter_mut().find(|vif| vif.id == id) {
            vif.rings = rings;
        }
        self.supersede();
    }

    pub fn remove(&mut self, id: DeviceId) {
        self.vifs.retain(|vif| vif.id != id);
        self.supersede();
    }

    /// A guest that connects its own vif has unplugged the emulated NIC.
    fn supersede(&mut self) {
        for index in 0..self.vifs.len() {
            let twin = &self.vifs[index];
            let replaces = |vif: &Vif<M>| {
                !vif.emulated && vif.rings.is_some() && vif.has(twin.bridge, twin.identity.mac)
            };
            self.vifs[index].superseded = twin.emulated && self.vifs.iter().any(replaces);
        }
    }

    /// Fails only if the copier does.
    pub fn round(&mut self, copier: &mut impl Copier, wire: &mut impl Wire) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let fetched = self.fetch(copier, &mut outcome);
        let copied = copier.run()?;

        let mut space = Space(0..QUARTER);
        for rings in self.vifs.iter_mut().filter_map(|vif| vif.rings.as_mut()) {
            rings.flush(copier, &mut space);
        }
        for (sender, mut fetched) in fetched {
            match self.vifs[sender].admit(&fetched, &copied, copier.buffer(), &mut outcome) {
                Some(frame) => self.forward(sender, &frame, copier, wire),
                None => fetched.packet.refuse(),
            }
            if let Some(rings) = &mut self.vifs[sender].rings {
                rings.answer(&fetched.packet);
            }
        }
        outcome.busy = self.take_from_wire(copier, wire);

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

    fn forward(
        &mut self,
        sender: usize,
        frame: &Frame,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
    ) {
        let bridge = self.vifs[sender].bridge;
        let is_local = self.deliver(bridge, frame, copier);
        let Bridge { uplink, vlan, .. } = self.bridges[bridge];
        if uplink && !is_local {
            wire.send(&copier.buffer()[frame.bytes.clone()], frame.offload, vlan);
        }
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
        let limit = VIF_BACKLOG.min(BACKLOG / self.vifs.len().max(1));
        let mut is_local = false;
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

impl<M> Vif<M> {
    fn has(&self, bridge: usize, mac: [u8; 6]) -> bool {
        self.bridge == bridge && self.identity.mac == mac
    }

    /// The packet's frame, if all of it was copied and this vif may send it.
    fn admit(
        &mut self,
        fetched: &Fetched,
        copied: &[bool],
        buffer: &mut [u8],
        outcome: &mut Outcome,
    ) -> Option<Frame> {
        let Fetched { packet, bytes, copies } = fetched;
        let data = &mut buffer[bytes.clone()];
        // Otherwise the buffer still holds another guest's bytes.
        let verdict = if copies.is_empty() || copies.iter().any(|&copy| !copied[copy]) {
            Err(Violation::Malformed)
        } else if packet.checksum_blank || packet.segment_size.is_some() {
            Pending::prepare(data, packet.segment_size)
                .map(Offload::Pending)
                .ok_or(Violation::Malformed)
        } else {
            Ok(Offload::Nothing)
        };
        match verdict.and_then(|offload| self.identity.may_send(data).map(|()| offload)) {
            Ok(offload) => return Some(Frame { bytes: bytes.clone(), offload }),
            Err(violation) if self.violations.contains(&violation) => {}
            Err(violation) => {
                outcome.violations.push((self.id, violation));
                self.violations.push(violation);
            }
        }
        None
    }

    fn fail(&mut self, fault: Fault, outcome: &mut Outcome) {
        self.rings = None;
        outcome.failed.push((self.id, fault));
    }
}

#[cfg(test)]
mod frontend;
#[cfg(test)]
mod tests;
