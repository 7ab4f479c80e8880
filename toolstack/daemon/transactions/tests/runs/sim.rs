//! A simulated host around the real pool and the real Inspector's code, with a Toolstack that can
//! be stopped at any call. Each test's thread has a host of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use inspection::Job;
use tainted::Tainted;
use volumes::protocol::{Pair, Request};
use volumes::{Guard, Io, Medium, Owner, Pool, Volume};
use xoar_api::{DomainState, ExitReason};
use xoar_guests::guest::Config;
use xoar_transactions::{
    Breach, Fate, Found, Host, HostResult, INSPECTOR_KERNEL, Record, Result, Transactions,
};

#[derive(Clone)]
struct Memory(Rc<RefCell<Vec<u8>>>);

impl Medium for Memory {
    fn bytes(&mut self) -> io::Result<u64> {
        Ok(self.0.borrow().len() as u64)
    }

    fn sector_size(&self) -> u64 {
        512
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.0.borrow()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Image(Vec<u8>);

impl inspector::Disk for Image {
    fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> std::result::Result<(), inspector::Error> {
        to.copy_from_slice(&self.0[offset as usize..][..to.len()]);
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Inspectors {
    Work,
    Crash,
    /// They power off and leave no report.
    Shirk,
}

pub struct World {
    pool: Pool,
    records: Vec<Record>,
    boot: u32,
    serials: u64,
    pub guests: BTreeMap<u64, (Config, Fate)>,
    pub verdicts: Vec<String>,
    pub inspectors: Inspectors,
    pub is_shutting_down: bool,
    pub breach: Breach,
    /// The Toolstack is dead once it has made this many more calls.
    pub calls_left: usize,
}

thread_local!(static WORLD: RefCell<Option<World>> = const { RefCell::new(None) });

pub fn world<R>(work: impl FnOnce(&mut World) -> R) -> R {
    WORLD.with_borrow_mut(|world| work(world.as_mut().unwrap()))
}

/// Makes a host with these volumes, and returns its Toolstack.
pub fn boot(volumes: &[(&str, &[u8])]) -> Transactions {
    let mut pool = Pool::format(Memory(Rc::new(vec![0; 16 << 20].into())), false).unwrap();
    for (name, content) in volumes {
        pool.import(owner(), name, content.len() as u64, *content).unwrap();
    }
    let (records, guests, verdicts) = Default::default();
    WORLD.set(Some(World {
        pool,
        records,
        boot: 0,
        serials: 0,
        guests,
        verdicts,
        inspectors: Inspectors::Work,
        is_shutting_down: false,
        breach: Breach::None,
        calls_left: 0,
    }));
    restart()
}

pub fn restart() -> Transactions {
    world(|world| world.calls_left = usize::MAX);
    Transactions::new(Arc::new(Sim))
}

/// The serial numbers start again, and an unrelated guest that has powered off gets each.
pub fn cut_power() -> Transactions {
    world(|world| {
        world.boot += 1;
        let stranger = (Config::default(), Fate::Ended(ExitReason::Poweroff));
        world.guests.values_mut().for_each(|guest| *guest = stranger.clone());
    });
    restart()
}

fn owner() -> Owner {
    Owner::named("toolstack")
}

impl World {
    pub fn read(&mut self, volume: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.pool.export(owner(), volume, &mut bytes).unwrap();
        bytes
    }

    pub fn write(&mut self, volume: &str, content: &[u8]) {
        let (volume, mut data) = (self.pool.find(owner(), volume).unwrap().0, content.to_vec());
        data.resize(data.len().next_multiple_of(512), 0);
        let write = Io { volume, write: true, offset: 0, data: &mut data };
        self.pool.serve_all(owner(), &mut [write]).unwrap();
    }

    pub fn volumes(&mut self) -> Vec<String> {
        self.pool.volumes(owner()).unwrap().into_iter().map(|volume| volume.name).collect()
    }

    pub fn has_record_of(&self, volume: &str) -> bool {
        self.records.iter().any(|record| volume.contains(&record.id))
    }

    pub fn running(&mut self, name: &str) -> Option<&mut (Config, Fate)> {
        self.guests
            .values_mut()
            .find(|(it, fate)| it.name == name && !matches!(fate, Fate::Ended(_)))
    }

    /// Has a guest write these contents to its disks, and then meet that fate.
    pub fn run(&mut self, name: &str, contents: &[&[u8]], fate: Fate) {
        let Some(guest) = self.running(name) else { return };
        guest.1 = fate;
        for (disk, content) in guest.0.disks.clone().iter().zip(contents) {
            self.write(&disk.target, content);
        }
    }

    /// Has a guest read from its first disk, as BlkBack would. Says whether it may.
    pub fn try_read(&mut self, name: &str, bytes: Range<u64>) -> bool {
        let disk = self.running(name).unwrap().0.disks[0].clone();
        assert!(disk.options.guarded);
        let guard = Guard::open(&mut self.pool, owner(), &Guard::name_for(&disk.target)).unwrap();
        guard.forbids(&bytes).inspect(|tag| guard.note(&mut self.pool, *tag).unwrap()).is_none()
    }

    fn inspect(&mut self, config: &Config) -> Fate {
        let [scratch, old, new] = [0, 1, 2].map(|at| self.read(&config.disks[at].target));
        if self.inspectors == Inspectors::Work {
            let report =
                inspector::inspect(&Job::decode(&scratch).unwrap(), &Image(old), &Image(new));
            self.write(&config.disks[0].target, &report.encode());
        }
        Fate::Ended(if self.inspectors == Inspectors::Crash {
            ExitReason::Crash
        } else {
            ExitReason::Poweroff
        })
    }
}

struct Sim;

/// The last call of a Toolstack takes effect, and its answer is lost.
fn call<R>(work: impl FnOnce(&mut World) -> R) -> HostResult<R> {
    world(|world| {
        world.calls_left = world.calls_left.checked_sub(1).ok_or(xoar_guests::Error::GuestEnded)?;
        Some(work(world)).filter(|_| world.calls_left > 0).ok_or(xoar_guests::Error::GuestEnded)
    })
}

impl Host for Sim {
    fn records(&self) -> HostResult<Vec<Record>> {
        call(|world| world.records.clone())
    }

    fn change_records(&self, change: &mut dyn FnMut(&mut Vec<Record>) -> Result<()>) -> Result<()> {
        call(|world| {
            let mut records = world.records.clone();
            change(&mut records).map(|()| world.records = records)
        })?
    }

    fn boot(&self) -> HostResult<String> {
        call(|world| world.boot.to_string())
    }

    fn random(&self) -> HostResult<[u8; 6]> {
        call(|world| [world.serials as u8; 6])
    }

    fn is_shutting_down(&self) -> bool {
        world(|world| world.is_shutting_down)
    }

    fn resolve(&self, disk: &xoar_config::Disk) -> HostResult<Found> {
        let backends = vec![disk.backend.clone().unwrap_or("blkback".into())];
        call(|_| Found { volume: disk.target.clone(), backends, is_new: false })
    }

    fn prepare_to_write(&self, _: &str, _: &str, _: &str) -> HostResult<()> {
        call(|_| ())
    }

    fn user_of(&self, _: &str, _: &str) -> HostResult<Option<String>> {
        call(|_| None)
    }

    fn find(&self, _: &str, volume: &str) -> HostResult<Option<Volume>> {
        call(|world| world.pool.find(owner(), volume).ok().map(|it| it.1))
    }

    fn copy(&self, _: &str, pairs: Vec<Pair>, read_only: bool) -> HostResult<()> {
        let request = Request::Copy { pairs, read_only, complete: true };
        call(|world| drop(world.pool.run(owner(), &request).unwrap()))
    }

    fn replace(&self, _: &str, pairs: Vec<Pair>) -> HostResult<()> {
        call(|world| {
            drop(world.pool.run(owner(), &Request::Revert { pairs, consume: true }).unwrap())
        })
    }

    fn changed(&self, _: &str, [new, old]: [&Volume; 2], _: usize) -> HostResult<Vec<Range<u64>>> {
        let ranges =
            call(|world| world.pool.all_ranges(owner(), &new.name, Some(&old.name)).unwrap())?;
        Ok(ranges.iter().map(|range| range.offset..range.offset + range.bytes).collect())
    }

    fn create_volume(&self, _: &str, name: &str, bytes: u64, content: &[u8]) -> HostResult<()> {
        call(|world| {
            let bytes = bytes.min(4096);
            let request =
                Request::Create { name: name.into(), bytes, complete: true, reserved: false };
            world.pool.run(owner(), &request).unwrap();
            world.write(name, content);
        })
    }

    fn read_message(&self, _: &str, volume: &str) -> HostResult<Tainted<Vec<u8>>> {
        call(|world| Tainted::new(world.read(volume)))
    }

    fn delete(&self, _: &str, volume: &str) -> HostResult<()> {
        call(|world| _ = world.pool.delete(owner(), volume))
    }

    fn create(&self, config: Config, _: bool) -> HostResult<xoar_api::Guest> {
        call(|world| {
            assert!(world.running(&config.name).is_none() && config.runnable().is_ok());
            let is_inspector =
                config.kernel.as_deref() == Some(INSPECTOR_KERNEL) && config.vifs.is_empty();
            let (name, fate) = (
                config.name.clone(),
                if is_inspector { world.inspect(&config) } else { Fate::Runs },
            );
            world.serials += 1;
            world.guests.insert(world.serials, (config, fate));
            xoar_api::Guest {
                name,
                domid: 0,
                serial: world.serials,
                uuid: None,
                memory_mib: 0,
                vcpus: 1,
                state: DomainState::Running,
                cpu_ns: 0,
                disks: 0,
                vifs: 0,
                waits_for_space: false,
                spare_of: None,
            }
        })
    }

    fn destroy(&self, guest: &str, _: &str) -> HostResult<()> {
        call(|world| world.run(guest, &[], Fate::Ended(ExitReason::Destroyed)))
    }

    fn fate(&self, serial: u64) -> Fate {
        world(|world| world.guests[&serial].1)
    }

    fn breach(&self, _: u64) -> Breach {
        world(|world| world.breach.clone())
    }

    fn netback_of(&self, _: &str) -> HostResult<Option<String>> {
        call(|_| Some("netback".into()))
    }

    fn ask_to_power_off(&self, guest: &str) -> HostResult<()> {
        call(|world| world.run(guest, &[], Fate::Ended(ExitReason::Poweroff)))
    }

    fn boot_ns(&self) -> HostResult<u64> {
        call(|_| 0)
    }

    fn first_backend(&self) -> HostResult<String> {
        call(|_| "blkback".into())
    }

    fn audit(&self, guest: &str, detail: &str, _: &str) -> HostResult<()> {
        call(|world| world.verdicts.push(format!("{guest} {}", detail.split(' ').next().unwrap())))
    }

    fn announce(&self, _: &Record) {}

    fn log(&self, _: fmt::Arguments) {}

    fn news(&self) -> u64 {
        0
    }

    fn await_news(&self, _: u64, _: Duration) {}
}
