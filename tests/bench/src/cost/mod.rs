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

pub fn run(plan: &Plan, results: &mut Results) {
    let wanted = Vec::from_iter(WORKLOADS.into_iter().filter(|(topic, _)| plan.has(topic)));
    if wanted.is_empty() {
        return;
    }
    for run in 1..=plan.runs {
        for &side in &plan.sides {
            println!("==> costs of {side:?}, run {run} of {}", plan.runs);
            measure(side, &wanted, plan.cost_turns, results);
        }
    }
}

/// Boots the side, and records the median turn of each workload. That leaves out what happens only
/// once in a while, such as the filling of a cache or a driver VM's restart.
fn measure(side: Side, wanted: &[Workload], turns: usize, results: &mut Results) {
    let sizes = &Sizes::COST;
    let Host { mut toolstack, network, lab } = Host::boot(side, Clock::Instructions);
    let peer = &Peer::start(network, &folder().join("www"));
    let guest = &mut control::start_guest(toolstack.control(), &peer.network, sizes);
    let mut meter = Meter::new(lab.as_ref().expect("a lab"), toolstack.domains());
    for (_, workload) in wanted {
        for _ in 0..turns {
            workload(&mut Bench { guest, peer, sizes, recorder: &mut meter });
        }
        for ((name, unit), turns) in meter.take_turns() {
            let median = Breakdown::median(&turns).expect("a turn").clone();
            results.add_cost(side, &format!("cost-{name}"), unit, median);
        }
    }
}
