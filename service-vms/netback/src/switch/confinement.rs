//! Applies the manifests to the switch's frames, and joins each Gate to its guest.
//!
//! A Gate has no address of its own. A frame from its own MAC is for its guest, and any other is
//! one that it sends in its guest's name. It is trusted no more than that guest.

use std::collections::BTreeSet;

use backend::{DeviceId, Memory};
use manifest::splice::ORDER;
use manifest::{Rules, Tally};

use super::Switch;
use super::port::Port;
use crate::addresses::Verdict;
use crate::backlog::Sender;
use crate::copier::{Copier, Frame};
use crate::counts::REFUSALS;
use crate::frame::{Ethernet, Mac};
use crate::guard::{Guard, Passage};
use crate::violation::Violation;

/// What a Gate and its guest have in common: their Toolstack, their bridge and the guest's id.
pub type Pair = (Option<u16>, usize, u16);

/// What is left to do with a frame.
pub enum Course {
    Onward,
    Delivered,
    Dropped,
}

/// The vifs that have sightings to report.
#[derive(Default)]
pub struct Unreported {
    vifs: BTreeSet<DeviceId>,
    /// There was none, and now there is one.
    pub is_news: bool,
}

impl Unreported {
    pub fn note<M>(&mut self, vif: &Port<M>) {
        if vif.guard.as_ref().is_some_and(|guard| !guard.tally.is_empty()) {
            self.is_news |= self.vifs.is_empty();
            self.vifs.insert(vif.id);
        }
    }

    /// Each comes in its turn, which is after `last`.
    pub fn after(&self, last: Option<DeviceId>) -> impl Iterator<Item = DeviceId> {
        let later = move |id: &DeviceId| Some(*id) > last;
        let all = self.vifs.iter().copied();
        all.clone().filter(later).chain(all.filter(move |id| !later(id)))
    }
}

impl<M> Port<M> {
    pub fn pair(&self) -> Pair {
        (self.owner, self.bridge, self.gate_for.unwrap_or(self.guest))
    }

    fn is_behind(&self, gate: Pair) -> bool {
        self.pair() == gate && self.guard.as_ref().is_some_and(Guard::has_gate)
    }
}

impl<M: Memory> Switch<M> {
    /// A vif that has no manifest gets none. Its Gate renews the splices that are still allowed.
    pub fn set_rules(&mut self, id: DeviceId, rules: Rules) {
        let Some(vif) = self.vifs.get_mut(id) else { return };
        let Some(guard) = &mut vif.guard else { return };
        guard.set_rules(rules);
        let pair = vif.pair();
        self.gate(pair).into_iter().for_each(|gate| gate.splices = Default::default());
    }

    /// Takes a vif's sightings, and says how many of its frames have been refused in all.
    pub fn take_sightings(&mut self, id: DeviceId) -> (Tally, u64) {
        self.unreported.vifs.remove(&id);
        let guard = self.vifs.get_mut(id).and_then(|vif| vif.guard.as_mut());
        let tally = guard.map(|guard| std::mem::take(&mut guard.tally)).unwrap_or_default();
        (tally, self.counters.get(id, REFUSALS))
    }

    /// Takes back the sightings that could not be reported.
    pub fn keep_sightings(&mut self, id: DeviceId, tally: Tally) {
        let Some(vif) = self.vifs.get_mut(id) else { return };
        if let Some(guard) = &mut vif.guard {
            guard.tally.merge(tally);
        }
        self.unreported.note(vif);
    }

    /// Holds a guest's frame to its manifest.
    pub(super) fn confine(
        &mut self,
        sender: DeviceId,
        frame: &Frame,
        copier: &mut impl Copier,
    ) -> Course {
        let data = &copier.buffer()[frame.bytes.clone()];
        let (Some(vif), Some(Ethernet { destination, .. })) =
            (self.vifs.get_mut(sender), Ethernet::parse(data))
        else {
            return Course::Dropped;
        };
        let Some(guard) = &mut vif.guard else { return Course::Onward };
        let addresses = &self.addresses[vif.bridge];
        let passage = guard.outgoing(data, self.now, |peer| addresses.may_take(destination, peer));
        self.unreported.note(vif);
        match passage {
            Passage::Open | Passage::Both => Course::Onward,
            Passage::Gate => {
                let (pair, guest) = (vif.pair(), vif.guest);
                let Some(gate) = self.gate(pair) else { return Course::Dropped };
                let data = &mut copier.buffer()[frame.bytes.clone()];
                if gate.rings.is_some() && gate.splices.outward(data, frame.offload) {
                    return Course::Onward;
                }
                // That is how the Gate tells its guest's frames from the network's.
                data[..size_of::<Mac>()].copy_from_slice(&gate.identity.mac);
                self.give_unspliced(pair, Sender::Guest(guest), frame, copier);
                Course::Delivered
            }
            Passage::Ignored => Course::Dropped,
            Passage::Refused => {
                vif.meter.add(REFUSALS, 1);
                Course::Dropped
            }
        }
    }

    /// Gives a Gate's frame to its guest, or checks it as one that the guest sends.
    pub(super) fn take_from_gate(
        &mut self,
        (pair, own): (Pair, Mac),
        frame: &Frame,
        copier: &mut impl Copier,
    ) -> Result<Course, Violation> {
        let (_, bridge, guest) = pair;
        let data = &copier.buffer()[frame.bytes.clone()];
        let Ethernet { destination, source, kind } =
            Ethernet::parse(data).ok_or(Violation::Malformed)?;
        if source == own {
            let found = self.guest_of(pair, destination);
            let Some(id) = found.map(|vif| vif.id) else { return Ok(Course::Dropped) };
            if kind == ORDER {
                return self.obey(pair, id, data).map(|()| Course::Delivered);
            }
            self.vifs.wake(id);
            self.give_recorded(id, Sender::Guest(guest), frame, copier);
            return Ok(Course::Delivered);
        }
        let vif = self.vifs.with_mac(bridge, source).find(|vif| vif.is_behind(pair));
        let vif = vif.filter(|vif| vif.guard.as_ref().is_some_and(|it| it.lets_gate_send(data)));
        Ok(
            match vif.ok_or(Violation::BeyondGate)?.judge(
                data,
                &mut self.addresses[bridge],
                self.now,
            )? {
                Verdict::Pass => Course::Onward,
                Verdict::Wait | Verdict::Discard => Course::Dropped,
            },
        )
    }

    /// Gives a Gate a frame from the network, unless a splice takes it to the guest.
    pub(super) fn give_to_gate(
        &mut self,
        pair: Pair,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
    ) {
        if !self.splice_inward(pair, sender, frame, copier) {
            self.give_unspliced(pair, sender, frame, copier);
        }
    }

    fn give_unspliced(
        &mut self,
        pair: Pair,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
    ) {
        let limit = self.backlog_limit();
        let Some(Port { id, rings: Some(rings), .. }) = self.gate(pair) else { return };
        let id = *id;
        rings.deliver(sender, frame, copier, limit);
        self.vifs.wake(id);
    }

    /// The vif of a Gate's guest that gets the frames for that MAC.
    pub(super) fn guest_of(&self, pair: Pair, mac: Mac) -> Option<&Port<M>> {
        let is_its = |vif: &&Port<M>| vif.is_behind(pair) && !vif.superseded && vif.rings.is_some();
        self.vifs.with_mac(pair.1, mac).find(is_its)
    }

    pub(super) fn gate(&mut self, pair: Pair) -> Option<&mut Port<M>> {
        self.vifs.get_mut(*self.gates.get(&pair)?)
    }
}
