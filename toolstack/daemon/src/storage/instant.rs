//! Takes snapshots of all of a guest's volumes from one instant.
//!
//! One BlkBack does that by itself. A guest that writes to several is paused meanwhile. It then
//! learns of no answer, so no write in one snapshot can depend on a write that another lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use linux_agent::log;
use volumes::protocol::Pair;
use xoar_api::{DomainState, GuestAction};
use xoar_guests::Guests;
use xoar_guests::sync::Monitor;

use super::catalog::Located;
use super::unfinished::{Draft, Unfinished};
use crate::error::Result;
use crate::vm::Vm;

/// This node has the domain id of the guest that is paused, for a Toolstack that restarts then.
const PAUSED: &str = "toolstack/paused-for-backup";

pub struct Instants {
    vm: Arc<Vm>,
    unfinished: Arc<Unfinished>,
    guests: Arc<Guests>,
    /// One guest at a time is paused.
    pausing: Monitor<()>,
}

/// A volume, whether the guest writes to it, and the name for its snapshot.
pub type Wanted<'a> = (&'a Located, bool, String);

impl Instants {
    pub fn open(vm: &Arc<Vm>, unfinished: &Arc<Unfinished>, guests: &Arc<Guests>) -> Result<Self> {
        let (vm, unfinished, guests) = (vm.clone(), unfinished.clone(), guests.clone());
        let instants = Self { vm, unfinished, guests, pausing: Monitor::default() };
        if let Some(domid) = instants.vm.store().connect()?.read_as(PAUSED)? {
            instants.resume(domid)?;
        }
        Ok(instants)
    }

    /// Returns the snapshots in the order of `wanted`.
    pub fn take(&self, guest: &str, wanted: &[Wanted]) -> Result<Vec<Draft>> {
        let written = wanted.iter().filter(|(_, writable, _)| *writable);
        if BTreeSet::from_iter(written.map(|(it, ..)| it.backend.domain.id)).len() < 2 {
            return self.snapshots(wanted);
        }
        let _pausing = self.pausing.lock();
        let is_awake = |state| matches!(state, DomainState::Running | DomainState::Blocked);
        let Some(running) = self.guests.describe(guest).ok().filter(|it| is_awake(it.state)) else {
            return self.snapshots(wanted);
        };
        self.vm.store().connect()?.write(PAUSED, running.domid.to_string())?;
        let paused = self.guests.act(&running.domid.to_string(), GuestAction::Pause);
        let snapshots = paused.map_err(Into::into).and_then(|()| self.snapshots(wanted));
        self.resume(running.domid).and(snapshots)
    }

    fn snapshots(&self, wanted: &[Wanted]) -> Result<Vec<Draft>> {
        let mut by_backend = BTreeMap::<_, Vec<_>>::new();
        for (position, (located, _, name)) in wanted.iter().enumerate() {
            let pair = (position, Pair::new(&located.volume.name, name));
            by_backend.entry(located.backend.domain.id).or_default().push(pair);
        }
        let mut taken = BTreeMap::new();
        for pairs in by_backend.into_values() {
            let (positions, pairs): (Vec<usize>, _) = pairs.into_iter().unzip();
            let snapshots = self.unfinished.snapshots(&wanted[positions[0]].0.backend, pairs)?;
            taken.extend(positions.into_iter().zip(snapshots));
        }
        Ok(taken.into_values().collect())
    }

    fn resume(&self, domid: u16) -> Result<()> {
        // The guest may have been destroyed meanwhile.
        if let Err(error) = self.guests.act(&domid.to_string(), GuestAction::Unpause) {
            log!("cannot unpause domain {domid} after its snapshots: {error}");
        }
        Ok(self.vm.store().connect()?.rm(PAUSED)?)
    }
}
