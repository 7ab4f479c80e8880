//! What NetBack's threads share, and how they take turns with it.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::DeviceId;
use linux_agent::{Bell, EventChannel, Poller, Privcmd, SharedPages};
use xen_abi::{Class, DOMID_SELF, Xen, sys};

use crate::addresses::Client;
use crate::netif::Fault;
use crate::nics::Nics;
use crate::switch::{Domains, Switch};

pub struct Shared {
    state: Mutex<State>,
    /// Each round reads it. A round leaves the state to other rounds while Xen copies, but no vif
    /// may come or go then.
    rounds: RwLock<()>,
    pub nics: Nics,
    pub host: Host,
    /// A moment of this run, and the time since the host's boot at that moment.
    epoch: (Instant, Duration),
    /// Each worker's has the ports of its queues, by their vifs' keys.
    pub pollers: Vec<Poller>,
    /// Rung when the switch has work for which no port has an event.
    pub changed: Bells,
    /// Rung when a vif has failed, a link has changed, or a note or a sighting is to be written.
    pub news: Bell,
}

/// One for each worker.
pub struct Bells(pub Vec<Bell>);

impl Bells {
    pub fn ring(&self) {
        self.0.iter().for_each(Bell::ring);
    }
}

/// The state while no round is under way.
pub struct BetweenRounds<'a> {
    state: MutexGuard<'a, State>,
    _rounds: RwLockWriteGuard<'a, ()>,
}

impl Deref for BetweenRounds<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for BetweenRounds<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

pub struct State {
    pub switch: Switch<SharedPages>,
    /// By queue.
    pub ports: BTreeMap<DeviceId, Vec<Arc<EventChannel>>>,
    pub failures: Vec<(DeviceId, Fault)>,
    pub have_links_changed: bool,
    /// The bond's path that the switch is telling the wire of.
    pub announcing: Option<u32>,
}

impl Shared {
    /// Call it after the snapshot, which would keep its clock.
    pub fn new(
        switch: Switch<SharedPages>,
        mut nics: Nics,
        workers: usize,
        host_toolstack: u16,
    ) -> Result<Self> {
        let (ports, failures, have_links_changed, announcing, rounds) = Default::default();
        let state = Mutex::new(State { switch, ports, failures, have_links_changed, announcing });
        let xen = Privcmd::open()?;
        let epoch = (Instant::now(), Duration::from_nanos(xen.host()?.uptime_ns));
        let is_shared = xen.info(DOMID_SELF)?.delegates().len() > 1;
        let host = Host { xen, host_toolstack, is_shared };
        nics.resume(epoch.1)?;
        let pollers = (0..workers).map(|_| Poller::new()).collect::<Result<_, _>>()?;
        let changed = Bells((0..workers).map(|_| Bell::new()).collect::<Result<_, _>>()?);
        Ok(Self { state, rounds, nics, host, epoch, pollers, changed, news: Bell::new()? })
    }

    /// The time since the host's boot, which no restart and no setting of the clock changes.
    pub fn now(&self) -> Duration {
        self.time_of(Instant::now())
    }

    pub fn time_of(&self, moment: Instant) -> Duration {
        self.epoch.1 + (moment - self.epoch.0)
    }

    /// The state, with the switch's time set.
    pub fn lock(&self) -> BetweenRounds<'_> {
        // A panic ends the VM, so nobody sees a poisoned lock.
        let _rounds = self.rounds.write().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.state();
        state.switch.now = self.now();
        BetweenRounds { state, _rounds }
    }

    pub fn begin_round(&self) -> RwLockReadGuard<'_, ()> {
        self.rounds.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, for one step of a round.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Host {
    pub xen: Xen<Privcmd>,
    host_toolstack: u16,
    /// This NetBack is delegated to several Toolstacks.
    is_shared: bool,
}

impl Host {
    /// Names a vif for the log.
    pub fn name(&self, id: DeviceId) -> String {
        match self.xen.info(id.domid) {
            Ok(info) => format!("{} (vif {id})", info.name().escape_debug()),
            Err(_) => format!("vif {id}"),
        }
    }
}

impl Domains for Host {
    fn describe(&self, domid: u16) -> Client {
        let Ok(info) = self.xen.info(domid) else { return Client::default() };
        Client {
            is_qemu: info.class() == Class::Qemu,
            is_paused: info.is(sys::XOAR_STATE_paused),
            toolstack: (info.class() == Class::Toolstack).then(|| info.name().into()),
            owner: info.owner(),
            is_trusted: !self.is_shared || info.owner() == Some(self.host_toolstack),
        }
    }

    fn are_one_machine(&self, a: u16, b: u16) -> bool {
        self.xen.are_one_machine(a, b)
    }
}
