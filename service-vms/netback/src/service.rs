//! NetBack's two threads. One moves frames and never waits for another domain; the other talks
//! to XenStore, so a slow or held XenStore stops no traffic.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::{Bus, Cache, DeviceId};
use linux_agent::{CopyBatch, CopyBuffer, EventChannel, Grant, PAGE_SIZE, Privcmd, log, wait};
use xen_abi::{DOMID_SELF, Xen};
use xenstore_client::{Client, Xenbus, xenbus};

use crate::addresses::Addresses;
use crate::control::{Control, Shared};
use crate::drain::Drain;
use crate::keeper::Keeper;
use crate::switch::{BUFFER_SIZE, Switch};
use crate::uplink::Uplink;
use crate::vif::Copier;

/// How long guests' packets wait in their rings for the NIC's link, after a start.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);

/// The poller's keys for what is no vif.
const CHANGED: u64 = u64::MAX;
const UPLINK: u64 = u64::MAX - 1;

/// How many vifs a NetBack with that much memory serves.
///
/// Linux, this program and the frames that all guests share room for take the first 36 MiB. A vif
/// then takes up to 42 KiB, most of it for frames that wait. Each needs one of the VM's 4,095 ports.
fn max_vifs(memory_mib: usize) -> usize {
    (memory_mib.saturating_sub(36) * 24).clamp(128, 4000)
}

pub struct NetBack {
    pub max_vifs: usize,
    settings: vm_settings::NetBack,
    copier: GrantCopier,
    uplink: Uplink,
}

impl NetBack {
    /// Does all that can be done before the snapshot.
    pub fn new(settings: vm_settings::NetBack) -> Result<Self> {
        let has_uplink = settings.bridges.iter().any(|bridge| bridge.uplink);
        let uplink = if has_uplink { Uplink::open()? } else { Uplink::default() };
        if !uplink.wait_for_link(LINK_TIMEOUT) {
            log!("the NIC has no link; check its cable");
        }
        let buffer = CopyBuffer::new(BUFFER_SIZE / PAGE_SIZE)?;
        let xen = Privcmd::open()?;
        let memory = xen.info(DOMID_SELF)?.identity.memory_pages as usize * PAGE_SIZE;
        Ok(Self {
            max_vifs: max_vifs(memory >> 20),
            settings,
            copier: GrantCopier { xen, batch: CopyBatch::default(), buffer },
            uplink,
        })
    }

    /// Takes up the vifs that there are, and serves them until the next rollback.
    pub fn serve(mut self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let drain = Drain::before(linux_agent::next_rollback()?);
        let vm_settings::NetBack { bridges, reservations, host_toolstack } = &self.settings;
        let switch = Switch::new(bridges.clone(), reservations, self.max_vifs);
        let shared = Arc::new(Shared::new(switch, *host_toolstack)?);
        let mut driver = Control(shared.clone());
        let bus = Bus::start(cache, &mut driver);
        let mut manager = Manager { store: Client::open()?, bus, driver };
        // Frames for a vif that is not found yet would be dropped, so they wait until all are.
        if shared.lock().ports.is_empty() {
            manager.recover()?;
        }
        let bridges = bridges.iter().map(|bridge| &*bridge.name).collect::<Vec<_>>().join(" ");
        thread::spawn(move || {
            let Err(error) = manager.run(&bridges, restarts);
            linux_agent::crash(&error)
        });
        if restarts > 0 {
            self.uplink.wait_for_link(LINK_TIMEOUT);
        }
        shared.poller.add(&shared.changed, CHANGED)?;
        self.uplink.file().map(|file| shared.poller.add(file, UPLINK)).transpose()?;
        let mut ready = Vec::new();
        loop {
            let rest = self.turn(&shared, &ready, drain.remaining(Instant::now()))?;
            ready = shared.poller.wait(rest)?;
        }
    }

    /// Runs a round for the files that are `ready`. Returns how long the next can wait for one.
    fn turn(
        &mut self,
        shared: &Shared,
        ready: &[u64],
        draining: Option<Duration>,
    ) -> Result<Option<Duration>> {
        if ready.contains(&CHANGED) {
            shared.changed.clear();
        }
        let mut state = shared.lock();
        for id in ready.iter().copied().filter_map(DeviceId::from_key) {
            state.ports.get(&id).map(EventChannel::clear).transpose()?;
            state.switch.wake(id);
        }
        state.switch.taking = draining.is_none();
        let outcome = state.switch.round(&mut self.copier, &mut self.uplink, &shared.host)?;
        for port in outcome.notify.iter().filter_map(|id| state.ports.get(id)) {
            // It fails only for a frontend that is gone.
            let _ = port.notify();
        }
        for (id, violation) in outcome.violations {
            log!("{}: dropped a frame because {violation}", shared.host.name(id));
        }
        if !outcome.failed.is_empty() || state.switch.addresses.iter().any(Addresses::has_news) {
            state.failures.extend(outcome.failed);
            shared.news.ring();
        }
        let at_once = outcome.busy.then_some(Duration::ZERO);
        Ok([at_once, draining, outcome.again_in].into_iter().flatten().min())
    }
}

struct Manager {
    store: Client<Xenbus>,
    bus: Bus<Control>,
    driver: Control,
}

impl Manager {
    fn recover(&mut self) -> Result<()> {
        if self.bus.has_recovered() {
            return Ok(());
        }
        while !self.bus.has_recovered() {
            self.take_events()?;
            self.bus.step(&mut self.store, &mut self.driver)?;
        }
        Keeper::recall(&mut self.store, &self.driver.0)
    }

    fn take_events(&mut self) -> Result<()> {
        while let Some(event) = self.store.poll_event()? {
            self.bus.notice(&event);
        }
        Ok(())
    }

    fn run(mut self, bridges: &str, restarts: u64) -> Result<Infallible> {
        self.recover()?;
        self.store.write(xenbus::BRIDGES, bridges)?;
        self.store.write(xenbus::READY, restarts.to_string())?;
        let (shared, mut keeper) = (self.driver.0.clone(), Keeper::default());
        loop {
            shared.news.clear();
            let rest = keeper.save(&mut self.store, &mut self.bus, &shared)?;
            let failures = std::mem::take(&mut shared.lock().failures);
            for (id, fault) in failures {
                self.bus.fail(&mut self.driver, id, &fault.into());
            }
            self.take_events()?;
            if self.bus.is_busy() {
                self.bus.step(&mut self.store, &mut self.driver)?;
            } else {
                // While the keeper rests, the bell would only wake this thread at every round.
                let files = [self.store.as_fd(), shared.news.as_fd()];
                wait(&files[..if rest.is_some() { 1 } else { 2 }], rest)?;
            }
        }
    }
}

struct GrantCopier {
    xen: Xen<Privcmd>,
    batch: CopyBatch,
    buffer: CopyBuffer,
}

impl Copier for GrantCopier {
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
