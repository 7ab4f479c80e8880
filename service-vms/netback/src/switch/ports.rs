//! The vifs on the switch, by id and by MAC, and which of them a round has to look at.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeInclusive};
use std::time::Duration;

use backend::DeviceId;
use nic::MAX_WORKERS;

use super::port::Port;
use crate::frame::Mac;
use crate::vif::Rings;

/// A vif's bridge, MAC and id.
pub type Place = (usize, Mac, DeviceId);

fn places(bridge: usize, macs: RangeInclusive<Mac>) -> RangeInclusive<Place> {
    let (first, last) = (*DeviceId::all_of(0).start(), *DeviceId::all_of(u16::MAX).end());
    (bridge, *macs.start(), first)..=(bridge, *macs.end(), last)
}

pub struct Ports<M> {
    by_id: BTreeMap<DeviceId, Box<Port<M>>>,
    by_place: BTreeSet<Place>,
    /// The worker whose agenda is meant.
    pub worker: usize,
    agendas: [Agenda; MAX_WORKERS],
}

/// The vifs that one worker has to look at.
#[derive(Default)]
struct Agenda {
    /// Those whose rings may hold work. All others have asked their frontends for an event.
    awake: BTreeSet<DeviceId>,
    /// Those that wake at a time, since no event would come for the packets that they hold.
    alarms: BTreeSet<(Duration, DeviceId)>,
    /// The one that came first in the last round.
    leader: Option<DeviceId>,
}

impl<M> Default for Ports<M> {
    fn default() -> Self {
        let (by_id, by_place, worker, agendas) = Default::default();
        Self { by_id, by_place, worker, agendas }
    }
}

impl<M> Ports<M> {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn insert(&mut self, port: Port<M>) {
        self.by_place.insert((port.bridge, port.identity.mac, port.id));
        self.by_id.insert(port.id, Box::new(port));
    }

    pub fn remove(&mut self, id: DeviceId) -> Option<Box<Port<M>>> {
        let port = self.by_id.remove(&id)?;
        self.by_place.remove(&(port.bridge, port.identity.mac, id));
        self.agendas.iter_mut().for_each(|agenda| _ = agenda.awake.remove(&id));
        Some(port)
    }

    pub fn has_domain(&self, domid: u16) -> bool {
        self.by_id.range(DeviceId::all_of(domid)).next().is_some()
    }

    pub fn on_bridge(&self, bridge: usize) -> impl Iterator<Item = DeviceId> {
        self.by_place.range(places(bridge, [0; 6]..=[0xff; 6])).map(|(.., id)| *id)
    }

    /// The next `count` places, from the first or from one that an earlier call gave.
    pub fn after(&self, place: Option<Place>, count: usize) -> Vec<Place> {
        let start = place.map_or(Bound::Unbounded, Bound::Excluded);
        self.by_place.range((start, Bound::Unbounded)).take(count).copied().collect()
    }

    pub fn get_mut(&mut self, id: DeviceId) -> Option<&mut Port<M>> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub fn rings(&mut self, id: DeviceId) -> Option<&mut Rings<M>> {
        self.get_mut(id)?.rings.as_mut()
    }

    pub fn with_mac(&self, bridge: usize, mac: Mac) -> impl Iterator<Item = &Port<M>> {
        let places = self.by_place.range(places(bridge, mac..=mac));
        places.filter_map(|(.., id)| self.by_id.get(id).map(Box::as_ref))
    }

    /// Wakes the vifs of a bridge that have one of `macs`, and hands each to `work`.
    pub fn visit(
        &mut self,
        bridge: usize,
        macs: RangeInclusive<Mac>,
        mut work: impl FnMut(&mut Port<M>),
    ) {
        for (.., id) in self.by_place.range(places(bridge, macs)) {
            self.agendas[self.worker].awake.insert(*id);
            self.by_id.get_mut(id).into_iter().for_each(|port| work(port));
        }
    }

    pub fn wake(&mut self, id: DeviceId) {
        self.agendas[self.worker].awake.insert(id);
    }

    pub fn wake_everywhere(&mut self, id: DeviceId) {
        self.agendas.iter_mut().for_each(|agenda| _ = agenda.awake.insert(id));
    }

    pub fn wake_at(&mut self, time: Duration, id: DeviceId) {
        self.agendas[self.worker].alarms.insert((time, id));
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.agendas[self.worker].alarms.first().map(|(time, _)| *time)
    }

    /// Those that are awake, in an order in which each comes first in turn.
    pub fn turns(&mut self, now: Duration) -> Vec<DeviceId> {
        let Agenda { awake, alarms, leader } = &mut self.agendas[self.worker];
        while alarms.first().is_some_and(|(time, _)| *time <= now) {
            awake.extend(alarms.pop_first().map(|(_, id)| id));
        }
        let mut turns = Vec::from_iter(awake.iter().copied());
        let earlier = turns.partition_point(|id| Some(*id) <= *leader);
        turns.rotate_left(earlier);
        *leader = turns.first().copied().or(*leader);
        turns
    }

    pub fn take_awake(&mut self) -> BTreeSet<DeviceId> {
        std::mem::take(&mut self.agendas[self.worker].awake)
    }
}
