//! Xoar against stock Xen. Each run boots every side anew, and they take turns at each workload:
//! a shared machine's speed drifts from one minute to the next.

use std::iter::repeat_n;

use system_harness::Shell;
use workloads::control::{self, GUEST};
use workloads::{Bench, Figure, Load, Network, Peer, Recorder, Sizes};

use crate::counts::Counter;
use crate::hosts::{Clock, Emulated, Host, Toolstack};
use crate::plan::COMPARED;
use crate::plan::Plan;
use crate::results::{Results, Side, folder};
use crate::samples::Profiler;

type Workload = (&'static str, fn(&mut Bench));

const IN_GUEST: [Workload; 6] = [
    ("xenstore", |bench| bench.read_store()),
    ("postmark", |bench| bench.postmark()),
    ("wget", |bench| bench.wget()),
    ("kernel-build", |bench| bench.build_on_disk()),
    ("kernel-build", |bench| bench.build_over_nfs("kernel-build-nfs")),
    ("ab", |bench| bench.apache("ab", "netback", Load::Requests(bench.sizes.requests))),
];

pub fn run(plan: &Plan, results: &mut Results) {
    if !COMPARED.iter().any(|topic| plan.has(topic)) {
        return;
    }
    let mut sides = plan.sides.clone();
    // Real hosts' guests have the same address.
    let together = if plan.real.is_some() { 1 } else { sides.len().max(1) };
    for run in 1..=plan.runs {
        println!("==> run {run} of {}", plan.runs);
        for sides in sides.chunks(together) {
            let count = plan.has("counts") && run == plan.runs;
            let start = |side: &Side| Contender::start(*side, plan, count, results);
            measure(sides.iter().map(start).collect(), plan, results);
        }
        let turn = sides.len().min(1);
        sides.rotate_left(turn);
    }
}

fn measure(mut all: Vec<Contender>, plan: &Plan, results: &mut Results) {
    for Contender { toolstack, meter, .. } in all.iter_mut().filter(|_| plan.has("create")) {
        let host = toolstack.control();
        control::first_create(host, &mut results.of(meter.side));
        meter.passes(plan, results, &mut |sizes, recorder| control::create(host, sizes, recorder));
    }
    let wanted = Vec::from_iter(IN_GUEST.into_iter().filter(|(topic, _)| plan.has(topic)));
    if !wanted.is_empty() {
        let mut guests = Vec::from_iter(all.iter_mut().map(|it| it.start_guest(plan.sizes())));
        for (_, workload) in wanted.into_iter().flat_map(|it| repeat_n(it, plan.turns)) {
            for (Contender { meter, .. }, (peer, guest)) in all.iter().zip(&mut guests) {
                meter.passes(plan, results, &mut |sizes, recorder| {
                    workload(&mut Bench { guest, peer, sizes, recorder });
                });
            }
        }
        for (contender, (_, mut guest)) in all.iter_mut().zip(guests) {
            guest.run("sync").ok();
            contender.toolstack.control().destroy(GUEST);
        }
    }
    all.retain(|it| it.meter.side == Side::Xoar && plan.has("crowd"));
    for xoar in &mut all {
        crowd(xoar, plan, results);
    }
}

/// One side's host during a run.
struct Contender {
    toolstack: Toolstack,
    network: Network,
    meter: Meter,
}

impl Contender {
    fn start(side: Side, plan: &Plan, count: bool, results: &mut Results) -> Self {
        let Host { mut toolstack, network, lab } = plan
            .real
            .as_ref()
            .map_or_else(|| Host::boot(side, Clock::Wall), |real| Host::real(real, side));
        if let Some(lab) = lab.as_ref().filter(|_| plan.has("boot")) {
            results.add(side, Figure::cost("host-boot", lab.boot_seconds, "s"));
        }
        if plan.has("memory") {
            let [own, with_xen] = toolstack.memory();
            results.add(side, Figure::cost("memory", own, "MiB"));
            results.add(side, Figure::cost("memory-with-xen", with_xen, "MiB"));
        }
        // A PV dom0 takes no exits, so its counts would compare with nothing.
        let count = count && side != Side::StockPv;
        Self { toolstack, network, meter: Meter { side, lab, count } }
    }

    fn start_guest(&mut self, sizes: &Sizes) -> (Peer, Shell) {
        let peer = Peer::start(self.network.clone(), &folder().join("www"));
        let guest = control::start_guest(self.toolstack.control(), &peer.network, sizes);
        (peer, guest)
    }
}

/// How a side's workloads are measured.
struct Meter {
    side: Side,
    lab: Option<Emulated>,
    count: bool,
}

impl Meter {
    fn profiler(&self, plan: &Plan) -> Option<Profiler<'_>> {
        let lab = self.lab.as_ref().filter(|_| plan.sample)?;
        Some(Profiler::new(&lab.home, &lab.xen, self.side))
    }

    /// Once for the times or the profile, and perhaps again in its short form for the counts.
    fn passes(
        &self,
        plan: &Plan,
        results: &mut Results,
        work: &mut dyn FnMut(&Sizes, &mut dyn Recorder),
    ) {
        let Self { side, ref lab, count } = *self;
        match self.profiler(plan) {
            Some(mut profiler) => work(plan.sizes(), &mut profiler),
            None => work(plan.sizes(), &mut results.of(side)),
        }
        if let Some(lab) = lab.as_ref().filter(|_| count) {
            work(&Sizes::SHORT, &mut Counter::new(&lab.home, &lab.probes, results, side));
        }
    }
}

fn crowd(Contender { toolstack, meter, .. }: &mut Contender, plan: &Plan, results: &mut Results) {
    let (host, mut figures) = (toolstack.control(), Vec::new());
    match meter.profiler(plan) {
        Some(mut profiler) => control::first_and_last(host, plan.sizes(), &mut profiler),
        None => control::first_and_last(host, plan.sizes(), &mut figures),
    }
    for (side, figure) in [Side::Stock, Side::Xoar].into_iter().zip(figures) {
        results.add(side, Figure { name: "create-100th".into(), ..figure });
    }
}
