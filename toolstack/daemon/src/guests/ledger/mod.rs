//! What the Toolstack knows about its guests.

mod copy;

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use xen_abi::DomId;
use xoar_api::{Exit, ExitReason};
use xoar_config::Mac;

use super::qemu::QemuVm;
use crate::devices::Device;
use crate::error::{Result, refusal};
use copy::NODE_BYTES;
pub use copy::{erase, save, save_exits};

const MAX_EXITS: usize = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Its devices are being plugged. This is never saved: a domain with no record is destroyed.
    #[default]
    Building,
    /// It is whole, and is yet to be unpaused.
    Starting,
    Running,
    /// It has shut down, and `preserve` keeps it.
    Preserved,
    /// It has shut down, and stays as it is until the host's uptime is `until_ns`. Then it restarts.
    BackingOff {
        reason: ExitReason,
        until_ns: u64,
    },
    /// Its domain is being destroyed, and perhaps replaced.
    Ending {
        reason: ExitReason,
        restart: bool,
    },
}

impl Phase {
    /// Whether the guest has started, and is not known to have stopped.
    pub fn runs(self) -> bool {
        matches!(self, Self::Starting | Self::Running)
    }
}

/// A domain's id may be another's once it is gone. Its serial number never is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Domain {
    pub domid: DomId,
    pub serial: u64,
}

impl From<&xen_abi::Info> for Domain {
    fn from(info: &xen_abi::Info) -> Self {
        Self { domid: info.domid, serial: info.serial }
    }
}

/// One run of a guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub domid: DomId,
    pub serial: u64,
    pub phase: Phase,
    /// Without its disks and vifs.
    pub config: xoar_config::Guest,
    pub devices: Vec<Device>,
    /// The one of `devices` that is being attached or detached. A new life removes it.
    pub unsettled: Option<Device>,
    /// The serial number of the run that this one is a restart of.
    pub replaces: Option<u64>,
    pub qemu: Option<QemuVm>,
    /// The host's uptime at its start.
    pub started_ns: u64,
    /// How many runs in a row have ended by themselves soon after their start.
    pub short_runs: u32,
    /// How much it had written to its console when it was asked to reboot.
    pub reboot_asked_at: Option<u64>,
}

impl Record {
    /// The guest's, and its QemuVM's.
    pub fn domains(&self) -> Vec<Domain> {
        let guest = Domain { domid: self.domid, serial: self.serial };
        [guest].into_iter().chain(self.qemu.as_ref().map(|qemu| qemu.domain)).collect()
    }

    /// Those of its vifs, in order.
    pub fn macs(&self) -> Vec<Option<Mac>> {
        self.devices.iter().filter_map(Device::mac).map(Some).collect()
    }

    fn serial_port(&self) -> Option<u64> {
        let has_one = self.config.pc.as_ref().is_some_and(|pc| pc.serial);
        self.qemu.as_ref().filter(|_| has_one).map(|qemu| qemu.domain.serial)
    }
}

#[derive(Default)]
pub struct Ledger {
    pub records: BTreeMap<u64, Record>,
    /// The latest runs that have ended, oldest first.
    pub exits: VecDeque<Exit>,
    /// [`Self::serial_port`] of the latest runs that have ended in this life.
    ended_ports: BTreeMap<u64, u64>,
}

impl Ledger {
    /// The newest run of the guest with that name or domain id.
    pub fn find(&self, guest: &str) -> Option<&Record> {
        let called =
            |record: &&Record| record.config.name == guest || guest.parse() == Ok(record.domid);
        self.records.values().rev().filter(|record| record.phase != Phase::Building).find(called)
    }

    /// The serial number of that guest's newest run, also if it has ended lately.
    pub fn find_run(&self, guest: &str) -> Option<u64> {
        let called = |exit: &&Exit| exit.name == guest || guest.parse() == Ok(exit.domid);
        let ended = || self.exits.iter().filter(called).map(|exit| exit.serial).max();
        self.find(guest).map(|record| record.serial).or_else(ended)
    }

    /// The serial number of the run before that one.
    pub fn find_previous_run(&self, guest: &str) -> Option<u64> {
        let (name, newest) =
            (self.find(guest).map_or(guest, |run| &run.config.name), self.find_run(guest)?);
        let earlier = self.exits.iter().filter(|exit| exit.name == name && exit.serial < newest);
        let replaced = self.records.get(&newest).and_then(|run| run.replaces);
        replaced.or_else(|| earlier.map(|exit| exit.serial).max())
    }

    /// If a run is to be replaced, how much of its console's output is from before that.
    pub fn restarting_from(&self, run: u64) -> Option<u64> {
        let record = self.records.get(&run)?;
        let is_due =
            matches!(record.phase, Phase::BackingOff { .. } | Phase::Ending { restart: true, .. });
        record.reboot_asked_at.or(is_due.then_some(u64::MAX))
    }

    /// The run that a domain belongs to.
    pub fn run_with(&self, serial: u64) -> Option<&Record> {
        self.records.values().find(|run| run.domains().iter().any(|it| it.serial == serial))
    }

    /// The serial number of the QemuVM whose console is a run's serial port.
    pub fn serial_port(&self, run: u64) -> Option<u64> {
        self.records.get(&run).map_or(self.ended_ports.get(&run).copied(), Record::serial_port)
    }

    pub fn remove(&mut self, run: u64) {
        let port = self.records.remove(&run).and_then(|record| record.serial_port());
        self.ended_ports.extend(port.map(|port| (run, port)));
        if self.ended_ports.len() > MAX_EXITS {
            self.ended_ports.pop_first();
        }
    }

    /// The guests that have a volume, each with whether it writes to it.
    pub fn users(&self, backend: DomId, name: &str) -> Vec<(String, bool)> {
        let mut users = Vec::new();
        for record in self.records.values() {
            let served = record.devices.iter().filter(|device| device.backend == backend);
            let named = served.filter_map(Device::volume).filter(|(volume, _)| *volume == name);
            users.extend(named.map(|(_, writable)| (record.config.name.clone(), writable)));
        }
        users
    }

    /// Refuses a disk that would share its volume with a writer, or write to a shared one.
    pub fn check_sharing(&self, device: &Device) -> Result<()> {
        let Some((volume, writable)) = device.volume() else { return Ok(()) };
        let mut users = self.users(device.backend, volume).into_iter();
        match users.find(|(_, writes)| writable || *writes) {
            None => Ok(()),
            Some((guest, _)) => Err(refusal!(
                Conflict,
                "volume `{volume}` is in use by {guest}; only read-only disks can share one"
            )),
        }
    }

    /// Notes an exit, and returns the list as it is saved. Old ones go until it fits one node.
    pub fn add_exit(&mut self, exit: Exit) -> Vec<u8> {
        self.exits.retain(|known| known.serial != exit.serial);
        self.exits.push_back(exit);
        loop {
            let json = crate::json::json(&self.exits);
            if self.exits.len() <= MAX_EXITS && json.len() <= NODE_BYTES {
                return json;
            }
            self.exits.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use xenstore_harness::{HEAP, Host, Peer};
    use xenstore_state::Role;

    use super::*;
    use crate::devices::Kind;

    fn disk(backend: DomId, writable: bool) -> Device {
        let kind =
            Kind::Disk { vdev: "xvda".into(), volume: "data".into(), writable, cdrom: false };
        Device { kind, devid: 51712, backend, group: String::new() }
    }

    fn ledger_with(phase: Phase, device: Device) -> Ledger {
        let config = xoar_config::Guest { name: "oak".into(), ..Default::default() };
        let devices = vec![device];
        let record = Record { domid: 9, serial: 40, phase, config, devices, ..Default::default() };
        Ledger { records: [(40, record)].into(), ..Default::default() }
    }

    fn exit(name: &str, serial: u64) -> Exit {
        let (name, reason) = (name.into(), ExitReason::Crash);
        Exit {
            name,
            domid: 8,
            serial,
            reason,
            restarted_as: None,
            restart_error: None,
            boot_error: None,
        }
    }

    fn store() -> Peer {
        Host::new(HEAP).admit(1, Role::Toolstack { host: true }, &[])
    }

    #[test]
    fn the_next_life_reads_a_record_of_any_length() {
        let mut store = store();
        Ledger::load(&mut store).unwrap();
        let mut record = ledger_with(Phase::Running, disk(5, true)).records.remove(&40).unwrap();
        record.config.name.clear();
        let fixed = crate::json::json(&record).len();
        for length in [3 * NODE_BYTES + 1, 2 * NODE_BYTES, NODE_BYTES, NODE_BYTES - 1] {
            record.config.name = "n".repeat(length - fixed);
            save(&mut store, &record).unwrap();
            assert_eq!(Ledger::load(&mut store).unwrap().records[&40], record);
        }
    }

    #[test]
    fn records_of_a_newer_format_are_refused() {
        let mut store = store();
        store.write("toolstack/format", "2").unwrap();
        let error = Ledger::load(&mut store).err().unwrap();
        assert_eq!(error.0.message, "the guests' records have format 2, not 1");
    }

    #[test]
    fn only_readers_share_a_volume() {
        for (held, asked) in [(false, false), (false, true), (true, false), (true, true)] {
            let ledger = ledger_with(Phase::Building, disk(5, held));
            assert_eq!(ledger.check_sharing(&disk(5, asked)).is_ok(), !held && !asked);
            assert!(ledger.check_sharing(&disk(6, asked)).is_ok(), "another BlkBack's volume");
        }
    }

    #[test]
    fn a_name_means_the_newest_run_that_is_whole() {
        for (phase, newest) in [(Phase::Running, 40), (Phase::Building, 31)] {
            let mut ledger = ledger_with(phase, disk(5, true));
            ledger.add_exit(exit("oak", 31));
            ledger.add_exit(exit("oak", 30));
            assert_eq!(ledger.find_run("oak"), Some(newest));
            assert_eq!(ledger.find_run("elm"), None);
        }
        assert_eq!(ledger_with(Phase::Running, disk(5, true)).find_run("9"), Some(40));
    }

    #[test]
    fn the_previous_run_is_the_newest_that_ended_before_the_latest() {
        let mut ledger = ledger_with(Phase::Running, disk(5, true));
        assert_eq!(ledger.find_previous_run("oak"), None);
        for (name, serial) in [("oak", 31), ("oak", 30), ("elm", 35)] {
            ledger.add_exit(exit(name, serial));
        }
        assert_eq!(
            ["oak", "9", "elm"].map(|it| ledger.find_previous_run(it)),
            [Some(31), Some(31), None]
        );
        ledger.remove(40);
        assert_eq!(ledger.find_previous_run("oak"), Some(30));
    }

    #[test]
    fn the_newest_exits_are_kept_within_one_node() {
        let mut ledger = Ledger::default();
        for serial in 0..100 {
            assert!(ledger.add_exit(exit(&"n".repeat(63), serial)).len() <= NODE_BYTES);
            assert_eq!(ledger.exits.back().unwrap().serial, serial);
        }
    }
}
