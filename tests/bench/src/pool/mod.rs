//! The `pool-` topics: what thin volumes, snapshots and transfers cost, on one host that counts its
//! instructions. Each row's `stock` is what the row is compared with, on the same host.

mod background;
mod rig;
mod scale;
mod thin;
mod transfer;

use crate::plan::Plan;
use crate::results::Results;
use rig::Rig;

type Topic = (&'static str, fn(&mut Rig));

const TOPICS: [Topic; 5] = [
    ("pool-transfer", transfer::run),
    ("pool-thin", thin::run),
    ("pool-background", background::run),
    ("pool-snapshot", scale::snapshots),
    ("pool-volumes", scale::volumes),
];

pub fn run(plan: &Plan, results: &mut Results) {
    let wanted = Vec::from_iter(TOPICS.into_iter().filter(|(topic, _)| plan.has(topic)));
    if wanted.is_empty() {
        return;
    }
    for run in 1..=plan.runs {
        println!("==> the pool, run {run} of {}", plan.runs);
        let rig = &mut Rig::boot(plan, results);
        wanted.iter().for_each(|(_, topic)| topic(rig));
    }
}
