//! A guest's writes through BlkBack, with and without restarts.
//!
//! One host has a BlkBack and an NVMe controller for each variant, and one guest has a disk on
//! each. The variants take turns, and those that are not being measured are held.

use system_harness::{Host, part};
use workloads::Better;
use xen_abi::Class;

use crate::results::Results;
use crate::variants::HostFolder;

const RUNS: usize = 3;
/// A whole number of every variant's periods, near enough.
const SECONDS: f64 = 10.2;
/// Each BlkBack's name and restart policy. Nothing asks for an `event` restart.
const VARIANTS: [(&str, &str); 4] = [
    ("blkback", "event"),
    ("fast-10s", r#"timer, "10s", "mode=fast""#),
    ("fast-1s", r#"timer, "1s", "mode=fast""#),
    ("slow-1s", r#"timer, "1s", "mode=slow""#),
];

pub fn run(results: &mut Results) {
    let host = boot();
    let hold = |name| host.xoar(&["service", "hold", name]).ok();
    let devices = ["xvda", "xvdb", "xvdc", "xvdd"];
    let mut guest = host.guest("writer").set("ramdisk='writer'");
    for ((name, _), device) in VARIANTS.into_iter().zip(devices) {
        host.xoar(&["volume", "create", name, "64M", "--backend", name]).ok();
        guest = guest.disk(&format!("backend={name},vdev={device},target={name}"));
    }
    let mut guest = guest.start();
    for ((name, _), device) in VARIANTS.into_iter().zip(devices) {
        guest.run(&format!("await /dev/{device}")).ok();
        // The emulator's disk file gets its blocks now, and not during a measurement.
        guest.run(&format!("dd if=/dev/zero of=/dev/{device} bs=1M count=64 oflag=direct")).ok();
        hold(name);
    }

    let (mut rates, mut longest) = <([Vec<f64>; 4], [Vec<f64>; 4])>::default();
    for (index, (name, _)) in (0..RUNS).flat_map(|_| VARIANTS.into_iter().enumerate()) {
        host.xoar(&["service", "release", name]).ok();
        let figures = guest.run(&format!("block-writer /dev/{} {SECONDS}", devices[index])).ok();
        let (rate, pause) = figures.split_once(' ').expect("two figures");
        rates[index].push(rate.parse().expect("a rate"));
        longest[index].push(pause.parse().expect("a time"));
        hold(name);
    }

    for (index, (name, _)) in VARIANTS.into_iter().enumerate() {
        let name = if index == 0 { "plain" } else { name };
        results.record(&format!("disk-write-{name}"), "MiB/s", Better::Higher, &rates[index], &[]);
        results.record(&format!("disk-longest-{name}"), "ms", Better::Lower, &longest[index], &[]);
    }
}

fn boot() -> Host {
    let folder = HostFolder::new();
    folder.add_driver("netback", Class::NetBack, "event");
    for (name, policy) in VARIANTS {
        folder.add_driver(name, Class::BlkBack, policy);
    }
    Host::lab(folder.finish(""))
        .through_grub()
        .initrd_volume("writer", &[part("bin/block-writer")])
        .boot()
}
