//! Counts what a workload makes Xen do. QEMU logs each entry to a few of Xen's functions, so Xen
//! is the same as in the timed runs. The log slows the emulator, so those runs are separate.

use std::fs;
use std::path::{Path, PathBuf};

use workloads::{Figure, Recorder};
use xoar_lab::Lab;

use crate::qemu_log;
use crate::results::{Counts, Results, Side};
use crate::symbols::Symbols;

/// Each count, and a function that Xen enters once for it.
const FUNCTIONS: [(&str, &str); 6] = [
    ("exits", "svm_vmexit_handler"),
    ("hypercalls", "hvm_hypercall"),
    ("hypercalls", "pv_hypercall"),
    // Once for each page that a grant copy reads or writes, and for each side of it.
    ("copies", "gnttab_copy_claim_buf"),
    ("pages_mapped", "create_grant_p2m_mapping"),
    ("pages_mapped", "create_grant_pv_mapping"),
];

/// The address of each function, as QEMU's log shows it.
pub struct Probes(Vec<(&'static str, String)>);

impl Probes {
    /// Prepares a lab that is yet to boot, for `tests/bench/qemu.sh`.
    pub fn set(home: &Path, xen: &Symbols) -> Self {
        let mut probes = Vec::new();
        for (count, function) in FUNCTIONS {
            match xen.address(function) {
                Some(address) => probes.push((count, format!("{address:016x}"))),
                // Xoar's Xen has no PV.
                None => assert!(function.contains("pv_"), "Xen has no {function}"),
            }
        }
        let ranges = Vec::from_iter(probes.iter().map(|(_, address)| format!("0x{address}+1")));
        fs::write(home.join("counted"), ranges.join(",")).expect("writing the addresses");
        Self(probes)
    }
}

pub struct Counter<'a> {
    home: PathBuf,
    probes: &'a Probes,
    sums: Counts,
    results: &'a mut Results,
    side: Side,
}

impl<'a> Counter<'a> {
    pub fn new(home: &Path, probes: &'a Probes, results: &'a mut Results, side: Side) -> Self {
        Self { home: home.into(), probes, sums: Counts::new(), results, side }
    }
}

impl Recorder for Counter<'_> {
    fn measuring(&mut self, on: bool) {
        let qemu = &mut Lab::new(&self.home).monitor().expect("QEMU's monitor");
        if on {
            return qemu_log::start(qemu, "exec,nochain");
        }
        let log = qemu_log::finish(qemu, &self.home);
        for (count, address) in &self.probes.0 {
            // A block that QEMU gives up before its first instruction is logged again.
            let lines = |pattern: String| log.matches(&pattern).count() as f64;
            let entries = lines(format!("/{address}/")) - lines(format!("[{address}]"));
            *self.sums.entry(count.to_string()).or_default() += entries;
        }
    }

    fn record(&mut self, figure: Figure) {
        let Some((amount, per)) = figure.work else { return };
        let mut counts = std::mem::take(&mut self.sums);
        counts.values_mut().for_each(|count| *count /= amount);
        self.results.add_counts(self.side, &figure, per, counts);
    }
}
