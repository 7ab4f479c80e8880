//! The `rollback-` rows: a download on the default host while its NetBack is rolled back every second
//! and its NIC VM is not. The `stock` side is the same host with no restarts.

use workloads::{Bench, Figure, Peer, Recorder, Sizes, control};

use crate::cost::meter::Meter;
use crate::hosts::{Host, Toolstack, xoar_lab};
use crate::plan::Plan;
use crate::results::{Results, Side, folder};
use crate::variants::HostFolder;

/// It takes about four seconds of the machine's clock.
const MIB: u32 = 160;
const ROW: &str = "rollback-wget";

/// Keeps the guest's own figures beside the cost.
struct Both(Meter, Vec<Figure>);

impl Recorder for Both {
    fn measuring(&mut self, on: bool) {
        self.0.measuring(on);
    }

    fn record(&mut self, figure: Figure) {
        self.1.push(Figure { name: figure.name.clone(), ..figure });
        self.0.record(figure);
    }
}

pub fn run(plan: &Plan, results: &mut Results) {
    for _ in 0..plan.runs {
        for (side, policy) in [(Side::Xoar, "timer, '1s'"), (Side::Stock, "event")] {
            if plan.sides.contains(&side) {
                measure(side, policy, results);
            }
        }
    }
}

fn measure(side: Side, policy: &str, results: &mut Results) {
    let files = HostFolder::new();
    files.change_netback("", policy);
    let builder = xoar_lab(files.finish("")).counting_instructions();
    let (Host { mut toolstack, network, lab }, sizes) = (Host::boot_built(builder), &Sizes::COST);
    let peer = &Peer::start(network, &folder().join("www"));
    let guest = &mut control::start_guest(toolstack.control(), &peer.network, sizes);
    Bench { guest, peer, sizes, recorder: &mut Vec::new() }.download_with_gaps(ROW, 1);

    let meter = Meter::new(lab.as_ref().expect("a lab"), toolstack.domains());
    let Toolstack::Xoar(xoar) = &toolstack else { unreachable!("it is Xoar in the lab") };
    let restarts = || xoar.service("netback")["restarts"].as_u64().expect("a count");
    let (before, mut both) = (restarts(), Both(meter, Vec::new()));
    Bench { guest, peer, sizes, recorder: &mut both }.download_with_gaps(ROW, MIB);
    let restarts = restarts() - before;
    println!("  {restarts} rollbacks");
    assert_eq!(restarts >= 3, side == Side::Xoar, "NetBack was rolled back {restarts} times");

    let Both(mut meter, figures) = both;
    figures.into_iter().for_each(|figure| results.add(side, figure));
    for cost in meter.take_turns().into_values().flatten() {
        results.add_cost(side, "rollback-wget-cost", "MiB", cost);
    }
}
