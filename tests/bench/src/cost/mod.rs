//! The `cost-` rows, which repeat where times do not. The machine's load hardly changes them, so the
//! sides need not take turns, and one host runs at a time.

pub mod meter;
pub mod model;
pub mod table;

use workloads::control;
use workloads::{Bench, Load, Peer, Sizes};

use crate::hosts::{Clock, Host};
use crate::plan::Plan;
use crate::results::{Results, Side, folder};
use meter::Meter;
use model::Breakdown;

type Workload = (&'static str, fn(&mut Bench));

const WORKLOADS: [Workload; 5] = [
    ("cost-postmark", |bench| bench.postmark()),
    ("cost-wget", |bench| bench.wget()),
    ("cost-ab", |bench| bench.apache("ab", "netback", Load::Requests(bench.sizes.requests))),
    ("cost-kernel-build", |bench| bench.build_on_disk()),
    ("cost-kernel-build", |bench| bench.build_over_nfs("kernel-build-nfs")),
];

/// A PV dom0 hands packets to the guest in batches whose sizes differ from one download to the
/// next. Its downloads therefore take this many times the turns for their median to repeat.
const PV_DOWNLOADS: usize = 4;

pub fn run(plan: &Plan, results: &mut Results) {
    let wanted = Vec::from_iter(WORKLOADS.into_iter().filter(|(topic, _)| plan.has(topic)));
    if wanted.is_empty() && !plan.has("cost-create") {
        return;
    }
    for run in 1..=plan.runs {
        for &side in &plan.sides {
            println!("==> costs of {side:?}, run {run} of {}", plan.runs);
            let mut host = Host::boot(side, Clock::Instructions);
            if plan.has("cost-create") {
                measure_creates(side, &mut host, results);
            }
            if !wanted.is_empty() {
                measure(side, host, &wanted, plan.cost_turns, results);
            }
        }
    }
}

/// The host has made no guest yet.
fn measure_creates(side: Side, Host { toolstack, lab, .. }: &mut Host, results: &mut Results) {
    let mut meter = Meter::new(lab.as_ref().expect("a lab"), toolstack.control_plane());
    meter.await_quiet();
    control::first_create(toolstack.control(), &mut meter);
    control::create(toolstack.control(), &Sizes::COST, &mut meter);
    record(side, &mut meter, results);
}

fn record(side: Side, meter: &mut Meter, results: &mut Results) {
    for ((name, unit), turns) in meter.take_turns() {
        let median = Breakdown::median(&turns).expect("a turn").clone();
        results.add_cost(side, &format!("cost-{name}"), unit, median);
    }
}

/// Records the median turn of each workload. That leaves out what happens only
/// once in a while, such as the filling of a cache or a driver VM's restart.
fn measure(side: Side, host: Host, wanted: &[Workload], turns: usize, results: &mut Results) {
    let sizes = &Sizes::COST;
    let Host { mut toolstack, network, lab } = host;
    let peer = &Peer::start(network, &folder().join("www"));
    let guest = &mut control::start_guest(toolstack.control(), &peer.network, sizes);
    let mut meter = Meter::new(lab.as_ref().expect("a lab"), toolstack.domains());
    for &(topic, workload) in wanted {
        let times = if (side, topic) == (Side::StockPv, "cost-wget") { PV_DOWNLOADS } else { 1 };
        for _ in 0..times * turns {
            workload(&mut Bench { guest, peer, sizes, recorder: &mut meter });
        }
        record(side, &mut meter, results);
    }
}
