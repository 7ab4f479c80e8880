//! The `/init` of a Toolstack VM. It serves the API, and runs the guests that it has had built.
//!
//! The guests' lifecycle is the library `xoar-guests`, and the HTTPS server is `api-server`. This
//! program gives them a real host, and adds the other parts: volumes, stored guests, moves,
//! service VMs, access, the audit log and power. Each part keeps its state to itself, and is handed the parts
//! that it needs when [`serve`] makes it.
//!
//! It trusts Xen, XenStore, the Builder and its settings. It trusts backends and the Console only
//! with their own jobs, and guests and their images with nothing. Its own checks exist to give
//! good messages, because Xen decides what it may do.

mod access;
mod audit;
mod builder;
mod channel;
mod console;
mod counters;
mod error;
mod events;
mod host;
mod kernel;
mod management;
mod metrics;
mod moves;
mod network;
mod observer;
mod own_devices;
mod power;
mod routes;
mod serial;
mod services;
mod state;
mod storage;
mod stored;
mod transactions;
mod updates;
mod vm;
mod xenstore;

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use linux_agent::{EventChannel, log};
use xoar_guests::Guests;
use xoar_guests::host::{Builder as _, Host, SystemClock};
use xoar_transactions::Transactions;

use access::revocations::Access;
use audit::log::AuditLog;
use builder::Builder;
use console::{reader::Console, screen::Screens};
use events::Events;
use kernel::cache::ImageCache;
use management::Management;
use moves::{cores::KeptCores, ledger::Ledger, parts::Moves};
use network::bridges::Bridges;
use own_devices::OwnDevices;
use power::Power;
use services::upgrade::Upgrader;
use state::volume::StateVolume;
use storage::{catalog::Catalog, disks::Disks, for_guests::GuestVolumes, needs::Needs};
use storage::{jobs::Jobs, provisioner::Provisioner};
use storage::{parts::Storage, pools::Pools, unfinished::Unfinished, waiting::Waiting};
use stored::{configs::StoredConfigs, spares::Spares, starter::Starter};
use transactions::holds::Holds;
use updates::images::Images;
use vm::{Settings, Vm, spawn, spawn_vital};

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
    let tls = api_server::Tls::new(&settings.service.tls)?;
    api_server::raise_limits()?;
    let gate_image = std::fs::read(vm_settings::GATE_PATH).context("cannot read the Gate")?.leak();
    let restarts = linux_agent::snapshot()?;

    // Each part is made from those above it.
    let vm = Arc::new(Vm::open(settings, restarts)?);
    let events = Arc::new(Events::new(&vm)?);
    let builder = Arc::new(Builder::open(&vm).context("cannot reach the Builder")?);
    let console = Arc::new(Console::open(&vm).context("cannot reach the Console")?);
    let screens = Arc::new(Screens::new(&vm));
    let devices = Arc::new(OwnDevices::open(&vm).context("cannot remove its former devices")?);
    let catalog = Arc::new(Catalog::new(&vm, &devices));
    let unfinished = Arc::new(Unfinished::new(&catalog));
    let state = Arc::new(StateVolume::new(&catalog, &unfinished, &events));
    let access = Arc::new(Access::recall(&vm, &state)?);
    let configs = Arc::new(StoredConfigs::new(&state));
    let needs = Arc::new(Needs::new(&catalog, &configs));
    let images = Arc::new(ImageCache::new(&catalog));
    let provisioner = Arc::new(Provisioner::new(&catalog, &unfinished));
    let jobs = Arc::new(Jobs::default());
    let cores = Arc::new(KeptCores::new(&vm, &catalog, &unfinished, &jobs));
    let holds = Arc::new(Holds::new(&state));
    let volumes = Arc::new(GuestVolumes::new(&catalog, &needs, &images, &holds));
    let host = Host {
        xen: vm.hypervisor(),
        xenstore: vm.xenstore(),
        builder: builder.clone(),
        volumes: volumes.clone(),
        provisioner: provisioner.clone(),
        console: console.clone(),
        stored: configs.clone(),
        ledger: Arc::new(Ledger::new(&state, &catalog)),
        cores: cores.clone(),
        observer: Arc::new(observer::Observer::new(&events, &screens)),
        clock: Arc::new(SystemClock),
    };
    let settings = xoar_guests::Settings { qemu_mib: vm.settings().qemu_mib, gate_image };
    let guests = Arc::new(Guests::open(host, vm.services().clone(), settings)?);
    let counters = Arc::new(counters::DeviceCounters::new(&vm, &guests));
    let waiting = Arc::new(Waiting::new(&counters, &events));
    let pools = Arc::new(Pools::new(&vm, &catalog, &waiting, &events));
    let disks = Arc::new(Disks::new(&vm, &catalog, &unfinished, &pools, &events));
    let storage = Storage::open(
        &vm,
        &catalog,
        &unfinished,
        &needs,
        &images,
        &configs,
        &guests,
        &holds,
        jobs,
    )?;
    let transactions = Arc::new(Transactions::new(Arc::new(transactions::host::Host {
        vm: vm.clone(),
        state: state.clone(),
        catalog: catalog.clone(),
        unfinished,
        provisioner: provisioner.clone(),
        volumes,
        images,
        guests: guests.clone(),
        waiting: waiting.clone(),
        events: events.clone(),
    })));
    let moves = Arc::new(Moves::new(&vm, &guests, &configs, &storage));
    let starter = Arc::new(Starter::new(&vm, &configs, &guests, &events, &transactions));
    let spares = Arc::new(Spares::new(&configs, &guests));
    let audit = AuditLog::start(&vm, &catalog)?;
    let power = Power::start(&vm, &guests, &audit)?;
    let images = Arc::new(Images::new(&vm, &catalog)?);
    let management = Arc::new(Management::new(&vm));
    let bridges = Arc::new(Bridges::new(&vm, &state));

    if vm.has_host_controls() {
        let line = serial::SerialLine::new(&vm, &guests, &starter, &console, &power, &management);
        spawn(&Arc::new(line), serial::SerialLine::serve)?;
        spawn(&bridges, |bridges| bridges.restore())?;
    }
    spawn(&access, |access| access.keep_list_on_disk())?;
    spawn(&starter, |starter| starter.autostart())?;
    spawn(&spares, |spares| spares.tend())?;
    spawn(&images, |images| images.settle())?;
    let for_trial = power.clone();
    spawn(&images, move |images| images.enforce_trial(&for_trial))?;
    spawn(&moves, |moves| moves.tend())?;
    spawn(&transactions, |transactions| transactions.tend())?;
    spawn(&disks, |disks| disks.tend())?;
    spawn(&guests, move |guests| provisioner.tend(&guests))?;
    spawn(&console, |console| console.wake_followers())?;
    spawn(&events, |events| events.watch_for_crashes())?;
    let links = Arc::new((vm.clone(), events.clone()));
    spawn(&links, |it| network::uplinks::announce_changes(&it.0, &it.1))?;
    let for_traffic = events.clone();
    spawn(&guests, move |guests| network::traffic::follow(&guests, &for_traffic))?;
    // The Builder may be busy or held, and the API must not wait for it.
    spawn(&builder, |builder| {
        if let Err(error) = builder.abort_stale_build() {
            log!("cannot end the build from before the restart: {error}");
        }
    })?;
    spawn_vital(&guests, |guests| monitor(&guests))?;

    management.connect(&devices).context("cannot connect the management interface")?;
    let port = vm.settings().management.port;
    let listener = api_server::listen((std::net::Ipv4Addr::UNSPECIFIED, port).into())?;
    log!("xoar: {} ready", vm.name());
    access.await_first_reading();
    let routes = routes::Routes {
        operators: access::operators::Operators::new(&catalog, &configs, &guests),
        upgrader: Upgrader::new(&vm, &catalog, &builder, &guests),
        counters,
        bridges,
        vm,
        access,
        events,
        guests,
        configs,
        starter,
        spares,
        console,
        screens,
        storage,
        moves,
        transactions,
        cores,
        pools,
        waiting,
        disks,
        audit,
        power,
        images,
    };
    Ok(api_server::serve(listener, tls, Arc::new(routes))?)
}

/// Looks after the guests, and wakes whenever Xen reports a change to a domain.
fn monitor(guests: &Guests) -> error::Result<Infallible> {
    let changes = EventChannel::virq(xen_abi::sys::VIRQ_DOM_EXC)?;
    loop {
        guests.monitor(|timeout| match changes.wait(Some(timeout)) {
            Ok(_) => true,
            Err(error) => linux_agent::crash(&error.into()),
        });
    }
}
