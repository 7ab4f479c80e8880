//! The network's workloads while NetBack restarts. The `stock` side is a NetBack that does not.
//!
//! One host has a NetBack and a NIC for each variant, and one guest has a vif on each. The
//! variants take turns, and those that are not being measured are held.

use std::time::Duration;

use system_harness::{GATEWAY, Host};
use workloads::{Bench, Figure, Load, Network, Peer, ab, control};
use xen_abi::Class;

use crate::hosts::xoar_lab;
use crate::plan::Plan;
use crate::results::{Results, Side, folder};
use crate::variants::HostFolder;

/// The API's NetBack, which nothing restarts.
const PLAIN: &str = "netback";
/// The intervals, in seconds, under which Linux is also compiled over NFS.
const BUILDS: [u32; 2] = [10, 5];

struct Variant {
    seconds: u32,
    mode: &'static str,
}

impl Variant {
    /// That of its NetBack and its bridge.
    fn name(&self) -> String {
        format!("{}-{}s", self.mode, self.seconds)
    }

    /// As its rows have it. Fast is the default.
    fn label(&self) -> String {
        format!("{}s{}", self.seconds, if self.mode == "slow" { "-slow" } else { "" })
    }
}

pub fn run(plan: &Plan, results: &mut Results) {
    let intervals = if plan.paper { Vec::from_iter((1..=10).rev()) } else { vec![10, 5, 1] };
    let modes = |seconds| ["fast", "slow"].map(|mode| Variant { seconds, mode });
    let variants = Vec::from_iter(intervals.into_iter().flat_map(modes));
    let host = boot(&variants);
    let service = |action, name: &str| host.xoar(&["service", action, name]).ok();
    variants.iter().for_each(|variant| drop(service("hold", &variant.name())));
    let peer = Peer::start(Network::Lab(host.clone()), &folder().join("www"));
    let mut guest = control::start_guest(&mut host.clone(), &peer.network, plan.sizes());
    for name in variants.iter().map(Variant::name) {
        service("release", &name);
        host.xoar(&["network-attach", control::GUEST, &format!("bridge={name},backend={name}")])
            .ok();
        service("hold", &name);
    }

    // Each NIC's QEMU network numbers its connections by itself, from the same address. So the
    // guest would take some new ones for duplicates of another NIC's old ones, and refuse them.
    guest.run("echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets").ok();
    let (address, prefix) = peer.network.guest();
    let mut used = 0;
    let mut through = |index: usize, backend: &str, build: bool| {
        let change = format!(
            "ip address flush dev eth{used}; ip link set eth{index} up && \
             ip address add {address}/{prefix} dev eth{index}"
        );
        guest.run(&change).ok();
        used = index;
        let mut figures = Vec::<Figure>::new();
        let sizes = plan.sizes();
        let mut bench = Bench { guest: &mut guest, peer: &peer, sizes, recorder: &mut figures };
        if index > 0 {
            service("release", backend);
            // A release starts the timer anew, which NetBack cannot foresee.
            service("restart", backend);
        }
        // A whole number of every variant's periods, near enough.
        let seconds = if plan.paper { 250 } else { 10 };
        bench.wget_for("wget", Duration::from_secs(seconds.into()).mul_f64(1.02));
        let load = if plan.paper { Load::Requests(sizes.requests) } else { Load::Seconds(seconds) };
        let server = bench.start_apache(backend);
        if index > 0 {
            // ab's first request is alone, and QEMU would repeat a lost SYN only after 6 s.
            service("restart", backend);
            bench.guest.run(&format!("ping -q -c 1 -W 60 {GATEWAY}")).ok();
        }
        ab("ab", &server, load, bench.recorder);
        if build {
            bench.build_over_nfs("kernel-build-nfs");
        }
        if index > 0 {
            service("hold", backend);
        }
        figures
    };
    for _ in 0..plan.runs {
        let plain = through(0, PLAIN, true);
        for (index, variant) in (1..).zip(&variants) {
            let build = variant.mode == "fast" && BUILDS.contains(&variant.seconds);
            for figure in through(index, &variant.name(), build) {
                let stock =
                    plain.iter().find(|plain| plain.name == figure.name).expect("a baseline");
                // `ab-longest` becomes `ab-restart-1s-longest`.
                let (row, detail) = figure.name.split_at(if figure.name.starts_with("ab") {
                    2
                } else {
                    figure.name.len()
                });
                let name = format!("{row}-restart-{}{detail}", variant.label());
                results.add(Side::Stock, Figure { name: name.clone(), ..*stock });
                results.add(Side::Xoar, Figure { name, ..figure });
            }
        }
    }
}

fn boot(variants: &[Variant]) -> Host {
    let folder = HostFolder::new();
    folder.add_driver(PLAIN, Class::NetBack, "event");
    let mut bridges = vec![format!("name=xenbr0,backend={PLAIN}")];
    for variant @ Variant { seconds, mode } in variants {
        let name = variant.name();
        folder.add_driver(&name, Class::NetBack, &format!("timer, '{seconds}s', 'mode={mode}'"));
        bridges.push(format!("name={name},backend={name}"));
    }
    xoar_lab(folder.finish(&format!("bridge = {bridges:?}"))).boot()
}
