//! The `pool-` topics: what thin volumes, snapshots and transfers cost, on hosts that count their
//! instructions. Each row's `stock` is what the row is compared with, on the same host.
//!
//! Each topic has a boot to itself. Xen scrubs a destroyed guest's memory whenever it is idle, which
//! would count for whatever the next topic measured first.

mod background;
mod queues;
mod rig;
mod scale;
mod thin;
mod transaction;
mod transfer;

use crate::plan::Plan;
use crate::results::Results;
use rig::Rig;

type Topic = (&'static str, fn(&mut Rig));

const TOPICS: [Topic; 7] = [
    ("pool-transfer", transfer::run),
    ("pool-thin", thin::run),
    ("pool-queues", queues::run),
    ("pool-background", background::run),
    ("pool-snapshot", scale::snapshots),
    ("pool-volumes", scale::volumes),
    ("pool-transaction", transaction::run),
];

pub fn run(plan: &Plan, results: &mut Results) {
    for (name, topic) in TOPICS.into_iter().filter(|(name, _)| plan.has(name)) {
        for run in 1..=plan.runs {
            println!("==> {name}, run {run} of {}", plan.runs);
            topic(&mut Rig::boot(plan, name, results));
        }
    }
}
