//! The open devices: their rings, their claims on volumes, and which of them have work.
//! Trusts no frontend.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use backend::{DeviceId, Meter};
use linux_agent::{Bell, EventChannel, Poller};
use volumes::protocol::column;
use volumes::{Guard, Key};

use crate::blkif::Access;
use crate::claims::Claims;
use crate::limit::Limit;
use crate::ring::Ring;
use crate::turns::Party;

/// A poller's key for its bell.
pub const BELL: u64 = u64::MAX - 1;
/// A frontend has at most this many rings, which is also all that Linux asks for by default.
pub const MAX_RINGS: usize = 4;

/// One of a device's rings, which its frontend calls queues.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RingId {
    pub device: DeviceId,
    pub index: usize,
}

impl RingId {
    fn key(self) -> u64 {
        (self.index as u64) << 48 | self.device.key()
    }

    pub fn from_key(key: u64) -> Option<Self> {
        let (device, index) = (DeviceId::from_key(key % (1 << 48))?, (key >> 48) as usize);
        (index < MAX_RINGS).then_some(Self { device, index })
    }

    fn all_of(device: DeviceId) -> impl Iterator<Item = Self> {
        (0..MAX_RINGS).map(move |index| Self { device, index })
    }
}

pub struct Connection {
    pub ring: Ring,
    pub port: Arc<EventChannel>,
    pub lane: usize,
}

/// What a lane sleeps on.
pub struct Waker {
    /// Has the ports of the lane's rings, by their keys.
    pub poller: Poller,
    pub bell: Bell,
}

impl Waker {
    pub fn new() -> Result<Self> {
        let (poller, bell) = (Poller::new()?, Bell::new()?);
        poller.add(&bell, BELL)?;
        Ok(Self { poller, bell })
    }
}

/// Whether the first request on a ring needs more room than there is.
#[derive(Clone, Copy, PartialEq)]
pub enum Pause {
    None,
    Waiting,
    /// There may be room by now.
    Trying,
}

pub struct Device {
    pub volume: Key,
    pub access: Access,
    pub party: Party,
    /// This is the domain id of the Toolstack that owns the volume.
    pub toolstack: u16,
    pub limit: Limit,
    pub meter: Meter<{ column::COUNTERS }>,
    /// It has none until its frontend has connected.
    pub connections: Vec<Connection>,
    pub guard: Option<Guard>,
}

pub struct Devices {
    open: BTreeMap<DeviceId, Device>,
    pub claims: Claims<Key>,
    wakers: Vec<Arc<Waker>>,
    /// Each lane's rings that may hold requests. All others are paused or broken, or have asked
    /// their frontends for an event.
    awake: Vec<BTreeSet<RingId>>,
    /// The next frontend's first ring goes to this lane.
    next_lane: usize,
    paused: BTreeMap<RingId, Pause>,
    /// These have a broken ring, and are yet to be closed.
    pub broken: BTreeSet<DeviceId>,
    /// This rises whenever a device pauses or goes on, and at its first refused read.
    pub pause_changes: u64,
    /// The guards of these have refused a read.
    pub refused: BTreeSet<DeviceId>,
}

/// What a lane's rings want at one moment.
#[derive(Default)]
pub struct Demand {
    /// These have requests that may be served, in the order of their domains.
    pub ready: Vec<(Party, RingId)>,
    /// The limit of some device with requests lets it go on at this time.
    pub opens: Option<Duration>,
}

impl Devices {
    /// It takes the waker of each lane.
    pub fn new(wakers: Vec<Arc<Waker>>) -> Self {
        let (open, claims, paused, broken, refused, next_lane, pause_changes) = Default::default();
        let awake = vec![BTreeSet::new(); wakers.len()];
        Self { open, claims, wakers, awake, next_lane, paused, broken, pause_changes, refused }
    }

    pub fn get(&mut self, id: DeviceId) -> Option<&mut Device> {
        self.open.get_mut(&id)
    }

    /// Chooses the lanes for a frontend's rings, so that rings and frontends spread over all.
    pub fn next_lanes(&mut self) -> impl Iterator<Item = usize> + use<> {
        let (first, lanes) = (self.next_lane, self.wakers.len());
        self.next_lane = (first + 1) % lanes;
        (first..).map(move |lane| lane % lanes)
    }

    pub fn connect(&mut self, id: DeviceId, connections: Vec<Connection>) -> Result<()> {
        for (ring, Connection { port, lane, .. }) in RingId::all_of(id).zip(&connections) {
            self.wakers[*lane].poller.add(port, ring.key())?;
        }
        for (ring, connection) in RingId::all_of(id).zip(&connections) {
            self.awake[connection.lane].insert(ring);
            self.wake(connection.lane);
        }
        self.get(id).context("the device is not open")?.connections = connections;
        Ok(())
    }

    pub fn disconnect(&mut self, id: DeviceId) {
        for ring in RingId::all_of(id) {
            self.set_pause(ring, Pause::None);
            self.awake.iter_mut().for_each(|awake| _ = awake.remove(&ring));
        }
        self.broken.remove(&id);
        if let Some(device) = self.get(id) {
            device.connections.clear();
        }
    }

    /// Has a ring's lane look at it in its next round, and returns the ring's port.
    pub fn rouse(&mut self, id: RingId) -> Option<Arc<EventChannel>> {
        let connection = self.open.get(&id.device)?.connections.get(id.index)?;
        self.awake[connection.lane].insert(id);
        Some(connection.port.clone())
    }

    pub fn wake(&self, lane: usize) {
        self.wakers[lane].bell.ring();
    }

    pub fn add(&mut self, id: DeviceId, device: Device) {
        self.claims.add(device.volume, device.access.writable, id);
        self.open.insert(id, device);
    }

    pub fn remove(&mut self, id: DeviceId) {
        self.refused.remove(&id);
        if let Some(Device { volume, access, .. }) = self.open.remove(&id) {
            self.claims.remove(volume, access.writable, id);
        }
    }

    /// Counts the ranges in the guards of a Toolstack's devices.
    pub fn guarded(&self, toolstack: u16) -> usize {
        let own = self.open.values().filter(|device| device.toolstack == toolstack);
        own.filter_map(|device| device.guard.as_ref()).map(Guard::size).sum()
    }

    pub fn has_any_of(&self, domid: u16) -> bool {
        self.open.range(DeviceId::all_of(domid)).next().is_some()
    }

    /// Looks at a lane's rings that are awake. Those without a request ask for an event, and rest.
    pub fn demand(&mut self, lane: usize, now: Duration) -> Demand {
        let mut demand = Demand::default();
        self.awake[lane].retain(|&id| {
            let Some(device) = self.open.get(&id.device) else { return false };
            let Some(connection) = device.connections.get(id.index) else { return false };
            match connection.ring.arm(1) {
                _ if self.paused.get(&id) == Some(&Pause::Waiting) => return false,
                Ok(false) => return false,
                Ok(true) if device.limit.opens() <= now => demand.ready.push((device.party, id)),
                Ok(true) => {
                    demand.opens = demand.opens.into_iter().chain([device.limit.opens()]).min()
                }
                Err(_) => {
                    self.broken.insert(id.device);
                    self.wakers[0].bell.ring();
                    return false;
                }
            }
            true
        });
        demand
    }

    pub fn set_pause(&mut self, id: RingId, pause: Pause) {
        let old = if pause == Pause::None {
            self.paused.remove(&id)
        } else {
            self.paused.insert(id, pause)
        };
        self.pause_changes += u64::from(old.is_none() != (pause == Pause::None));
    }

    pub fn paused(&self) -> impl Iterator<Item = (DeviceId, &Device)> {
        let ids = BTreeSet::from_iter(self.paused.keys().map(|ring| ring.device));
        ids.into_iter().filter_map(|id| Some((id, self.open.get(&id)?)))
    }

    pub fn is_paused(&self, id: DeviceId) -> bool {
        RingId::all_of(id).any(|ring| self.paused.contains_key(&ring))
    }

    /// Lets each paused ring try its first request again.
    pub fn retry_paused(&mut self) {
        self.paused.values_mut().for_each(|pause| *pause = Pause::Trying);
        for id in self.paused.keys() {
            if let Some(it) = self.open.get(&id.device).and_then(|it| it.connections.get(id.index))
            {
                self.awake[it.lane].insert(*id);
                self.wakers[it.lane].bell.ring();
            }
        }
    }
}
