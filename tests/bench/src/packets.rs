//! The `packet-` rows: what a guest's packet to the wire costs with four vCPUs in NetBack and its NIC
//! VM, and so four queues. The `stock` side has one of each.

use system_harness::part;
use workloads::{Figure, Recorder};

use crate::cost::meter::Meter;
use crate::hosts::{Host, Toolstack};
use crate::plan::Plan;
use crate::results::{Results, Side};
use crate::variants::HostFolder;

const FLOWS: u32 = 8;
const EACH: u32 = 2000;
/// Nothing on the lab's network has this address, so no answer comes back.
const SINK: &str = "10.0.2.250";

pub fn run(plan: &Plan, results: &mut Results) {
    for _ in 0..plan.runs {
        measure(Side::Xoar, 4, results);
        measure(Side::Stock, 1, results);
    }
}

fn measure(side: Side, vcpus: usize, results: &mut Results) {
    let files = HostFolder::new();
    files.change_netback(&format!("vcpus = {vcpus}\nmemory = 64"), "event");
    let builder = system_harness::Host::lab(files.finish("")).counting_instructions();
    let Host { mut toolstack, lab, .. } =
        Host::boot_built(builder.initrd_volume("floods", &[part("bin/packet-flood")]));
    let Toolstack::Xoar(xoar) = &toolstack else { unreachable!("it is Xoar in the lab") };
    let guest = xoar.guest(workloads::control::GUEST).set("ramdisk='floods'").set("vcpus=4");
    let mut guest = guest.vif("").start();
    let queues = guest.run("ls -d /sys/class/net/eth0/queues/tx-* | wc -l").ok();
    assert_eq!(queues, vcpus.to_string());
    guest
        .run(&format!("ping -c 1 {}; arp -s {SINK} 02:00:00:00:00:01", system_harness::GATEWAY))
        .ok();

    let mut meter = Meter::new(lab.as_ref().expect("a lab"), toolstack.domains());
    for bytes in [64, 1400] {
        let flood = format!("packet-flood {SINK}:9 {bytes} {EACH}");
        meter.measuring(true);
        guest.run(&format!("(for n in $(seq {FLOWS}); do {flood} & done; wait)")).ok();
        meter.measuring(false);
        let work = Some(((FLOWS * EACH).into(), "packet"));
        meter.record(Figure { work, ..Figure::cost(format!("packet-{bytes}"), 0.0, "") });
    }
    let sent = guest.run("cat /sys/class/net/eth0/statistics/tx_packets").ok();
    let least = 2 * FLOWS * EACH / 100 * 99;
    assert!(sent.parse::<u32>().expect("a count") >= least, "only {sent} were sent");
    for ((row, unit), turns) in meter.take_turns() {
        turns.into_iter().for_each(|cost| results.add_cost(side, &row, unit, cost));
    }
}
