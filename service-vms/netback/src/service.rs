//! NetBack's threads. A [`Forwarder`] on each vCPU moves frames and never waits for another domain. The
//! [`Manager`] talks to XenStore, so a slow or held XenStore stops no traffic.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::{Bus, Cache};
use linux_agent::{PAGE_SIZE, Privcmd, SharedPages, next_rollback};
use nic::LINK_TIMEOUT;
use xen_abi::DOMID_SELF;
use xenstore_client::Client;

use crate::control::Control;
use crate::copier::Worker;
use crate::counts::Counters;
use crate::manager::Manager;
use crate::nics::Nics;
use crate::orders::Orders;
use crate::shared::Shared;
use crate::switch::Switch;
use crate::worker::{Forwarder, GrantCopier};

/// How many vifs a NetBack with that much memory serves.
///
/// Linux, this program and the frames that all guests share room for take the first 36 MiB, and
/// each further worker 2. A vif then takes up to 42 KiB, most of it for frames that wait. Each of
/// its queues needs one of the VM's 4,095 ports.
fn max_vifs(memory_mib: usize, workers: usize) -> usize {
    (memory_mib.saturating_sub(34 + 2 * workers) * 24).clamp(128, 4000 / workers)
}

pub struct NetBack {
    pub max_vifs: usize,
    settings: vm_settings::NetBack,
    copiers: Vec<GrantCopier>,
    nics: Nics,
    orders: Orders,
    counters: Arc<SharedPages>,
}

impl NetBack {
    /// Does all that can be done before the snapshot.
    pub fn new(settings: vm_settings::NetBack) -> Result<Self> {
        let (this, workers) = (Privcmd::open()?.info(DOMID_SELF)?, nic::workers()?);
        let max_vifs = max_vifs((this.identity.memory_pages as usize * PAGE_SIZE) >> 20, workers);
        let copiers = (0..workers).map(|number| GrantCopier::new(Worker { number, of: workers }));
        SharedPages::prepare_mapping()?;
        Ok(Self {
            max_vifs,
            nics: Nics::find(&settings, workers)?,
            orders: Orders::new(settings.host_toolstack, this.domid)?,
            counters: Counters::reserve(max_vifs)?,
            copiers: copiers.collect::<Result<_>>()?,
            settings,
        })
    }

    /// Takes up the vifs that there are, and serves them until the next rollback.
    pub fn serve(self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let Self { max_vifs, settings, copiers, nics, orders, counters } = self;
        let mut switch = Switch::new(settings.bridges, &settings.reservations, max_vifs);
        switch.counters = Counters::recall(counters);
        let shared = Arc::new(Shared::new(switch, nics, copiers.len(), settings.host_toolstack)?);
        let (started, rollback) = (Instant::now(), next_rollback(&shared.host.xen, DOMID_SELF)?);
        orders.recall(&shared);
        let mut driver = Control(shared.clone());
        let bus = Bus::start(cache, &mut driver);
        let life = rollback.map_or(Duration::MAX, |due| due.saturating_duration_since(started));
        let links_settle = started + LINK_TIMEOUT.min(life / 2);
        let mut manager = Manager::new(Client::open()?, bus, driver, orders, links_settle);
        // Frames for a vif that is not found yet would be dropped, so they wait until all are.
        if shared.lock().ports.is_empty() {
            manager.recover()?;
        }
        let mut forwarders =
            copiers.into_iter().map(|copier| Forwarder::new(shared.clone(), copier));
        let first = forwarders.next().expect("a VM has a vCPU");
        for forwarder in forwarders {
            spawn(move || forwarder.run(restarts));
        }
        spawn(move || manager.run(restarts));
        first.run(restarts)
    }
}

fn spawn(work: impl FnOnce() -> Result<Infallible> + Send + 'static) {
    thread::spawn(move || {
        let Err(error) = work();
        linux_agent::crash(&error)
    });
}
