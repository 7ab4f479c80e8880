//! NetBack's two threads. One moves frames and never waits for another domain; the other talks
//! to XenStore, so a slow or held XenStore stops no traffic.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::{Bus, Cache};
use linux_agent::{CopyBatch, CopyBuffer, Grant, PAGE_SIZE, Privcmd, log, wait};
use xen_abi::Xen;
use xenstore_client::{Client, Xenbus};

use crate::addresses::Addresses;
use crate::control::{Control, Shared};
use crate::drain::Drain;
use crate::keeper::Keeper;
use crate::switch::{BUFFER_SIZE, Switch};
use crate::uplink::Uplink;
use crate::vif::Copier;

/// How long guests' packets wait in their rings for the NIC's link, after a start.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct NetBack {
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
        Ok(Self {
            settings,
            copier: GrantCopier { xen: Privcmd::open()?, batch: CopyBatch::default(), buffer },
            uplink,
        })
    }

    /// Takes up the vifs that there are, and serves them until the next rollback.
    pub fn serve(mut self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let drain = Drain::before(linux_agent::next_rollback()?);
        let vm_settings::NetBack { bridges, reservations, host_toolstack } = &self.settings;
        let switch = Switch::new(bridges.clone(), reservations);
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
        loop {
            self.turn(&shared, drain.remaining(Instant::now()))?;
        }
    }

    /// Runs a round, and waits until there is reason for another.
    fn turn(&mut self, shared: &Shared, draining: Option<Duration>) -> Result<()> {
        let mut state = shared.lock();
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
        if outcome.busy {
            return Ok(());
        }
        let ports: Vec<_> = state.ports.values().cloned().collect();
        drop(state);

        let mut files: Vec<_> = ports.iter().map(|port| port.as_fd()).collect();
        files.push(shared.changed.as_fd());
        files.extend(self.uplink.file());
        let ready = wait(&files, draining.into_iter().chain(outcome.again_in).min())?;
        for (port, _) in ports.iter().zip(&ready).filter(|(_, ready)| **ready) {
            port.clear()?;
        }
        if ready[ports.len()] {
            shared.changed.clear();
        }
        Ok(())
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
            self.bus.step(&mut self.store, &mut self.driver)?;
        }
        Keeper::recall(&mut self.store, &self.driver.0)
    }

    fn run(mut self, bridges: &str, restarts: u64) -> Result<Infallible> {
        self.recover()?;
        self.store.write("status/bridges", bridges)?;
        self.store.write("status/ready", restarts.to_string())?;
        let (shared, mut keeper) = (self.driver.0.clone(), Keeper::default());
        loop {
            shared.news.clear();
            let rest = keeper.save(&mut self.store, &mut self.bus, &shared)?;
            let failures = std::mem::take(&mut shared.lock().failures);
            for (id, fault) in failures {
                self.bus.fail(&mut self.driver, id, &fault.into());
            }
            while let Some(event) = self.store.poll_event()? {
                self.bus.notice(&event);
            }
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
