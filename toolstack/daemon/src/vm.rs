//! This VM: its settings, and its ways to Xen and XenStore. None of it changes after the start.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use linux_agent::Privcmd;
use xen_abi::{Class, DomId, Info, Xen, sys};
use xenstore_client::{Transport, Xenbus};
use xoar_guests::host::{Hypervisor, StoreTransport, SystemClock, XenStore};
use xoar_guests::services::ServiceVms;
use xoar_guests::store::Store;

use crate::error::{Error, Result};

pub type Settings = vm_settings::Settings<vm_settings::Toolstack>;

pub struct Vm {
    xen: Arc<Xen<Privcmd>>,
    store: Store,
    services: Arc<ServiceVms>,
    settings: Settings,
    restarts: u64,
}

impl Vm {
    pub fn open(settings: Settings, restarts: u64) -> anyhow::Result<Self> {
        let xen = Arc::new(Privcmd::open()?);
        let services =
            ServiceVms::discover(&*xen).context("Xen does not let this VM inspect itself")?;
        let store = Store::new(Arc::new(LinuxXenStore), Arc::new(SystemClock));
        Ok(Self { xen, store, services: services.into(), settings, restarts })
    }

    pub fn xen(&self) -> &Xen<Privcmd> {
        &self.xen
    }

    pub fn hypervisor(&self) -> Arc<dyn Hypervisor> {
        self.xen.clone()
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn xenstore(&self) -> Arc<dyn XenStore> {
        Arc::new(LinuxXenStore)
    }

    pub fn services(&self) -> &Arc<ServiceVms> {
        &self.services
    }

    pub fn settings(&self) -> &vm_settings::Toolstack {
        &self.settings.service
    }

    pub fn id(&self) -> DomId {
        self.services.toolstack().domid
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn host_name(&self) -> &str {
        &self.settings.host
    }

    /// Says how often this VM has been rolled back.
    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub fn has_host_controls(&self) -> bool {
        self.services.toolstack().is_host()
    }

    pub fn require_host_controls(&self, action: &'static str) -> Result<()> {
        if self.has_host_controls() { Ok(()) } else { Err(Error::NotTheHosts(action)) }
    }

    /// Finds the service VM of a class that this VM is a client of.
    pub fn linked(&self, class: Class) -> Option<DomId> {
        let is_one = |id: &DomId| self.services.get(*id).is_some_and(|vm| vm.class == class);
        self.services.toolstack().links().iter().copied().find(is_one)
    }

    /// Describes every domain that Xen shows to this Toolstack, at one hypercall for each.
    pub fn all_domains(&self) -> Result<Vec<Info>> {
        Ok(self.xen.list()?)
    }

    /// Describes the service VMs, without the QemuVMs. This costs the same with any number of guests.
    pub fn service_domains(&self) -> Result<Vec<Info>> {
        let found =
            self.services.all().iter().filter_map(|vm| self.xen.find(vm.domain).transpose());
        Ok(found.collect::<xoar_guests::Result<_>>()?)
    }

    pub fn is_store_held(&self) -> Result<bool> {
        let is_store =
            |info: &Info| matches!(info.class(), Class::XenstoreLogic | Class::XenstoreState);
        Ok(self.service_domains()?.iter().any(|it| is_store(it) && it.is(sys::XOAR_STATE_held)))
    }
}

/// XenStore through `/dev/xen/xenbus`.
struct LinuxXenStore;

struct Device(Xenbus);

impl XenStore for LinuxXenStore {
    fn connect(&self) -> xoar_guests::Result<Box<dyn StoreTransport>> {
        Ok(Box::new(Device(Xenbus::open()?)))
    }
}

impl Transport for Device {
    fn send(&mut self, message: &[u8]) -> std::result::Result<(), xenstore_client::Error> {
        self.0.send(message)
    }

    fn receive(
        &mut self,
        buffer: &mut [u8],
        wait: bool,
    ) -> std::result::Result<usize, xenstore_client::Error> {
        self.0.receive(buffer, wait)
    }
}

impl StoreTransport for Device {
    fn wait(&self, timeout: Duration) -> xoar_guests::Result<()> {
        Ok(self.0.readable(timeout).map(drop)?)
    }
}

/// Starts a thread that works with one part.
pub fn spawn<T: Send + Sync + 'static>(
    part: &Arc<T>,
    work: impl FnOnce(Arc<T>) + Send + 'static,
) -> Result<()> {
    let part = part.clone();
    Ok(std::thread::Builder::new().spawn(|| work(part)).map(drop)?)
}

/// Starts a thread that the Toolstack cannot do without. If it fails, the VM crashes.
pub fn spawn_vital<T: Send + Sync + 'static>(
    part: &Arc<T>,
    work: impl FnOnce(Arc<T>) -> Result<Infallible> + Send + 'static,
) -> Result<()> {
    spawn(part, |part| {
        let Err(error) = work(part);
        linux_agent::crash(&error.into())
    })
}

/// Logs a trouble when it starts or changes, and not at each attempt that meets it.
#[derive(Default)]
pub struct Trouble(Option<String>);

impl Trouble {
    pub fn report(&mut self, text: String) {
        if self.0.as_ref() != Some(&text) {
            linux_agent::log!("{}", self.0.insert(text));
        }
    }
}
