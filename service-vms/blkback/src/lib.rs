//! BlkBack: the driver VM that has a disk controller. It serves the volumes of the pool on its
//! disks to guests' block frontends, and makes and removes volumes for Toolstacks.
//!
//! Each vCPU serves some of the rings, in a [`Lane`]. The first does all other work too.
//!
//! Trusts Xen, XenStore-State and its disks. Everything after the snapshot runs again after each
//! rollback, and finds its state on the disks, on the rings and in XenStore.

mod activity;
mod batch;
pub mod blkif;
mod claims;
mod devices;
mod disk;
mod drives;
mod lane;
mod limit;
mod queue;
mod requests;
mod ring;
mod rota;
mod shared;
mod status;
mod storage;
mod turns;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use backend::{Broken, Bus, Cache, Counters, Reporter};
use linux_agent::{SharedPages, log, vcpus};
use volumes::protocol::column;
use xenstore_client::{Client, Xenbus, xenbus};

use lane::{Lane, Round};
use requests::Requests;
use shared::Shared;
use status::Status;
use storage::Storage;
use turns::Party;

/// The recovery boxes have room for this many disks, even if their volumes have the longest names.
pub const CACHED_DISKS: usize = 600;
/// How many steps the devices' handshakes may take ahead of a volume request.
const HEAD_START: u32 = 32;
/// The poller's key for XenStore.
const STORE: u64 = u64::MAX;

pub struct BlkBack {
    lanes: Vec<Lane>,
    storage: Storage,
    counters: Arc<SharedPages>,
}

/// The first lane's other work, from the snapshot or a rollback until the next rollback.
struct Running {
    store: Client<Xenbus>,
    bus: Bus<Storage>,
    requests: Requests,
    /// The bus has taken this many steps since the last volume request had one.
    lead: u32,
    /// This says whether deleted volumes had blocks left, as of that version of the pool.
    freeing: ((u64, u64), bool),
}

impl BlkBack {
    /// Does all that can be done before the snapshot. It reads nothing from the disks.
    pub fn new(settings: &vm_settings::BlkBack) -> Result<Self> {
        let counters = Counters::<{ column::COUNTERS }>::reserve(CACHED_DISKS)?;
        let lanes = (0..vcpus::count()?).map(Lane::new).collect::<Result<Vec<_>>>()?;
        if lanes.len() > 1 {
            log!("serving on {} vCPUs", lanes.len());
        }
        let wakers = lanes.iter().map(|lane| lane.waker.clone()).collect();
        Ok(Self { storage: Storage::new(settings, wakers)?, lanes, counters })
    }

    pub fn serve(self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let Self { mut lanes, mut storage, counters } = self;
        storage.counters = Counters::recall(counters);
        if let (Err(error), 0) = (storage.pool(), restarts) {
            log!("{error}");
        }
        let (bus, store) = (Bus::start(cache, &mut storage), Client::open()?);
        let (first, shared) = (lanes.remove(0), Arc::new(Shared::new(storage)));
        first.waker.poller.add(&store, STORE)?;
        for lane in lanes {
            let shared = shared.clone();
            std::thread::spawn(move || {
                let Err(error) = lane.run(&shared);
                linux_agent::crash(&error)
            });
        }
        vcpus::pin(0)?;
        let (requests, freeing) = (Requests::new(), Default::default());
        Running { store, bus, requests, lead: 0, freeing }.run(first, &shared, restarts)
    }
}

impl Running {
    fn run(mut self, mut lane: Lane, shared: &Shared, restarts: u64) -> Result<Infallible> {
        let (mut activity, mut status) = (activity::Questions::default(), Status::default());
        let (mut reporter, mut announced) = (None, false);
        loop {
            let chores = Vec::from_iter(self.chores(&mut shared.storage.lock()));
            let round = lane.take_turn(shared, &chores)?;
            let is_chosen = chores.iter().any(|chore| round.chosen.contains(chore));
            let rings =
                (is_chosen || round.has_broken || self.bus.is_busy()).then(|| shared.rings.write());
            let mut guard = shared.storage.lock();
            let storage = &mut *guard;
            let mut again = self.do_chores(storage, round)?;
            let Self { store, bus, requests, lead, .. } = &mut self;
            activity.answer(store, &mut storage.devices);
            if bus.is_busy() {
                bus.step(store, storage)?;
                (again, *lead) = (Some(Duration::ZERO), lead.saturating_add(1));
            }
            drop(rings);
            let now = storage.now();
            if bus.has_recovered() {
                if reporter.is_none() {
                    storage.counters.forget_unopened();
                    reporter = Some(Reporter::start(store)?);
                }
                announced = announced || store.write(xenbus::READY, restarts.to_string()).is_ok();
                if status.step(store, storage, restarts, now) {
                    storage.devices.retry_paused();
                    again = Some(now);
                }
            }
            if let Some(reporter) = reporter.as_mut().filter(|reporter| reporter.is_busy()) {
                reporter.step(store, |toolstack| storage.rows(toolstack))?;
                again = Some(now);
            }
            let until =
                [again, status.due, store.has_events().then_some(now)].into_iter().flatten().min();
            drop(guard);
            if lane.wait(shared, until.map(|until| until.saturating_sub(now)))?.contains(&STORE)
                || store.has_events()
            {
                while let Some(event) = store.poll_event()? {
                    bus.notice(&event);
                    requests.notice(&event);
                    activity.notice(&event);
                    reporter.iter_mut().for_each(|reporter| reporter.notice(&event));
                }
            }
        }
    }

    /// Lists the work that waits besides the rings.
    fn chores(&mut self, storage: &mut Storage) -> impl Iterator<Item = Party> + use<> {
        let version = storage.version();
        if self.freeing.0 != version {
            let pool = storage.pool.as_mut();
            self.freeing = (version, pool.is_some_and(|pool| pool.is_freeing() == Ok(true)));
        }
        // Before the bus has recovered, a volume in use would seem free. While it is busy, one
        // that was just given up may seem in use, but no frontend can keep the requests out.
        let may_answer =
            self.bus.has_recovered() && (!self.bus.is_busy() || self.lead > HEAD_START);
        let has_requests = self.requests.is_busy(version) && may_answer;
        let chores = [(Party::Requests, has_requests), (Party::Reclaiming, self.freeing.1)];
        chores.into_iter().filter_map(|(party, waits)| waits.then_some(party))
    }

    /// Does those whose turn it is. If work is left, returns when to come back to it.
    fn do_chores(&mut self, storage: &mut Storage, round: Round) -> Result<Option<Duration>> {
        while round.has_broken
            && let Some(id) = storage.devices.broken.pop_first()
        {
            self.bus.fail(storage, id, &Broken.into());
        }
        for &party in &round.chosen {
            let began = match party {
                Party::Requests | Party::Reclaiming => storage.now(),
                _ => continue,
            };
            if party == Party::Requests {
                self.lead = 0;
                self.requests.step(&mut self.store, storage)?;
            } else if let Err(error) = storage.pool().and_then(|pool| pool.reclaim()) {
                log!("cannot free a deleted volume: {error}");
                self.freeing = Default::default();
                self.requests.wake();
            }
            storage.rota.charge(0, began..storage.now(), &[(party, 1)], true);
        }
        let is_more = !round.chosen.is_empty() && self.chores(storage).next().is_some();
        Ok(if is_more { Some(Duration::ZERO) } else { round.again })
    }
}
