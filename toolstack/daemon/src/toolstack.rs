//! The state that all parts of a Toolstack share, and how a life finds it again.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use linux_agent::Privcmd;
use roster::Roster;
use xen_abi::{Class, DOMID_SELF, DomId, Xen};

use crate::builder::Builder;
use crate::console::Console;
use crate::error::{Result, refusal};
use crate::sync::{Claims, Monitor};
use crate::{access, devices, events, guests, kept, kernel, screen, storage, store};

pub type Settings = vm_settings::Settings<vm_settings::Toolstack>;

/// One life of a Toolstack. Each module adds its own methods.
///
/// Locks are taken in the order of the fields.
pub struct Toolstack {
    pub xen: Xen<Privcmd>,
    pub settings: Settings,
    pub domid: DomId,
    pub host_controls: bool,
    /// How often this VM has been rolled back.
    pub restarts: u64,
    /// The host is being powered off.
    pub closing: AtomicBool,
    /// On guests' names.
    pub claims: Claims,
    pub keeper: kept::Keeper,
    pub builder: Monitor<Builder>,
    /// Held from choosing a device's backend until it is in the ledger.
    pub placing: Monitor<()>,
    /// Held while the list of exits is saved.
    pub saving_exits: Monitor<()>,
    pub ledger: Monitor<guests::Ledger>,
    pub roster: Monitor<Roster>,
    pub lookups: Monitor<storage::Lookups>,
    pub images: Monitor<kernel::Images>,
    pub own_disks: devices::OwnDisks,
    pub screens: screen::Screens,
    pub console: Option<Console>,
    pub access: access::Access,
    pub journal: Monitor<events::Journal>,
    /// Of the management interface.
    pub address: Monitor<Option<vm_settings::Address>>,
}

impl Toolstack {
    pub fn open(settings: Settings, restarts: u64) -> anyhow::Result<Self> {
        let xen = Privcmd::open()?;
        let this = xen.info(DOMID_SELF).context("Xen does not let this VM inspect itself")?;
        let linked = |class| {
            let is_one = |domid: &DomId| xen.info(*domid).is_ok_and(|info| info.class() == class);
            this.links().iter().copied().find(is_one)
        };
        let slot = settings.service.slot;
        let builder = linked(Class::Builder).context("this Toolstack is linked to no Builder")?;
        let builder =
            Builder::open(builder, slot, restarts > 0).context("cannot reach the Builder")?;
        let console = linked(Class::Console).map(|console| Console::open(console, slot));
        let console = console.transpose().context("cannot reach the Console")?;
        let mut store = store::Store::open()?;
        let ledger = guests::Ledger::load(&mut store)?;
        let access = access::Access::recall(&mut store, &settings.service)?;
        let life = format!("{}-{restarts}", hex::encode(&xen.host()?.boot_id[..4]));
        Ok(Self {
            xen,
            settings,
            domid: this.domid,
            host_controls: this.is_host(),
            restarts,
            closing: false.into(),
            claims: Claims::default(),
            keeper: kept::Keeper::default(),
            builder: Monitor::new(builder),
            placing: Monitor::default(),
            saving_exits: Monitor::default(),
            ledger: Monitor::new(ledger),
            roster: Monitor::default(),
            lookups: Monitor::default(),
            images: Monitor::default(),
            own_disks: Monitor::default(),
            screens: Monitor::default(),
            console,
            access,
            journal: Monitor::new(events::Journal::new(life)),
            address: Monitor::default(),
        })
    }

    pub fn require_host_controls(&self, deed: &str) -> Result<()> {
        if self.host_controls {
            return Ok(());
        }
        Err(refusal!(Forbidden, "only the host's Toolstack may {deed}"))
    }

    pub fn require_open(&self) -> Result<()> {
        if self.closing.load(Ordering::SeqCst) {
            return Err(refusal!(Conflict, "the host is shutting down"));
        }
        Ok(())
    }
}

/// Starts a thread that the Toolstack cannot do without. If it fails, the VM crashes.
pub fn spawn_vital(work: impl FnOnce() -> Result<Infallible> + Send + 'static) -> Result<()> {
    std::thread::Builder::new().spawn(|| {
        let Err(error) = work();
        linux_agent::crash(&error.into())
    })?;
    Ok(())
}
