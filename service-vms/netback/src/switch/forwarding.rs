//! Decides where each frame goes, and counts it. Neither a guest's frames nor the wire's are trusted.

use backend::{DeviceId, Memory};
use vm_settings::{Bridge, Permit};

use super::confinement::Course;
use super::outcome::Outcome;
use super::shares::Work;
use super::{Arrival, QUARTER, Switch, Wire};
use crate::addresses::Verdict;
use crate::backlog::Sender;
use crate::copier::{Copier, Frame, Space};
use crate::counts::{SENT_BYTES, SENT_DROPS, SENT_PACKETS};
use crate::frame::{Ethernet, MAX_FRAME, is_multicast};
use crate::guard::Passage;
use crate::neighbour::SWITCH;
use crate::violation::Violation;

/// Where a frame has gone on its bridge.
#[derive(Default)]
struct Delivery {
    receivers: usize,
    /// It is for one vif, or for the switch, and so not for the wire.
    is_local: bool,
}

/// What has become of a guest's frame, unless it is refused.
enum Fate {
    Sent(usize),
    Held,
    Lost(Option<Violation>),
}

impl<M: Memory> Switch<M> {
    /// Forwards a guest's frame if it may go now. False if it breaks a rule.
    pub(super) fn pass_on(
        &mut self,
        sender: DeviceId,
        frame: Option<Frame>,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
        outcome: &mut Outcome,
    ) -> bool {
        let frame = frame.ok_or(Violation::Malformed);
        let fate = frame.and_then(|frame| self.forward(sender, frame, copier, wire));
        let Some(vif) = self.vifs.get_mut(sender) else { return false };
        match fate {
            Ok(Fate::Sent(bytes)) => {
                vif.meter.add(SENT_BYTES, bytes as u64);
                vif.meter.add(SENT_PACKETS, 1);
            }
            Ok(Fate::Held) => _ = self.holding.insert(sender),
            Ok(Fate::Lost(None)) => vif.meter.add(SENT_DROPS, 1),
            Ok(Fate::Lost(Some(violation))) | Err(violation) => {
                vif.meter.add(SENT_DROPS, 1);
                vif.report(violation, self.now, outcome);
            }
        }
        fate.is_ok()
    }

    fn forward(
        &mut self,
        sender: DeviceId,
        frame: Frame,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
    ) -> Result<Fate, Violation> {
        let Some(vif) = self.vifs.get_mut(sender) else { return Ok(Fate::Lost(None)) };
        let (bridge, guest, now) = (vif.bridge, vif.guest, self.now);
        let data = &copier.buffer()[frame.bytes.clone()];
        let (bytes, payload) = (data.len(), frame.offload.largest_payload(data));
        if let Some(mtu) = vif.mtu.filter(|mtu| payload > usize::from(*mtu)) {
            return Err(Violation::TooLong(mtu));
        }
        // Otherwise an HVM guest could use its rate once with each of its two NICs.
        if vif.superseded && vif.throttle.is_some() {
            return Ok(Fate::Lost(None));
        }
        let serves = [Permit::DhcpServer, Permit::Router].map(|it| vif.identity.permits(it));
        let course = if vif.gate_for.is_some() {
            let gate = (vif.pair(), vif.identity.mac);
            self.take_from_gate(gate, &frame, copier)?
        } else {
            match vif.judge(data, &mut self.addresses[bridge], now)? {
                Verdict::Pass if vif.guard.is_none() => Course::Onward,
                Verdict::Pass => self.confine(sender, &frame, copier),
                Verdict::Wait if vif.hold(data, frame.offload) => return Ok(Fate::Held),
                Verdict::Wait | Verdict::Discard => Course::Dropped,
            }
        };
        match course {
            Course::Onward => {}
            Course::Dropped => return Ok(Fate::Lost(None)),
            Course::Delivered => {
                let segments = frame.offload.segments(bytes);
                self.shares
                    .charge(guest, Work { bytes, segments, receivers: 1, is_on_wire: false });
                return Ok(Fate::Sent(bytes));
            }
        }
        let data = &copier.buffer()[frame.bytes.clone()];
        if serves.contains(&true) {
            self.addresses[bridge].overhear(data, false, now);
        }
        let is_group = Ethernet::parse(data).is_some_and(|it| is_multicast(it.destination));
        let is_rationed = is_group && !serves.contains(&true);

        let mut fate = Fate::Sent(bytes);
        let Delivery { receivers, is_local } =
            if is_rationed && !self.shares.may_broadcast(guest, now) {
                fate = Fate::Lost(Some(Violation::Storm));
                Delivery::default()
            } else {
                self.deliver(bridge, Sender::Guest(guest), &frame, copier)
            };
        let Bridge { uplink, vlan, mtu, .. } = self.bridges[&bridge];
        let is_on_wire = uplink && !is_local;
        if is_on_wire && payload > mtu.into() {
            fate = Fate::Lost(Some(Violation::TooLong(mtu)));
        } else if is_on_wire && !wire.send(&copier.buffer()[frame.bytes], frame.offload, vlan) {
            fate = Fate::Lost(None);
        }
        let work = Work { bytes, segments: frame.offload.segments(bytes), receivers, is_on_wire };
        self.shares.charge(guest, work);
        if is_rationed {
            self.shares.charge_broadcast(guest, work, now);
        }
        Ok(fate)
    }

    /// True if it stopped for lack of space.
    pub(super) fn take_from_wire(
        &mut self,
        copier: &mut impl Copier,
        wire: &mut impl Wire,
    ) -> bool {
        let mut space = Space(QUARTER..2 * QUARTER);
        while let Some(room) = Space(space.0.clone()).take(MAX_FRAME) {
            let buffer = &mut copier.buffer()[room.clone()];
            let Some(Arrival { size, offload, vlan }) = wire.receive(buffer) else { return false };
            space.0.start = room.start + size.max(1);
            let Some(Ethernet { source, .. }) = Ethernet::parse(&buffer[..size]) else { continue };
            let on_segment = self.bridges.iter().find(|(_, it)| it.uplink && it.vlan == vlan);
            let Some((&bridge, _)) = on_segment else { continue };
            // Nobody on the wire speaks for one of our guests.
            if self.vifs.with_mac(bridge, source).next().is_none() {
                self.addresses[bridge].overhear(&buffer[..size], true, self.now);
                let frame = Frame { bytes: room.start..room.start + size, offload };
                self.deliver(bridge, Sender::Wire, &frame, copier);
            }
        }
        true
    }

    /// Gives a frame to the vifs that it is for.
    fn deliver(
        &mut self,
        bridge: usize,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
    ) -> Delivery {
        let data = &copier.buffer()[frame.bytes.clone()];
        let Some(Ethernet { destination, source, .. }) = Ethernet::parse(data) else {
            return Delivery { receivers: 0, is_local: true };
        };
        let (is_group, payload) = (is_multicast(destination), frame.offload.largest_payload(data));
        let audience = is_group.then(|| self.addresses[bridge].audience(data, self.now));
        let (limit, mut is_found, mut receivers) = (self.backlog_limit(), false, 0);
        let (mut gates, mut recorded) = (Vec::new(), Vec::new());
        let mut give = |macs| {
            self.vifs.visit(bridge, macs, |vif| {
                is_found = true;
                if vif.identity.mac == source || vif.superseded || vif.gate_for.is_some() {
                    return;
                }
                if let Some(guard) = vif.guard.as_mut().filter(|_| vif.rings.is_some()) {
                    let passage = guard.incoming(&copier.buffer()[frame.bytes.clone()], self.now);
                    self.unreported.note(vif);
                    gates.extend(
                        matches!(passage, Passage::Gate | Passage::Both).then(|| vif.pair()),
                    );
                    if !matches!(passage, Passage::Open | Passage::Both) {
                        return;
                    }
                }
                if let Some(rings) = &mut vif.rings {
                    receivers += 1;
                    if sender == Sender::Wire && !is_group {
                        self.shares.charge_received(vif.guest, frame.bytes.len(), self.now);
                    }
                    match vif.mtu.is_none_or(|mtu| payload <= mtu.into()) {
                        true if vif.recorder.is_some() => recorded.push(vif.id),
                        true => rings.deliver(sender, frame, copier, limit),
                        false => rings.received.drops += 1,
                    }
                }
            });
        };
        match audience {
            None => give(destination..=destination),
            Some(None) => give([0; 6]..=[0xff; 6]),
            Some(Some(macs)) => macs.into_iter().for_each(|mac| give(mac..=mac)),
        }
        recorded.into_iter().for_each(|id| self.give_recorded(id, sender, frame, copier));
        receivers += gates.len();
        gates.into_iter().for_each(|pair| self.give_to_gate(pair, sender, frame, copier));
        Delivery { receivers, is_local: destination == SWITCH || is_found && !is_group }
    }
}
