//! Xoar against stock Xen. The sides take turns, and each run has a boot of its own.

use workloads::control::{self, Control, GUEST};
use workloads::{Bench, Figure, Load, Peer, Recorder, Sizes};

use crate::counts::Counter;
use crate::hosts::Host;
use crate::plan::Plan;
use crate::results::{Results, Side, folder};
use crate::samples::Profiler;

pub const TOPICS: [&str; 10] = [
    "boot",
    "memory",
    "postmark",
    "wget",
    "ab",
    "kernel-build",
    "xenstore",
    "create",
    "crowd",
    "counts",
];

type Workload = (&'static str, fn(&mut Bench));

const IN_GUEST: [Workload; 5] = [
    ("xenstore", |bench| bench.read_store()),
    ("postmark", |bench| bench.postmark()),
    ("wget", |bench| bench.wget()),
    ("kernel-build", |bench| {
        bench.build_on_disk();
        bench.build_over_nfs("kernel-build-nfs");
    }),
    ("ab", |bench| bench.apache("ab", "netback", Load::Requests(bench.sizes.requests))),
];

pub fn run(plan: &Plan, results: &mut Results) {
    if !TOPICS.iter().any(|topic| plan.has(topic)) {
        return;
    }
    for run in 1..=plan.runs {
        for &side in &plan.sides {
            println!("==> {side:?}, run {run} of {}", plan.runs);
            let host =
                plan.real.as_ref().map_or_else(|| Host::boot(side), |real| Host::real(real, side));
            measure(host, side, plan, plan.has("counts") && run == plan.runs, results);
        }
    }
}

fn measure(host: Host, side: Side, plan: &Plan, count: bool, results: &mut Results) {
    let Host { mut toolstack, network, lab } = host;
    if let Some(lab) = lab.as_ref().filter(|_| plan.has("boot")) {
        results.add(side, Figure::cost("host-boot", lab.boot_seconds, "s"));
    }
    if plan.has("memory") {
        let [own, with_xen] = toolstack.memory();
        results.add(side, Figure::cost("memory", own, "MiB"));
        results.add(side, Figure::cost("memory-with-xen", with_xen, "MiB"));
    }
    // Once for the times or the profile, and perhaps again in its short form for the counts.
    let passes = |results: &mut Results, work: &mut dyn FnMut(&Sizes, &mut dyn Recorder)| {
        match lab.as_ref().filter(|_| plan.sample) {
            Some(lab) => work(plan.sizes(), &mut Profiler::new(&lab.home, &lab.xen, side)),
            None => work(plan.sizes(), &mut results.of(side)),
        }
        if let Some(lab) = lab.as_ref().filter(|_| count) {
            work(&Sizes::SHORT, &mut Counter::new(&lab.home, &lab.probes, results, side));
        }
    };
    let host = toolstack.control();
    if plan.has("create") {
        control::first_create(host, &mut results.of(side));
        passes(results, &mut |sizes, recorder| control::create(host, sizes, recorder));
    }
    let wanted = Vec::from_iter(IN_GUEST.into_iter().filter(|(topic, _)| plan.has(topic)));
    if !wanted.is_empty() {
        let peer = Peer::start(network, &folder().join("www"));
        let mut guest = control::start_guest(host, &peer.network, plan.sizes());
        for (_, workload) in wanted {
            passes(results, &mut |sizes, recorder| {
                workload(&mut Bench { guest: &mut guest, peer: &peer, sizes, recorder });
            });
        }
        guest.run("sync").ok();
        host.destroy(GUEST);
    }
    if plan.has("crowd") && side == Side::Xoar {
        crowd(host, plan.sizes(), results);
    }
}

fn crowd(host: &mut dyn Control, sizes: &Sizes, results: &mut Results) {
    let [first, last] = control::first_and_last(host, sizes);
    results.add(Side::Stock, Figure::cost("create-100th", first, "ms"));
    results.add(Side::Xoar, Figure::cost("create-100th", last, "ms"));
}
