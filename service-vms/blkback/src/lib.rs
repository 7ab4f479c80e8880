//! BlkBack: the driver VM that has a disk controller. It serves the volumes of the pool on its
//! disks to guests' block frontends, and makes and removes volumes for Toolstacks.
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
mod limit;
mod queue;
mod requests;
mod ring;
mod status;
mod storage;
mod turns;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use backend::{Broken, Bus, Cache, Counters, DeviceId, Reporter};
use linux_agent::{SharedPages, log};
use volumes::protocol::column;
use xenstore_client::{Client, Xenbus, xenbus};

use batch::{Batch, SHORT_TURN, Turn};
use devices::Devices;
use requests::Requests;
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
    batch: Batch,
    storage: Storage,
    counters: Arc<SharedPages>,
}

/// BlkBack from its snapshot or a rollback until the next rollback.
struct Running {
    batch: Batch,
    storage: Storage,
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
        Ok(Self { storage: Storage::new(settings)?, batch: Batch::new()?, counters })
    }

    pub fn serve(self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let Self { batch, mut storage, counters } = self;
        storage.counters = Counters::recall(counters);
        if let (Err(error), 0) = (storage.pool(), restarts) {
            log!("{error}");
        }
        let (bus, store) = (Bus::start(cache, &mut storage), Client::open()?);
        storage.devices.poller.add(&store, STORE)?;
        let (requests, freeing) = (Requests::new(), Default::default());
        Running { batch, storage, store, bus, requests, lead: 0, freeing }.run(restarts)
    }
}

impl Running {
    fn run(mut self, restarts: u64) -> Result<Infallible> {
        let (mut activity, mut status) = (activity::Questions::default(), Status::default());
        let (mut reporter, mut announced) = (None, false);
        loop {
            let mut again = self.take_turn()?;
            let Self { storage, store, bus, requests, lead, .. } = &mut self;
            activity.answer(store, &mut storage.devices);
            if bus.is_busy() {
                bus.step(store, storage)?;
                (again, *lead) = (Some(Duration::ZERO), lead.saturating_add(1));
            }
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
            if wait(&mut storage.devices, until.map(|until| until.saturating_sub(now)))?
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
    fn chores(&mut self) -> impl Iterator<Item = Party> {
        let version = self.storage.version();
        if self.freeing.0 != version {
            let pool = self.storage.pool.as_mut();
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

    /// Serves those whose turn it is. If work is left, returns when to come back to it.
    fn take_turn(&mut self) -> Result<Option<Duration>> {
        let mut now = self.storage.now();
        let demand = self.storage.devices.demand(now);
        for &id in &demand.broken {
            self.bus.fail(&mut self.storage, id, &Broken.into());
        }
        let mut waiting = Vec::from_iter(demand.ready.iter().map(|(party, _)| *party));
        waiting.dedup();
        waiting.extend(self.chores());
        let choice = self.storage.turns.choose(now, &waiting);

        let turn = |disks: &[(Party, DeviceId)]| {
            let party = Some(disks[0].0).filter(|party| choice.chosen.contains(party))?;
            let is_short = waiting.len() > 1 || self.storage.turns.has_company(party, now);
            let (disks, most_units) = (
                disks.iter().map(|(_, id)| *id).collect(),
                if is_short { SHORT_TURN } else { u32::MAX },
            );
            Some(Turn { party, disks, most_units, units: 0 })
        };
        let mut turns =
            Vec::from_iter(demand.ready.chunk_by(|one, next| one.0 == next.0).filter_map(turn));
        if !turns.is_empty() {
            let _ = self.storage.pool();
            let Storage { pool, devices, .. } = &mut self.storage;
            self.batch.serve(pool.as_mut(), devices, &mut turns, now)?;
            now = self
                .charge(now, &Vec::from_iter(turns.iter().map(|turn| (turn.party, turn.units))));
        }
        if choice.chosen.contains(&Party::Requests) {
            self.lead = 0;
            self.requests.step(&mut self.store, &mut self.storage)?;
            now = self.charge(now, &[(Party::Requests, 1)]);
        }
        if choice.chosen.contains(&Party::Reclaiming) {
            if let Err(error) = self.storage.pool().and_then(|pool| pool.reclaim()) {
                log!("cannot free a deleted volume: {error}");
                self.freeing = Default::default();
                self.requests.wake();
            }
            now = self.charge(now, &[(Party::Reclaiming, 1)]);
        }
        // A ring that has no more requests goes to rest here, which saves a round of the loop.
        let is_more = !choice.chosen.is_empty() && {
            let next = self.storage.devices.demand(now);
            !next.ready.is_empty()
                || !next.broken.is_empty()
                || next.opens.is_some()
                || self.chores().next().is_some()
        };
        Ok([is_more.then_some(now), choice.again, demand.opens].into_iter().flatten().min())
    }

    /// Returns the time at which the turn has ended.
    fn charge(&mut self, began: Duration, shares: &[(Party, u32)]) -> Duration {
        let now = self.storage.now();
        self.storage.turns.charge(began, now, shares);
        now
    }
}

/// Sleeps until there is work or the time is up, and says whether XenStore has sent events.
fn wait(devices: &mut Devices, timeout: Option<Duration>) -> Result<bool> {
    let ready = devices.poller.wait(timeout)?;
    for id in ready.iter().copied().filter_map(DeviceId::from_key) {
        devices.connection(id).map(|connection| connection.port.clear()).transpose()?;
        devices.awake.insert(id);
    }
    Ok(ready.contains(&STORE))
}
