//! A Toolstack's guests on a simulated host.
#![allow(dead_code, reason = "each test program uses a part of it")]

pub mod port;
pub mod world;

use std::mem::take;
use std::ops::Deref;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use xoar_api::{Attach, CreateGuest, Exit, WaitQuery};
use xoar_guests::host::Host;
use xoar_guests::services::ServiceVms;
use xoar_guests::sync::Monitor;
use xoar_guests::{Guests, Result, Settings};

use port::{Cost, Fault, Port, Wrapper};
use world::{TOOLSTACK, World};
use xoar_guests::device::is_temporary;

pub struct Sim {
    guests: Guests,
    port: Port,
}

impl Deref for Sim {
    type Target = Guests;

    fn deref(&self) -> &Guests {
        &self.guests
    }
}

impl Sim {
    pub fn new() -> Self {
        Self::with(World::new(256 << 20), |work| work())
    }

    pub fn with(world: World, wrapper: Wrapper) -> Self {
        let world = Arc::new(Monitor::new(world));
        Self::boot(Port { world, state: Arc::default(), wrapper, start: Instant::now() })
    }

    fn boot(port: Port) -> Self {
        let own = || Arc::new(port.clone());
        let host = Host {
            xen: own(),
            xenstore: own(),
            builder: own(),
            volumes: own(),
            provisioner: own(),
            console: own(),
            stored: own(),
            ledger: own(),
            cores: own(),
            observer: own(),
            clock: own(),
        };
        let services = ServiceVms::discover(&port).unwrap().into();
        Self {
            guests: Guests::open(
                host,
                services,
                Settings { qemu_mib: Some(64), gate_image: b"gate" },
            )
            .unwrap(),
            port,
        }
    }

    /// Starts a new Toolstack, which has only what this one has saved.
    pub fn restart(self) -> Self {
        self.world().store.store().reset(TOOLSTACK);
        self.world().has_leftovers = true;
        self.twin()
    }

    /// Boots the host again, with only what was on its disk.
    pub fn cut_power(self) -> Self {
        let (mut new, mut old) = (World::new(256 << 20), self.world());
        (new.stored, new.provided, new.ledger) =
            (take(&mut old.stored), take(&mut old.provided), take(&mut old.ledger));
        Self::with(new, self.port.wrapper)
    }

    /// Does what the daemon does on the disk, as calls that can fail.
    pub fn write_disk(&self, change: impl FnOnce(&mut World)) -> Result<()> {
        self.port.write_disk(change)
    }

    /// Starts another Toolstack, and leaves this one as it is.
    pub fn twin(&self) -> Self {
        Self::boot(Port { state: Arc::default(), ..self.port.clone() })
    }

    /// Returns the temporary volumes that are left once the daemon has swept up, if it has cause to.
    pub fn seeds(&self) -> Vec<String> {
        let mut seeds =
            Vec::from_iter(self.world().provided.keys().filter(|it| is_temporary(it)).cloned());
        let sweeps = self.world().has_leftovers;
        seeds.retain(|seed| !sweeps || !self.users_of(world::BLKBACK, seed).is_empty());
        seeds
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.port.world.lock()
    }

    /// Returns what the Toolstack has asked of the host since the last call.
    pub fn take_cost(&self) -> Cost {
        take(&mut self.port.state.lock().cost)
    }

    /// The fault counts the calls from this moment on.
    pub fn inject(&self, fault: Option<Fault>) {
        self.take_cost();
        self.port.state.lock().fault = fault;
    }

    /// Makes the calls of that name block, or lets them go on.
    pub fn set_gate(&self, name: Option<&'static str>) {
        self.port.state.update(|state| state.gate = name);
    }

    /// Waits until at least `count` threads are blocked, and returns how many are.
    pub fn await_gate(&self, count: usize) -> Option<usize> {
        let deadline = Instant::now() + Duration::from_secs(100);
        self.port.state.wait_for(deadline, |state| Some(state.at_gate).filter(|it| *it >= count))
    }

    /// Lets every domain and the Toolstack's monitor work, for that many of the host's seconds.
    pub fn run_for(&self, seconds: u32) {
        for _ in 0..seconds {
            let mut world = self.world();
            Vec::from_iter(world.guests().map(|info| info.domid))
                .into_iter()
                .for_each(|id| world.run(id));
            world.pass(Duration::from_secs(1));
            drop(world);
            self.settle();
        }
    }

    /// Creates a small PVH guest, with further settings.
    pub fn launch(&self, name: &str, settings: &str) -> Result<xoar_api::Guest> {
        let config = format!("name='{name}'; type='pvh'; memory=8; kernel='tiny'; {settings}");
        self.create(&CreateGuest { config, ..CreateGuest::default() }).map(|created| created.guest)
    }

    /// Has a guest stop by itself, for one of Xen's `SHUTDOWN_*` reasons.
    pub fn stop(&self, name: &str, reason: u32) {
        let mut world = self.world();
        let id = world.named(name).unwrap();
        world.shut_down(id, reason);
    }

    pub fn exit(&self, serial: u64) -> Option<Exit> {
        self.wait_for_exit("", WaitQuery { serial: Some(serial), wait_ms: 0 }).unwrap()
    }
}

pub fn spec(spec: &str) -> Attach {
    Attach { spec: spec.into(), timeout_ms: None, no_wait: false }
}
