//! The open devices: their rings, their claims on volumes, and which of them have work.
//! Trusts no frontend.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use backend::{DeviceId, Meter};
use linux_agent::{EventChannel, Poller};
use volumes::protocol::column;
use volumes::{Guard, Key};

use crate::blkif::Access;
use crate::claims::Claims;
use crate::limit::Limit;
use crate::ring::Ring;
use crate::turns::Party;

pub struct Connection {
    pub ring: Ring,
    pub port: EventChannel,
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
    pub connection: Option<Connection>,
    pub guard: Option<Guard>,
}

pub struct Devices {
    open: BTreeMap<DeviceId, Device>,
    pub claims: Claims<Key>,
    /// Has every connected device's port, by its key.
    pub poller: Poller,
    /// Those whose rings may hold requests. All others are paused, or have asked their frontends
    /// for an event.
    pub awake: BTreeSet<DeviceId>,
    paused: BTreeMap<DeviceId, Pause>,
    /// This rises whenever a device pauses or goes on, and at its first refused read.
    pub pause_changes: u64,
    /// The guards of these have refused a read.
    pub refused: BTreeSet<DeviceId>,
}

/// What the rings want at one moment.
#[derive(Default)]
pub struct Demand {
    /// These have requests that may be served, in the order of their domains.
    pub ready: Vec<(Party, DeviceId)>,
    pub broken: Vec<DeviceId>,
    /// The limit of some device with requests lets it go on at this time.
    pub opens: Option<Duration>,
}

impl Devices {
    pub fn new() -> Result<Self> {
        let (open, claims, awake, paused, refused) = Default::default();
        Ok(Self { open, claims, poller: Poller::new()?, awake, paused, pause_changes: 0, refused })
    }

    pub fn get(&mut self, id: DeviceId) -> Option<&mut Device> {
        self.open.get_mut(&id)
    }

    pub fn connection(&mut self, id: DeviceId) -> Option<&mut Connection> {
        self.get(id)?.connection.as_mut()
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

    /// Looks at the rings that are awake. Those without a request ask for an event, and rest.
    pub fn demand(&mut self, now: Duration) -> Demand {
        let mut demand = Demand::default();
        self.awake.retain(|&id| {
            let Some(device) = self.open.get(&id) else { return false };
            let Some(Connection { ring, .. }) = &device.connection else { return false };
            match ring.arm(1) {
                _ if self.paused.get(&id) == Some(&Pause::Waiting) => return false,
                Ok(false) => return false,
                Ok(true) if device.limit.opens() <= now => demand.ready.push((device.party, id)),
                Ok(true) => {
                    demand.opens = demand.opens.into_iter().chain([device.limit.opens()]).min()
                }
                Err(_) => demand.broken.push(id),
            }
            true
        });
        demand
    }

    pub fn set_pause(&mut self, id: DeviceId, pause: Pause) {
        let old = if pause == Pause::None {
            self.paused.remove(&id)
        } else {
            self.paused.insert(id, pause)
        };
        self.pause_changes += u64::from(old.is_none() != (pause == Pause::None));
    }

    pub fn paused(&self) -> impl Iterator<Item = (DeviceId, &Device)> {
        self.paused.keys().filter_map(|id| Some((*id, self.open.get(id)?)))
    }

    pub fn is_paused(&self, id: DeviceId) -> bool {
        self.paused.contains_key(&id)
    }

    /// Lets each paused device try its first request again.
    pub fn retry_paused(&mut self) {
        self.paused.values_mut().for_each(|pause| *pause = Pause::Trying);
        self.awake.extend(self.paused.keys());
    }
}
