//! The `/init` of a Toolstack VM: serves the API, and runs the guests that it has had built.
//!
//! It trusts Xen, XenStore, the Builder and its settings. It trusts backends and the Console only
//! with their own jobs, and guests and their images with nothing. Its own checks give good
//! messages; what it may do is Xen's decision.

mod access;
mod audit;
mod builder;
mod channel;
mod console;
mod devices;
mod error;
mod events;
mod guests;
mod host;
mod https;
mod json;
mod kept;
mod kernel;
mod management;
mod metrics;
mod power;
mod routes;
mod screen;
mod serial;
mod services;
mod storage;
mod store;
mod sync;
mod upgrade;

use std::convert::Infallible;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use linux_agent::{Privcmd, log};
use xen_abi::{Class, DOMID_SELF, DomId, Info, PAGE_SIZE, Xen};

use builder::Builder;
use console::Console;
use error::{Result, refusal};
use sync::{Claims, Monitor};

/// How long another domain gets for one step. It only bounds a failure, so it is generous.
const PATIENCE: Duration = Duration::from_secs(120);

type Settings = vm_settings::Settings<vm_settings::Toolstack>;

/// One life of a Toolstack. Each module adds its own methods.
///
/// Locks are taken in the order of the fields.
pub struct Toolstack {
    xen: Xen<Privcmd>,
    settings: Settings,
    domid: DomId,
    host_controls: bool,
    /// How often this VM has been rolled back.
    restarts: u64,
    /// The host is being powered off.
    closing: AtomicBool,
    /// On guests' names.
    claims: Claims,
    keeper: kept::Keeper,
    builder: Monitor<Builder>,
    /// Held from choosing a device's backend until it is in the ledger.
    placing: Monitor<()>,
    /// Held while the list of exits is saved.
    noting: Monitor<()>,
    ledger: Monitor<guests::Ledger>,
    images: Monitor<kernel::Images>,
    own_disks: devices::OwnDisks,
    screens: screen::Screens,
    console: Option<Console>,
    access: access::Access,
    journal: Monitor<events::Journal>,
    /// Of the management interface.
    address: Monitor<Option<vm_settings::Address>>,
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [role, length] = arguments.as_slice()
        && let (kernel::confined::ROLE, Ok(length)) = (role.as_str(), length.parse())
    {
        return kernel::confined::main(length);
    }
    linux_agent::run(serve)
}

fn serve(settings: Settings) -> anyhow::Result<Infallible> {
    // An unpacker reserves more than it touches; see `kernel::confined` for its limits.
    std::fs::write("/proc/sys/vm/overcommit_memory", "1").context("cannot allow overcommit")?;
    let tls = https::tls_config(&settings.service.tls)?;
    let restarts = linux_agent::snapshot()?;

    let toolstack = &*Box::leak(Box::new(Toolstack::open(settings, restarts)?));
    toolstack.remove_own_devices().context("cannot remove the last life's devices")?;
    if toolstack.host_controls {
        std::thread::spawn(|| toolstack.serve_serial_line());
    }
    std::thread::spawn(|| toolstack.resume_from_disk());
    // The Builder may be busy or held, and the API must not wait for it.
    std::thread::spawn(|| {
        if let Err(error) = toolstack.builder.lock().end_stale_build() {
            log!("cannot end the last life's build: {error}");
        }
    });
    toolstack.prepare_for_power_off()?;
    spawn_vital(|| toolstack.watch_guests())?;
    toolstack.start_audit()?;

    toolstack.connect_management().context("cannot connect the management interface")?;
    let port = toolstack.settings.service.management.port;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
    log!("xoar: {} ready", toolstack.settings.name);
    https::serve(&listener, &tls, toolstack)
}

impl Toolstack {
    fn open(settings: Settings, restarts: u64) -> anyhow::Result<Self> {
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
            noting: Monitor::default(),
            ledger: Monitor::new(ledger),
            images: Monitor::default(),
            own_disks: Monitor::default(),
            screens: Monitor::default(),
            console,
            access: access::Access::recall(&mut store)?,
            journal: Monitor::new(events::Journal::new(life)),
            address: Monitor::default(),
        })
    }

    /// Every domain that Xen shows to this Toolstack.
    fn domains(&self) -> Result<Vec<Info>> {
        Ok(self.xen.domains().collect::<xen_abi::Result<_>>()?)
    }

    fn require_host_controls(&self, deed: &str) -> Result<()> {
        if self.host_controls {
            return Ok(());
        }
        Err(refusal!(Forbidden, "only the host's Toolstack may {deed}"))
    }

    fn require_open(&self) -> Result<()> {
        if self.closing.load(Ordering::SeqCst) {
            return Err(refusal!(Conflict, "the host is shutting down"));
        }
        Ok(())
    }
}

/// Starts a thread that the Toolstack cannot do without. If it fails, the VM crashes.
fn spawn_vital(work: impl FnOnce() -> Result<Infallible> + Send + 'static) -> Result<()> {
    std::thread::Builder::new().spawn(|| {
        let Err(error) = work();
        linux_agent::crash(&error.into())
    })?;
    Ok(())
}

fn is_called(info: &Info, name_or_id: &str) -> bool {
    info.name() == name_or_id || name_or_id.parse() == Ok(info.domid)
}

fn is_driver(info: &Info) -> bool {
    matches!(info.class(), Class::NetBack | Class::BlkBack)
}

fn mib(pages: u64) -> u64 {
    (pages * PAGE_SIZE as u64) >> 20
}

/// Reads until `buffer` is full or the stream ends.
fn read_fully(stream: &mut impl Read, buffer: &mut [u8]) -> std::io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match stream.read(&mut buffer[filled..])? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}
