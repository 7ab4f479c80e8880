//! A thread that moves frames. It has one queue of each vif at the most, and its own way to the NIC.
//! It holds the switch while it decides, and leaves it to the others while Xen copies.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::DeviceId;
use linux_agent::network::LinkChanges;
use linux_agent::{
    CopyBatch, CopyBuffer, EventChannel, Grant, PAGE_SIZE, Poller, Privcmd, log, next_rollback,
};
use xen_abi::Xen;

use crate::addresses::Addresses;
use crate::copier::{Copier, Worker};
use crate::drain::Drain;
use crate::nics::Nics;
use crate::shared::{Shared, State};
use crate::switch::{BUFFER_SIZE, Outcome};
use crate::uplink::Uplink;

/// The poller's keys for what is no vif.
const CHANGED: u64 = u64::MAX;
const UPLINK: u64 = u64::MAX - 1;
const LINKS: u64 = u64::MAX - 2;

pub struct Forwarder {
    shared: Arc<Shared>,
    copier: GrantCopier,
    uplink: Uplink,
    /// That of the NICs when the uplink was opened.
    generation: Option<u32>,
    drain: Drain,
}

impl Forwarder {
    pub fn new(shared: Arc<Shared>, copier: GrantCopier) -> Self {
        let (uplink, generation, drain) = Default::default();
        Self { shared, copier, uplink, generation, drain }
    }

    pub fn run(mut self, restarts: u64) -> Result<Infallible> {
        let (shared, worker) = (self.shared.clone(), self.copier.worker);
        let (poller, changed) = (&shared.pollers[worker.number], &shared.changed.0[worker.number]);
        linux_agent::vcpus::pin(worker.number)?;
        poller.add(changed, CHANGED)?;
        let mut links = None;
        if let Nics::Own(adapter) = &shared.nics {
            adapter.await_link(restarts);
            if worker.number == 0 {
                poller.add(&links.insert((LinkChanges::open()?, adapter)).0, LINKS)?;
            }
        }
        let mut ready = vec![LINKS];
        loop {
            if ready.contains(&CHANGED) {
                changed.clear();
            }
            if let Some((links, adapter)) = links.as_ref().filter(|_| ready.contains(&LINKS)) {
                links.clear();
                if adapter.follow_links() {
                    shared.changed.ring();
                }
                shared.lock().have_links_changed = true;
                shared.news.ring();
            }
            let generation = Some(shared.nics.generation());
            if std::mem::replace(&mut self.generation, generation) != generation {
                self.uplink = Uplink::open(shared.nics.line(worker.number)?, poller, UPLINK)?;
                self.drain = Drain::before(next_rollback(&shared.host.xen, shared.nics.holder())?);
            }
            ready = poller.wait(self.turn(&ready, poller)?)?;
        }
    }

    /// Runs a round for the files that are `ready`. Returns how long the next can wait for one.
    fn turn(&mut self, ready: &[u64], poller: &Poller) -> Result<Option<Duration>> {
        let Self { shared, copier, uplink, drain, .. } = self;
        if ready.contains(&UPLINK) {
            uplink.clear()?;
        }
        let (round_under_way, time) = (shared.begin_round(), Instant::now());
        let mut state = shared.state();
        let now = shared.time_of(time).max(state.switch.now);
        for id in ready.iter().copied().filter_map(DeviceId::from_key) {
            let port = state.ports.get(&id).and_then(|it| it.get(copier.worker.queue(id.domid)));
            port.map(|port| port.clear()).transpose()?;
            state.switch.wake(copier.worker, id);
        }
        let pause = drain.remaining(time).or(shared.nics.patience(now));
        (state.switch.now, state.switch.taking) = (now, pause.is_none());
        let unannounced = shared.nics.unannounced();
        if unannounced.is_some() && unannounced != state.announcing {
            state.announcing = unannounced;
            state.switch.announce();
        }
        let mut round = state.switch.begin_round(copier, uplink);
        drop(state);
        let copied = copier.run()?;
        shared.state().switch.forward_round(&mut round, &copied, copier, uplink, &shared.host);
        let copied = copier.run()?;
        let mut state = shared.state();
        let outcome = state.switch.publish_round(round, &copied);
        state.switch.end_round(&outcome, shared.now());
        let (is_busy, awaits_wire, again_in) =
            (outcome.busy, outcome.awaits_wire, outcome.again_in);
        let events = report(shared, &mut state, outcome);
        drop(state);
        for port in events {
            // It fails only for a frontend that is gone.
            let _ = port.notify();
        }
        drop(round_under_way);
        let at_once =
            (uplink.rest(awaits_wire, poller, UPLINK)? || is_busy).then_some(Duration::ZERO);
        Ok([at_once, pause, again_in].into_iter().flatten().min())
    }
}

/// Logs what a round has dropped, and hands its news to the manager. Returns the ports to notify.
fn report(shared: &Shared, state: &mut State, outcome: Outcome) -> Vec<Arc<EventChannel>> {
    for (id, violation) in outcome.violations {
        log!("{}: dropped a frame because {violation}", shared.host.name(id));
    }
    let has_sightings = std::mem::take(&mut state.switch.unreported.is_news);
    if has_sightings
        || !outcome.failed.is_empty()
        || state.switch.addresses.iter().any(Addresses::has_news)
    {
        state.failures.extend(outcome.failed);
        shared.news.ring();
    }
    if let Some(path) = state.announcing.take_if(|_| outcome.has_announced) {
        shared.nics.set_announced(path);
    }
    let port = |(id, queue)| state.ports.get(&id)?.get::<usize>(queue).cloned();
    outcome.notify.into_iter().filter_map(port).collect()
}

pub struct GrantCopier {
    worker: Worker,
    xen: Xen<Privcmd>,
    batch: CopyBatch,
    buffer: CopyBuffer,
}

impl GrantCopier {
    pub fn new(worker: Worker) -> Result<Self> {
        let (xen, buffer) = (Privcmd::open()?, CopyBuffer::new(BUFFER_SIZE / PAGE_SIZE)?);
        Ok(Self { worker, xen, batch: CopyBatch::default(), buffer })
    }
}

impl Copier for GrantCopier {
    fn worker(&self) -> Worker {
        self.worker
    }

    fn buffer(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    fn fetch(&mut self, grant: Grant, position: usize, length: usize) -> usize {
        self.batch.from_peer(grant, position, length)
    }

    fn send(&mut self, grant: Grant, position: usize, length: usize) -> usize {
        self.batch.to_peer(grant, position, length)
    }

    fn run(&mut self) -> Result<Vec<bool>> {
        Ok(self.batch.run(&self.xen, &mut self.buffer)?.to_vec())
    }
}
