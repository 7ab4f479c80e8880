//! NetBack's two threads. One moves frames and never waits for another domain; the other, the
//! [`Manager`], talks to XenStore, so a slow or held XenStore stops no traffic.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::{Bus, Cache, DeviceId};
use linux_agent::network::{self, LinkChanges};
use linux_agent::{
    CopyBatch, CopyBuffer, EventChannel, Grant, PAGE_SIZE, Privcmd, SharedPages, log,
};
use xen_abi::{DOMID_SELF, Xen};
use xenstore_client::Client;

use crate::addresses::Addresses;
use crate::bond::Bond;
use crate::control::{Control, Shared};
use crate::counts::Counters;
use crate::drain::Drain;
use crate::manager::Manager;
use crate::nics::Nics;
use crate::orders::Orders;
use crate::switch::{BUFFER_SIZE, Switch};
use crate::uplink::Uplink;
use crate::vif::Copier;

/// How long guests' packets wait in their rings for the NIC's link, after a start.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);
/// How much longer they wait for a bond's active port once another has its link.
const BOND_PATIENCE: Duration = Duration::from_millis(500);
/// The bond keeps its state among the vifs' counters. Domain 0 has no vifs.
const BOND: DeviceId = DeviceId { domid: 0, number: 0 };

/// The poller's keys for what is no vif.
const CHANGED: u64 = u64::MAX;
const UPLINK: u64 = u64::MAX - 1;
const LINKS: u64 = u64::MAX - 2;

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
    nics: Nics,
    uplink: Uplink,
    orders: Orders,
    counters: Arc<SharedPages>,
}

/// Gives the NICs the MTU of each bridge in `host.cfg`. One that they refuse must not keep the
/// host off the network.
fn set_mtu(nics: &Nics, settings: &vm_settings::NetBack) {
    for bridge in settings.bridges.iter().filter(|bridge| bridge.uplink) {
        if let Err(error) = nics.raise_mtu(bridge.mtu) {
            log!("{} loses its longer frames: {error:#}", bridge.name);
        }
    }
}

impl NetBack {
    /// Does all that can be done before the snapshot.
    pub fn new(settings: vm_settings::NetBack) -> Result<Self> {
        let has_uplink = settings.bridges.iter().any(|bridge| bridge.uplink);
        let nics = Nics::find(settings.nics.max(has_uplink.into()))?;
        set_mtu(&nics, &settings);
        if !network::poll(LINK_TIMEOUT, || !nics.links().contains(&false)) {
            log!("a NIC has no link; check its cable");
        }
        let uplink = match nics.count() {
            0 | 1 => Uplink::open(nics.interface(0))?,
            _ => nics.unbind_virtio().map(|()| Uplink::default())?,
        };
        let buffer = CopyBuffer::new(BUFFER_SIZE / PAGE_SIZE)?;
        let xen = Privcmd::open()?;
        let this = xen.info(DOMID_SELF)?;
        let max_vifs = max_vifs((this.identity.memory_pages as usize * PAGE_SIZE) >> 20);
        Ok(Self {
            max_vifs,
            orders: Orders::new(settings.host_toolstack, this.domid)?,
            counters: Counters::reserve(max_vifs + 1)?,
            settings,
            copier: GrantCopier { xen, batch: CopyBatch::default(), buffer },
            nics,
            uplink,
        })
    }

    /// Takes up the vifs that there are, and serves them until the next rollback.
    pub fn serve(self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let Self { max_vifs, settings, copier, mut nics, mut uplink, orders, counters } = self;
        let (started, rollback) = (Instant::now(), linux_agent::next_rollback()?);
        let mut switch = Switch::new(settings.bridges.clone(), &settings.reservations, max_vifs);
        switch.counters = Counters::recall(counters);
        let bond = Bond::new(nics.count(), switch.counters.open(BOND, None)?);
        if nics.count() > 1 {
            nics.bind_virtio()?;
            set_mtu(&nics, &settings);
            uplink = Uplink::open(nics.interface(bond.active()))?;
        }
        let shared = Arc::new(Shared::new(switch, settings.host_toolstack)?);
        orders.recall(&shared, &nics);
        let mut driver = Control(shared.clone());
        let bus = Bus::start(cache, &mut driver);
        let life = rollback.map_or(Duration::MAX, |due| due.saturating_duration_since(started));
        let mut manager = Manager {
            store: Client::open()?,
            bus,
            driver,
            orders,
            nics: nics.clone(),
            manifests: Default::default(),
            bond: bond.clone(),
            links_settle: started + LINK_TIMEOUT.min(life / 2),
        };
        // Frames for a vif that is not found yet would be dropped, so they wait until all are.
        if shared.lock().ports.is_empty() {
            manager.recover()?;
        }
        thread::spawn(move || {
            let Err(error) = manager.run(restarts);
            linux_agent::crash(&error)
        });
        let links = LinkChanges::open()?;
        let mover = Mover { shared, copier, nics, bond, uplink, links, awaits_wire: false };
        mover.run(restarts, Drain::before(rollback))
    }
}

/// The thread that moves frames.
struct Mover {
    shared: Arc<Shared>,
    copier: GrantCopier,
    nics: Nics,
    bond: Bond,
    uplink: Uplink,
    links: LinkChanges,
    /// The poller also wakes when the uplink has room.
    awaits_wire: bool,
}

impl Mover {
    fn run(mut self, restarts: u64, drain: Drain) -> Result<Infallible> {
        // A NIC that was reset drops what it is given until it has a link again.
        if self.nics.count() > 0 && (restarts > 0 || self.nics.count() > 1) {
            network::poll(LINK_TIMEOUT, || self.nics.links().contains(&true));
            network::poll(BOND_PATIENCE, || self.nics.links()[self.bond.active()]);
        }
        let poller = &self.shared.poller;
        poller.add(&self.shared.changed, CHANGED)?;
        poller.add(&self.links, LINKS)?;
        self.uplink.file().map(|file| poller.add(file, UPLINK)).transpose()?;
        if self.bond.is_unannounced() {
            self.shared.lock().switch.announce();
        }
        let mut ready = vec![LINKS];
        loop {
            if ready.contains(&LINKS) {
                self.follow_links()?;
            }
            let rest = self.turn(&ready, drain.remaining(Instant::now()))?;
            ready = self.shared.poller.wait(rest)?;
        }
    }

    /// Fails over if it must, and has the links shown.
    fn follow_links(&mut self) -> Result<()> {
        self.links.clear();
        let former = self.bond.active();
        if self.bond.follow(&self.nics.links()) {
            let port = self.bond.active();
            (self.uplink, self.awaits_wire) = (Uplink::open(self.nics.interface(port))?, false);
            self.uplink.file().map(|file| self.shared.poller.add(file, UPLINK)).transpose()?;
            self.shared.lock().switch.announce();
            log!("port {former} has no link, so the bond uses port {port}");
        }
        self.shared.lock().have_links_changed = true;
        self.shared.news.ring();
        Ok(())
    }

    /// Runs a round for the files that are `ready`. Returns how long the next can wait for one.
    fn turn(&mut self, ready: &[u64], draining: Option<Duration>) -> Result<Option<Duration>> {
        let shared = &*self.shared;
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
        state.switch.end_round(&outcome, shared.now());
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
        if outcome.has_announced {
            self.bond.set_announced();
        }
        if std::mem::replace(&mut self.awaits_wire, outcome.awaits_wire) != outcome.awaits_wire
            && let Some(file) = self.uplink.file()
        {
            shared.poller.await_room(file, UPLINK, outcome.awaits_wire)?;
        }
        let at_once = outcome.busy.then_some(Duration::ZERO);
        Ok([at_once, draining, outcome.again_in].into_iter().flatten().min())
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
