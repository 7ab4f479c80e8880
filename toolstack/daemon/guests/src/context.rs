//! What every step works with: the host, the records, and the domains that the Toolstack owns.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use xen_abi::{DomId, Errno, Info};
use xenstore_client::path::home;

use crate::changes::Changes;
use crate::device::Device;
use crate::domain::{Domain, is_live};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lifecycle::{Observed, Record};
use crate::registry::Registry;
use crate::services::ServiceVms;
use crate::store::Store;
use crate::sync::{Monitor, NameLocks};
use crate::traffic::Logs;
use crate::xenbus::Ends;

/// How often a domain that has been destroyed is asked after, until it is gone.
const ZOMBIE_POLL: Duration = Duration::from_millis(20);

/// What the host's image says about guests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// A QemuVM's memory before its share for mapping the guest. Without it no HVM guest runs.
    pub qemu_mib: Option<u32>,
    /// The Gate's program.
    pub gate_image: &'static [u8],
}

pub struct Context {
    pub host: Host,
    pub settings: Settings,
    pub services: Arc<ServiceVms>,
    pub store: Store,
    pub registry: Registry,
    /// Whoever changes a guest holds the lock on its name. That is the only lock that is held
    /// while a guest or a backend is waited for, so a slow guest delays no other.
    pub locks: NameLocks,
    pub changes: Monitor<Changes>,
    /// The names of the Movers that are in use. Any other Mover is an orphan.
    pub movers: Monitor<BTreeSet<String>>,
    pub is_shutting_down: AtomicBool,
    pub traffic: Monitor<Logs>,
}

impl Context {
    pub fn open(host: Host, services: Arc<ServiceVms>, settings: Settings) -> Result<Self> {
        let store = Store::new(host.xenstore.clone(), host.clock.clone());
        let registry = Registry::load(store.clone(), host.observer.clone())?;
        let mut changes = Changes::start(&*host.xen, services.toolstack().domid)?;
        registry.table().names().iter().for_each(|name| changes.look_now(name));
        let (changes, (locks, movers, is_shutting_down)) =
            (Monitor::new(changes), Default::default());
        Ok(Self {
            host,
            settings,
            services,
            store,
            registry,
            locks,
            changes,
            movers,
            is_shutting_down,
            traffic: Monitor::default(),
        })
    }

    pub fn toolstack(&self) -> DomId {
        self.services.toolstack().domid
    }

    pub fn require_open(&self) -> Result<()> {
        match self.is_shutting_down.load(Ordering::SeqCst) {
            true => Err(Error::HostShuttingDown),
            false => Ok(()),
        }
    }

    pub fn observe(&self, record: &Record) -> Result<Observed> {
        let (xen, qemu) = (&self.host.xen, record.run.qemu.as_ref());
        let is_replaced = self.registry.table().successor(record).is_some();
        let mut private = [None; _];
        for (seen, vm) in private.iter_mut().zip(&record.run.private) {
            *seen = xen.find(vm.domain)?;
        }
        Ok(Observed {
            private,
            guest: xen.find(record.run.domain)?,
            qemu: qemu.map_or(Ok(None), |qemu| xen.find(qemu.domain))?,
            gate: record.run.gate.map_or(Ok(None), |gate| xen.find(gate.domain))?,
            is_replaced,
            uptime_ns: xen.host()?.uptime_ns,
        })
    }

    /// Describes the guest's domain, unless it has shut down or is gone.
    pub fn live_domain(&self, record: &Record) -> Result<Option<Info>> {
        Ok(self.host.xen.find(record.run.domain)?.filter(is_live))
    }

    pub fn require_live(&self, record: &Record) -> Result<Info> {
        self.live_domain(record)?.ok_or_else(|| Error::ShutDown(record.name().into()))
    }

    pub fn ends(&self, client: Domain, device: &Device, backend: DomId) -> Ends {
        Ends::new(&self.store, client.id, backend, device)
    }

    /// Makes a new domain known to XenStore and the Console, and writes nodes in its home.
    pub fn introduce(&self, domain: Domain, nodes: &[(String, Vec<u8>)]) -> Result<()> {
        let mut store = self.store.connect()?;
        store.introduce(domain.id).map_err(|error| match error.errno() {
            Some(xenstore_client::Errno::NoMemory) => Error::StoreFull,
            _ => error.into(),
        })?;
        self.host.console.attach(domain)?;
        for (node, value) in nodes {
            store.write(&format!("{}/{node}", home(domain.id)), value)?;
        }
        Ok(())
    }

    /// Returns the domains of that name that no record has. They are left by a launch that failed
    /// or was cut short. The caller holds the lock on the name, so no launch is at work on them.
    pub fn orphans(&self, name: &str) -> Result<Vec<Domain>> {
        if self.movers.lock().contains(name) {
            return Ok(Vec::new());
        }
        let mut changes = self.changes.lock();
        changes.refresh(&*self.host.xen)?;
        let mut domains = changes.domains_of(name);
        drop(changes);
        let table = self.registry.table();
        domains.retain(|domain| !table.has_domain(*domain));
        Ok(domains)
    }

    /// Destroys domains, and waits up to `patience` until every service VM has let go of them.
    /// A guest and its QemuVM hold on to each other, so both are destroyed before the wait.
    pub fn destroy(&self, domains: &[Domain], patience: Duration) -> Result<()> {
        let Host { xen, observer, clock, .. } = &self.host;
        for &domain in domains {
            if xen.find(domain)?.is_some() {
                observer.destroying(domain);
                match xen.destroy(domain.id) {
                    Ok(()) | Err(Errno::ESRCH) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        }
        let deadline = clock.now() + patience;
        for &domain in domains {
            while xen.find(domain)?.is_some() {
                if clock.now() >= deadline {
                    return Err(Error::Zombie(domain.id));
                }
                clock.sleep(ZOMBIE_POLL);
            }
        }
        Ok(())
    }
}
