//! Measures what workloads cost a host whose machine counts instructions. It asks only QEMU, so it
//! is the same on every side and adds nothing to the cost.
//!
//! That machine's clocks advance with its instructions, so the time for which Xen has run a domain
//! is a count of instructions too.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use workloads::{Figure, Recorder};
use xoar_lab::icount::NANOSECONDS_PER_INSTRUCTION;
use xoar_lab::{Lab, Monitor};

use super::model::{Breakdown, Usage};
use crate::hosts::Emulated;
use crate::qemu_log;
use crate::xen_memory::{Vcpu, XenMemory};

/// With this item, QEMU logs each VMRUN instruction that it emulates, and the address of its VMCB.
const LOG_ITEM: &str = "in_asm";
const VMRUN: &str = "vmrun! ";
/// A quiet host executes fewer instructions in this much real time.
const QUIET_INSTRUCTIONS: u64 = 8_000_000;
const QUIET_TIME: Duration = Duration::from_secs(2);

/// For each workload and its unit of work, what a unit cost in each turn.
type Turns = BTreeMap<(String, &'static str), Vec<Breakdown>>;

pub struct Meter {
    home: PathBuf,
    xen: XenMemory,
    domains: Vec<(String, Vec<Vcpu>)>,
    start: Option<Start>,
    /// What was measured since the last figure.
    parts: Vec<Breakdown>,
    turns: Turns,
}

/// The counters when the measured part of a workload began.
struct Start {
    domains: Vec<u64>,
    host: u64,
    time: Instant,
}

impl Meter {
    /// `domains` has the id and the name of each domain on the host.
    pub fn new(lab: &Emulated, domains: Vec<(u16, String)>) -> Self {
        let qemu = &mut Lab::new(&lab.home).monitor().expect("QEMU's monitor");
        let xen = XenMemory::find(qemu, &lab.xen);
        let domains = domains.into_iter().map(|(id, name)| (name, xen.vcpus(qemu, id))).collect();
        let home = lab.home.clone();
        Self { home, xen, domains, start: None, parts: Vec::new(), turns: BTreeMap::new() }
    }

    /// Waits for the end of what a boot leaves to do, such as the scrubbing of free memory.
    pub fn await_quiet(&self) {
        let qemu = &mut Lab::new(&self.home).monitor().expect("QEMU's monitor");
        system_harness::wait_until("the host to be quiet", || {
            let before = qemu.instructions().expect("a count");
            std::thread::sleep(QUIET_TIME);
            qemu.instructions().expect("a count") - before < QUIET_INSTRUCTIONS
        });
    }

    /// What was recorded since the last call.
    pub fn take_turns(&mut self) -> Turns {
        std::mem::take(&mut self.turns)
    }

    fn instructions_by_domain(&self, qemu: &mut Monitor) -> Vec<u64> {
        let times = self.domains.iter().map(|(_, vcpus)| {
            vcpus.iter().map(|vcpu| self.xen.running_time(qemu, vcpu)).sum::<u64>()
        });
        times.map(|nanoseconds| nanoseconds / NANOSECONDS_PER_INSTRUCTION).collect()
    }

    fn begin(&self, qemu: &mut Monitor) -> Start {
        qemu_log::start(qemu, LOG_ITEM);
        let host = qemu.instructions().expect("a count");
        Start { host, domains: self.instructions_by_domain(qemu), time: Instant::now() }
    }

    fn end(&self, qemu: &mut Monitor, start: Start) -> Breakdown {
        let wall_seconds = start.time.elapsed().as_secs_f64();
        let by_domain = self.instructions_by_domain(qemu);
        let instructions = (qemu.instructions().expect("a count") - start.host) as f64;
        let exits = exits_by_vmcb(&qemu_log::finish(qemu, &self.home));
        let host = Usage { instructions, exits: exits.values().sum() };
        // A PV dom0 makes no VM exit while it has no guest.
        let may_have_none = self.domains.len() == 1;
        assert!(
            host.exits > 0.0 || may_have_none,
            "this QEMU does not log `{VMRUN}` under `-d {LOG_ITEM}`"
        );

        let spent = by_domain.iter().zip(start.domains).map(|(end, start)| (end - start) as f64);
        let domains = self.domains.iter().zip(spent).map(|((name, vcpus), instructions)| {
            let own = exits.iter().filter(|(vmcb, _)| vcpus.iter().any(|it| it.has_vmcb(**vmcb)));
            (name.clone(), Usage { instructions, exits: own.fold(0.0, |sum, (_, n)| sum + n) })
        });
        Breakdown::new(host, wall_seconds, domains.collect())
    }
}

impl Recorder for Meter {
    fn measuring(&mut self, on: bool) {
        let qemu = &mut Lab::new(&self.home).monitor().expect("QEMU's monitor");
        if let Some(start) = self.start.take() {
            self.parts.push(self.end(qemu, start));
        }
        self.start = on.then(|| self.begin(qemu));
    }

    fn record(&mut self, Figure { name, work, .. }: Figure) {
        let Some((units, unit)) = work else { return };
        let each = Breakdown::per_unit(&std::mem::take(&mut self.parts), units);
        println!("  a turn of {name}: {:.0} for each {unit}", each.host.cost());
        self.turns.entry((name, unit)).or_default().push(each);
    }
}

/// Each VMRUN ends in exactly one VM exit.
fn exits_by_vmcb(log: &str) -> BTreeMap<u64, f64> {
    let mut exits = BTreeMap::new();
    for vmcb in log.lines().filter_map(|line| line.strip_prefix(VMRUN)) {
        *exits.entry(u64::from_str_radix(vmcb, 16).expect("an address")).or_default() += 1.0;
    }
    exits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exits_are_counted_for_the_vmcb_that_was_run() {
        let log = "vmrun! 00000001f1da0000\n\
                   Injecting(0): INTR 0x21 0\n\
                   vmexit(00000060, 0000000000000000, 0000000000000000, ffffffff814001a8)!\n\
                   IN: \n\
                   vmload! 00000001e77cc000\n\
                   vmrun! 00000001e77cc000\n\
                   vmrun! 00000001f1da0000\n";
        assert_eq!(exits_by_vmcb(log), [(0x1_e77c_c000, 1.0), (0x1_f1da_0000, 2.0)].into());
    }
}
