//! What guests could leave behind: Xen's memory, ports and grants, and XenStore's nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use system_harness::{DEADLINE, Host, Output, wait_for, wait_until};

use crate::{host, verdict};

/// Xen's allocator keeps a few partly used pages. One page for each lifecycle is far more.
const SLACK_KIB: u64 = 128;
const SETTLING: Duration = Duration::from_secs(2);
/// Three of them move the serial line's input to Xen, and three more move it back.
const SWITCH: &str = "\x01\x01\x01";

#[derive(Debug, PartialEq)]
pub struct Accounts {
    free_kib: u64,
    counts: BTreeMap<String, u64>,
}

impl Accounts {
    fn now(host: &Host) -> Self {
        // A restarted Toolstack attaches the volume of its stored guests only when it needs them.
        host::insist(host, &["list", "--stored"]);
        let mut counts = ports_and_grants(host);
        let store = host::json(host, &["store", "--counters"]);
        for name in ["clients", "nodes", "watches", "transactions"] {
            counts.insert(format!("XenStore's {name}"), store[name].as_u64().expect(name));
        }
        let domains = host::json(host, &["graph"])["nodes"].as_array().expect("nodes").len();
        counts.insert("domains".into(), domains as u64);
        let free_kib = host::json(host, &["info"])["memory"]["free_kib"].as_u64().unwrap();
        Self { free_kib, counts }
    }

    /// Of a host that is between its service VMs' restarts.
    pub fn settled(host: &Host) -> Self {
        let mut last = Self::now(host);
        let settled = wait_for("the accounts to settle", || {
            std::thread::sleep(SETTLING);
            let before = std::mem::replace(&mut last, Self::now(host));
            (before == last).then_some(before)
        });
        verdict::save_state(host, "baseline");
        println!("the baseline is {settled:?}");
        settled
    }

    pub fn wait_for_all_but_memory(&self, host: &Host) {
        self.wait(host, u64::MAX);
    }

    pub fn wait_for_all(&self, host: &Host) {
        self.wait(host, SLACK_KIB);
    }

    fn wait(&self, host: &Host, slack_kib: u64) {
        let (started, mut shown) = (Instant::now(), Vec::new());
        loop {
            let now = Self::now(host);
            let differences = self.differences(&now, slack_kib);
            if differences.is_empty() {
                let less = self.free_kib.cast_signed() - now.free_kib.cast_signed();
                return println!("back at the baseline, with {less} KiB less free");
            }
            assert!(started.elapsed() < DEADLINE, "not at the baseline: {differences:#?}");
            if differences != shown {
                println!("waiting for the baseline: {differences:?}");
                shown = differences;
            }
            std::thread::sleep(SETTLING);
        }
    }

    fn differences(&self, now: &Self, slack_kib: u64) -> Vec<String> {
        let topics = BTreeSet::from_iter(self.counts.keys().chain(now.counts.keys()));
        let count = |topic: &String| {
            let [was, is] = [self, now].map(|it| it.counts.get(topic).copied().unwrap_or(0));
            (was != is).then(|| format!("{topic}: {was}, now {is}"))
        };
        let memory = (self.free_kib.abs_diff(now.free_kib) > slack_kib)
            .then(|| format!("free KiB: {}, now {}", self.free_kib, now.free_kib));
        topics.into_iter().filter_map(count).chain(memory).collect()
    }
}

/// Each domain's open ports and its grants in use, from the dumps of Xen's debug keys.
fn ports_and_grants(host: &Host) -> BTreeMap<String, u64> {
    let start = host.serial().len();
    // Xen keeps one key at a time.
    for (keys, sign) in
        [(SWITCH.to_owned() + "e", "Event channel"), ("g".to_owned() + SWITCH, "] done")]
    {
        let only = format!("--host={}", host.lab().number());
        Output::of(&mut host.command(&["lab", "serial", &only]), keys.as_bytes()).ok();
        wait_until("Xen's dump", || host.serial()[start..].contains(sign));
    }
    let dump = host.serial().split_off(start);
    let (mut counts, mut topic) = (BTreeMap::new(), String::new());
    for line in dump.lines().filter_map(|line| Some(line.split_once("(XEN) ")?.1)) {
        if let Some(domain) = line.strip_prefix("Event channel information for domain ") {
            topic = format!("ports of domain {}", domain.trim_end_matches(':'));
        } else if let Some(domain) = line.strip_prefix("grant-table for remote d") {
            topic = format!("grants of domain {}", domain.split(' ').next().unwrap());
        } else if line.contains("]: s=") || line.starts_with("[0x") {
            *counts.entry(topic.clone()).or_default() += 1;
        }
    }
    assert!(
        ["ports", "grants"].iter().all(|kind| counts.keys().any(|topic| topic.starts_with(kind)))
    );
    counts
}
