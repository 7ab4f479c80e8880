//! Follows the VMs that have a console, from their sealing until a while after their death.
//! Trusts Xen's list of domains.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::format;
use alloc::string::String;

use xen_abi::{Class, DomId, Info, sys};

use crate::echo::Echo;
use crate::history::History;
use crate::machine::{Link, Machine};
use crate::{access, ring};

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
    by_serial: BTreeMap<u64, Box<Console<L>>>,
    /// The serial numbers of the VMs whose rings are mapped, by domain id and by our port.
    live: BTreeMap<DomId, u64>,
    by_port: BTreeMap<u32, u64>,
    /// Each console's owner, name and serial number.
    by_name: BTreeSet<(DomId, Box<[u8]>, u64)>,
    max_live: usize,
    /// The VMs that get a console as soon as another has gone.
    waiting: BTreeSet<DomId>,
    /// Serial numbers in order of death, by owner.
    ended: BTreeMap<DomId, VecDeque<u64>>,
    pub history: History,
    /// The channels that have news.
    pub to_wake: BTreeSet<usize>,
}

fn name_key(vm: &Info) -> (DomId, Box<[u8]>, u64) {
    (vm.identity.owner, vm.name().as_bytes().into(), vm.serial)
}

impl<L: Link> Consoles<L> {
    /// Consoles that need no more than `heap` bytes.
    pub fn new(heap: usize) -> Self {
        // The rest is for each console's records, which take less than a chunk of its output.
        let history = History::new(heap / 8 * 5);
        Self {
            by_serial: BTreeMap::new(),
            live: BTreeMap::new(),
            by_port: BTreeMap::new(),
            by_name: BTreeSet::new(),
            max_live: history.fair_streams(),
            waiting: BTreeSet::new(),
            ended: BTreeMap::new(),
            history,
            to_wake: BTreeSet::new(),
        }
    }

    /// Looks at the domains that Xen has announced, and at no other.
    pub fn follow_changes(&mut self, machine: &impl Machine<Link = L>) {
        machine.take_changed().for_each(|domid| self.follow(machine, domid));
        while self.live.len() < self.max_live
            && let Some(domid) = self.waiting.pop_first()
        {
            self.follow(machine, domid);
        }
    }

    /// Connects to a VM that is new, and lets go of one that is dead.
    pub fn follow(&mut self, machine: &impl Machine<Link = L>, domid: DomId) {
        let vm = machine.info(domid);
        let vm = vm.filter(|vm| vm.console_port != 0 && !vm.is(sys::XOAR_STATE_dying));
        self.waiting.remove(&domid);
        if let Some(console) = self.live.get(&domid).and_then(|it| self.by_serial.get_mut(it)) {
            let known = &mut console.vm;
            if let Some(vm) = vm.filter(|vm| vm.serial == known.serial) {
                self.by_name.remove(&name_key(known));
                known.identity.name = vm.identity.name;
                self.by_name.insert(name_key(known));
                return;
            }
            let serial = known.serial;
            self.end(machine, serial);
        }
        if let Some(vm) = vm.filter(|vm| vm.is(sys::XOAR_STATE_sealed)) {
            self.connect(machine, vm);
        }
    }

    fn connect(&mut self, machine: &impl Machine<Link = L>, vm: Info) {
        if self.live.len() >= self.max_live {
            self.waiting.insert(vm.domid);
            return;
        }
        let ring = match machine.connect(&vm) {
            Ok(ring) => ring,
            Err(error) => {
                let line = format!("(console) cannot attach to domain {}: {error}\r\n", vm.domid);
                return machine.write_serial(&line);
            }
        };
        self.live.insert(vm.domid, vm.serial);
        self.by_port.insert(ring.port(), vm.serial);
        self.by_name.insert(name_key(&vm));
        let console =
            Console { vm, ring: Some(ring), watchers: BTreeSet::new(), echo: Echo::default() };
        self.by_serial.insert(vm.serial, Box::new(console));
        // Xen dropped the events that the VM sent before its port was bound.
        self.drain(machine, vm.serial);
    }

    /// A mapped ring keeps a dead VM's memory and domain id in use, so it is unmapped at once.
    fn end(&mut self, machine: &impl Machine<Link = L>, serial: u64) {
        self.drain(machine, serial);
        let Some(console) = self.by_serial.get_mut(&serial) else { return };
        if let Some(ring) = console.ring.take() {
            self.by_port.remove(&ring.port());
        }
        self.live.remove(&console.vm.domid);
        self.to_wake.append(&mut console.watchers);
        let ended = self.ended.entry(console.vm.identity.owner).or_default();
        ended.push_back(serial);
        if ended.len() > MAX_ENDED
            && let Some(oldest) = ended.pop_front().and_then(|it| self.by_serial.remove(&it))
        {
            self.by_name.remove(&name_key(&oldest.vm));
            self.history.forget(oldest.vm.serial);
        }
    }

    /// Takes one ringful from each VM that sent an event.
    pub fn poll(&mut self, machine: &impl Machine<Link = L>) {
        for port in machine.pending() {
            let Some(console) = self.by_port.get(&port).and_then(|it| self.by_serial.get(it))
            else {
                continue;
            };
            if console.ring.as_ref().is_some_and(L::take_event) {
                self.drain(machine, console.vm.serial);
            }
        }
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
        if !matches!(console.vm.class(), Class::Guest | Class::Qemu | Class::Private) {
            let mut lines = String::new();
            console.echo.feed(console.vm.name(), output, machine.now_ms(), &mut lines);
            if !lines.is_empty() {
                machine.write_serial(&lines);
            }
        }
    }

    /// A console, if it exists and `toolstack` may use it.
    pub fn open(&mut self, toolstack: &Info, serial: u64) -> Option<&mut Console<L>> {
        let console = self.by_serial.get_mut(&serial)?;
        access::may_use(toolstack, &console.vm).then_some(console)
    }

    /// The serial number of a Toolstack's newest guest with that name.
    pub fn find(&self, toolstack: &Info, name: &[u8]) -> Option<u64> {
        let key = |serial| (toolstack.domid, name.into(), serial);
        self.by_name.range(key(0)..=key(u64::MAX)).next_back().map(|(.., serial)| *serial)
    }
}
