//! Follows the VMs that have a console, from their sealing until a while after their death.
//! Trusts Xen's list of domains.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use xen_abi::{Class, DomId, Info, sys};

use crate::echo::Echo;
use crate::history::History;
use crate::{Link, Machine, access, ring};

/// VMs whose rings are mapped at one time.
const MAX_LIVE: usize = 448;
/// Destroyed VMs whose output is kept: the latest of each Toolstack's guests, and of service VMs.
pub const MAX_ENDED: usize = 32;

pub struct Console<L> {
    pub vm: Info,
    /// `None` once the VM is destroyed.
    pub ring: Option<L>,
    /// The channels, by slot, that have read to the end and want to hear of more.
    pub watchers: BTreeSet<usize>,
    echo: Echo,
}

pub struct Consoles<L> {
    by_serial: BTreeMap<u64, Console<L>>,
    live: BTreeSet<u64>,
    /// Serial numbers in order of death, by owner.
    ended: BTreeMap<DomId, VecDeque<u64>>,
    pub history: History,
    /// The channels that have news.
    pub to_wake: BTreeSet<usize>,
}

impl<L: Link> Consoles<L> {
    pub fn new() -> Self {
        Self {
            by_serial: BTreeMap::new(),
            live: BTreeSet::new(),
            ended: BTreeMap::new(),
            history: History::default(),
            to_wake: BTreeSet::new(),
        }
    }

    /// Connects to the VMs that are new and lets go of those that are dead.
    pub fn scan(&mut self, machine: &impl Machine<Link = L>) {
        let mut gone = self.live.clone();
        let mut new = Vec::new();
        for vm in machine.domains() {
            let Ok(vm) = vm else { return };
            if vm.console_port == 0 || vm.is(sys::XOAR_STATE_dying) {
                continue;
            }
            // An upgrade may give a VM another port, which makes its console both gone and new.
            let known = self.by_serial.get_mut(&vm.serial).filter(|console| console.ring.is_some());
            if let Some(console) = known.filter(|known| known.vm.console_port == vm.console_port) {
                console.vm.identity.name = vm.identity.name;
                gone.remove(&vm.serial);
            } else if vm.is(sys::XOAR_STATE_sealed) && new.len() < MAX_LIVE {
                new.push(vm);
            }
        }
        gone.into_iter().for_each(|serial| self.end(machine, serial));
        new.into_iter().for_each(|vm| self.connect(machine, vm));
    }

    fn connect(&mut self, machine: &impl Machine<Link = L>, vm: Info) {
        if self.live.len() == MAX_LIVE {
            return;
        }
        let ring = match machine.connect(&vm) {
            Ok(ring) => ring,
            Err(error) => {
                let line = format!("(console) cannot attach to domain {}: {error}\r\n", vm.domid);
                return machine.write_serial(&line);
            }
        };
        self.ended.entry(vm.identity.owner).or_default().retain(|serial| *serial != vm.serial);
        self.live.insert(vm.serial);
        let console =
            Console { vm, ring: Some(ring), watchers: BTreeSet::new(), echo: Echo::default() };
        self.by_serial.insert(vm.serial, console);
        // Xen dropped the events that the VM sent before its port was bound.
        self.drain(machine, vm.serial);
    }

    /// A mapped ring keeps a dead VM's memory and domain id in use, so it is unmapped at once.
    fn end(&mut self, machine: &impl Machine<Link = L>, serial: u64) {
        self.drain(machine, serial);
        let Some(console) = self.by_serial.get_mut(&serial) else { return };
        console.ring = None;
        self.live.remove(&serial);
        self.to_wake.append(&mut console.watchers);
        let ended = self.ended.entry(console.vm.identity.owner).or_default();
        ended.push_back(serial);
        if ended.len() > MAX_ENDED
            && let Some(oldest) = ended.pop_front()
        {
            self.by_serial.remove(&oldest);
            self.history.forget(oldest);
        }
    }

    /// Takes one ringful from each VM that sent an event.
    pub fn poll(&mut self, machine: &impl Machine<Link = L>) {
        let called = |console: &&Console<L>| console.ring.as_ref().is_some_and(L::take_event);
        let serials: Vec<u64> =
            self.by_serial.values().filter(called).map(|console| console.vm.serial).collect();
        serials.into_iter().for_each(|serial| self.drain(machine, serial));
    }

    pub fn drain(&mut self, machine: &impl Machine<Link = L>, serial: u64) {
        let Some(console) = self.by_serial.get_mut(&serial) else { return };
        let Some(ring) = &console.ring else { return };
        let mut buffer = [0; ring::OUT_SIZE];
        let output = ring::drain(ring, &mut buffer);
        if output.is_empty() {
            return;
        }
        self.history.append(serial, output);
        self.to_wake.append(&mut console.watchers);
        // A QemuVM's console is its guest's serial port.
        if !matches!(console.vm.class(), Class::Guest | Class::Qemu) {
            let mut lines = String::new();
            console.echo.feed(console.vm.name(), output, machine.now_ms(), &mut lines);
            if !lines.is_empty() {
                machine.write_serial(&lines);
            }
        }
    }

    /// A console, if it exists and `toolstack` may use it.
    pub fn open(&mut self, toolstack: &Info, serial: u64) -> Option<&mut Console<L>> {
        self.by_serial.get_mut(&serial).filter(|console| access::may_use(toolstack, &console.vm))
    }

    /// The serial number of a Toolstack's newest guest with that name.
    pub fn find(&self, toolstack: &Info, name: &[u8]) -> Option<u64> {
        let newest_first = self.by_serial.values().rev().map(|console| &console.vm);
        let mut own = newest_first.filter(|vm| vm.owner() == Some(toolstack.domid));
        own.find(|vm| vm.name().as_bytes() == name).map(|vm| vm.serial)
    }
}
