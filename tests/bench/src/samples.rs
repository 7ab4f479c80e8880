//! A profile of the whole host. QEMU is asked again and again where its one CPU is and which domain
//! Xen has put on it, so no software on the host is built differently.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use workloads::{Figure, Recorder};
use xoar_lab::Lab;

use crate::results::{Side, folder};
use crate::symbols::Symbols;

const INTERVAL: Duration = Duration::from_millis(4);
/// Where Xen maps all memory, and its own image.
const DIRECT_MAP: u64 = 0xffff_8300_0000_0000;
const XEN_IMAGE: u64 = 0xffff_82d0_4000_0000;
/// The offset of `domain` in Xen's `struct vcpu`. `struct domain` starts with the id.
const VCPU_DOMAIN: u64 = 16;
const IDLE_DOMAIN: u64 = 0x7fff;
const HOTTEST: usize = 12;

struct Sample {
    domain: u64,
    address: u64,
    in_user_space: bool,
}

pub struct Profiler<'a> {
    home: PathBuf,
    xen: &'a Symbols,
    side: Side,
    /// The thread ends when the sender is dropped.
    sampling: Option<(Sender<()>, JoinHandle<Vec<Sample>>)>,
    samples: Vec<Sample>,
}

impl<'a> Profiler<'a> {
    pub fn new(home: &Path, xen: &'a Symbols, side: Side) -> Self {
        Self { home: home.into(), xen, side, sampling: None, samples: Vec::new() }
    }

    /// Each domain's share by privilege level, and then Xen's by function.
    fn report(&self, samples: &[Sample]) -> String {
        let each = 100.0 / samples.len() as f64;
        let mut domains = BTreeMap::<u64, [f64; 3]>::new();
        let mut functions = BTreeMap::<&str, f64>::new();
        for sample in samples {
            let function = self.xen.name(sample.address).filter(|_| sample.address >= XEN_IMAGE);
            let level = if function.is_some() { 0 } else { 1 + usize::from(sample.in_user_space) };
            domains.entry(sample.domain).or_default()[level] += each;
            if let Some(function) = function {
                *functions.entry(function).or_default() += each;
            }
        }
        let mut text = format!("{:>8}{:>9}{:>9}{:>9}\n", "domain", "Xen", "kernel", "user");
        for (domain, [xen, kernel, user]) in domains {
            let domain = if domain == IDLE_DOMAIN { "idle".into() } else { domain.to_string() };
            let _ = writeln!(text, "{domain:>8}{xen:9.1}{kernel:9.1}{user:9.1}");
        }
        let mut functions = Vec::from_iter(functions);
        functions.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (function, share) in functions.iter().take(HOTTEST) {
            let _ = writeln!(text, "{share:17.1} {function}");
        }
        text
    }
}

impl Recorder for Profiler<'_> {
    fn measuring(&mut self, on: bool) {
        if let Some((stop, thread)) = self.sampling.take() {
            drop(stop);
            self.samples.extend(thread.join().expect("sampling"));
        }
        if on {
            let current = self.xen.address("per_cpu__curr_vcpu").expect("Xen's current vCPU");
            let mut machine = Machine(Lab::new(&self.home).monitor().expect("a monitor"));
            let current = machine.physical(current);
            let (stop, stopped) = mpsc::channel();
            let thread = thread::spawn(move || {
                let mut samples = Vec::new();
                while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    samples.push(machine.sample(current));
                }
                samples
            });
            self.sampling = Some((stop, thread));
        }
    }

    fn record(&mut self, Figure { name, value, unit, work, .. }: Figure) {
        if work.is_none() {
            return;
        }
        let samples = std::mem::take(&mut self.samples);
        let report = self.report(&samples);
        let (side, count) = (self.side, samples.len());
        println!("{name} ({side:?}): {value:.2} {unit}, in percent of {count} samples:\n{report}");
        let lines = samples.iter().map(|it| format!("{} {:x}\n", it.domain, it.address));
        let file = folder().join(format!("{name}-{side:?}.samples").to_lowercase());
        std::fs::write(file, String::from_iter(lines)).expect("writing the samples");
    }
}

struct Machine(xoar_lab::Monitor);

impl Machine {
    fn ask(&mut self, line: &str) -> String {
        self.0.command_line(line).expect("QEMU's monitor")
    }

    /// Of an address in Xen, which only Xen's own page tables translate.
    fn physical(&mut self, address: u64) -> u64 {
        loop {
            if let Some(physical) = hex_after(&self.ask(&format!("gva2gpa {address:#x}")), "gpa: ")
            {
                return physical;
            }
            thread::sleep(INTERVAL);
        }
    }

    fn read(&mut self, physical: u64) -> u64 {
        hex_after(&self.ask(&format!("xp /1gx {physical:#x}")), ": ").expect("a word of memory")
    }

    fn sample(&mut self, current: u64) -> Sample {
        let registers = self.ask("info registers");
        let vcpu = self.read(current) - DIRECT_MAP;
        let domain = self.read(vcpu + VCPU_DOMAIN) - DIRECT_MAP;
        Sample {
            domain: self.read(domain) & 0xffff,
            address: hex_after(&registers, "IP=").expect("an instruction pointer"),
            in_user_space: registers.contains("CPL=3"),
        }
    }
}

fn hex_after(text: &str, label: &str) -> Option<u64> {
    let word = text.split_once(label)?.1.split_whitespace().next()?;
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}
