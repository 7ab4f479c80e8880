//! A profile of the whole host. QEMU is asked again and again where its one CPU is and which domain
//! Xen has put on it, so no software on the host is built differently.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use workloads::{Figure, Recorder};
use xoar_lab::{Lab, Monitor};

use crate::results::{Side, folder};
use crate::symbols::Symbols;
use crate::xen_memory::{IDLE_DOMAIN, XEN_IMAGE, XenMemory, hex_after};

const INTERVAL: Duration = Duration::from_millis(4);
const HOTTEST: usize = 12;

struct Sample {
    domain: u16,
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
        let mut domains = BTreeMap::<u16, [f64; 3]>::new();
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
            let mut qemu = Lab::new(&self.home).monitor().expect("QEMU's monitor");
            let xen = XenMemory::find(&mut qemu, self.xen);
            let (stop, stopped) = mpsc::channel();
            let thread = thread::spawn(move || {
                let mut samples = Vec::new();
                while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    samples.push(sample(&mut qemu, &xen));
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

fn sample(qemu: &mut Monitor, xen: &XenMemory) -> Sample {
    let registers = qemu.command_line("info registers").expect("QEMU's monitor");
    Sample {
        domain: xen.current_domain(qemu),
        address: hex_after(&registers, "IP=").expect("an instruction pointer"),
        in_user_space: registers.contains("CPL=3"),
    }
}
