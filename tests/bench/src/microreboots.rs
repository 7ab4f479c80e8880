//! What a rollback costs: against building the same VM afresh, and against pages and size.

use system_harness::{Host, wait_for};
use workloads::Better;

use crate::results::Results;

const BOOTS: usize = 3;
const REQUESTS: u64 = 500;
const DIRTY_PAGES: [u32; 4] = [0, 16, 64, 256];
/// The VMs of `tests/hosts/microreboots` that measure themselves, and their memory in MiB.
const SIZES: [(&str, u32); 2] = [("small", 4), ("large", 256)];

pub fn run(results: &mut Results) {
    let (mut builds, mut rollbacks) = (vec![], vec![]);
    let mut costs = SIZES.map(|_| DIRTY_PAGES.map(|_| vec![]));
    for _ in 0..BOOTS {
        let host = Host::lab("tests/hosts/microreboots").through_grub().boot();
        host.wait_for_serial("(subject) finished");
        let time = |verb| number_after(&host, &format!("xoar: {verb} xenstore-logic in "));
        builds.push(time("built") + time("booted"));
        rollbacks.push(logic_rollback(&host));
        for ((vm, _), costs) in SIZES.iter().zip(&mut costs) {
            host.xoar(&["service", "restart", vm]).ok();
            for (pages, runs) in DIRTY_PAGES.iter().zip(costs) {
                runs.push(number_after(&host, &format!("({vm}) cost {pages}: microseconds=")));
            }
        }
    }
    let ratios: Vec<f64> =
        builds.iter().zip(&rollbacks).map(|(build, rollback)| build / rollback).collect();
    results.record("logic build and boot", "us", Better::Lower, &builds, &[]);
    results.record("logic rollback", "us", Better::Lower, &rollbacks, &[]);
    results.record("logic build and boot / rollback", "times", Better::Higher, &ratios, &[]);
    for ((_, mib), costs) in SIZES.iter().zip(&costs) {
        for (pages, runs) in DIRTY_PAGES.iter().zip(costs) {
            let name = format!("rollback of {mib} MiB with {pages} pages written");
            results.record(&name, "us", Better::Lower, runs, &[]);
        }
    }
}

fn number_after(host: &Host, text: &str) -> f64 {
    let line = host.wait_for_serial(text);
    let number = line.split_once(text).and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no number in '{line}'"))
}

/// The mean time for which Xen stops XenStore-Logic, in microseconds, over real requests.
fn logic_rollback(host: &Host) -> f64 {
    let counters = || {
        let logic = host.service("xenstore-logic");
        [&logic["restarts"], &logic["rollbacks"]["total_downtime_ns"]]
            .map(|n| n.as_u64().expect("a count"))
    };
    let [first, time] = counters();
    wait_for("enough requests", || {
        host.xoar(&["store", "/local/domain"]).ok();
        let [count, total] = counters();
        (count >= first + REQUESTS).then(|| (total - time) as f64 / (count - first) as f64 / 1000.0)
    })
}
