//! The host of the `pool-` topics, and how they measure it.

use system_harness::{Guest, Xoar, noise, part};
use workloads::{Figure, Recorder};

use crate::cost::meter::Meter;
use crate::cost::model::Breakdown;
use crate::hosts::{HOST, Host, Toolstack, xoar_lab};
use crate::plan::Plan;
use crate::results::{Results, Side};

pub struct Rig<'a> {
    pub host: Host,
    pub xoar: Xoar,
    pub results: &'a mut Results,
    turns: usize,
}

impl<'a> Rig<'a> {
    pub fn boot(plan: &Plan, topic: &str, results: &'a mut Results) -> Self {
        let folder = if topic == "pool-queues" { super::queues::HOST } else { HOST };
        let programs = ["bin/block-load", "bin/block-flood"].map(part);
        let builder = xoar_lab(folder).initrd_volume("load", &programs);
        super::scale::prepare(topic, builder.home());
        let host = Host::boot_built(builder.counting_instructions());
        let Toolstack::Xoar(xoar) = &host.toolstack else { unreachable!("the lab runs Xoar") };
        Self { xoar: xoar.clone(), host, results, turns: plan.cost_turns }
    }

    #[track_caller]
    pub fn volume(&self, words: &[&str]) {
        self.xoar.xoar(&[&["volume"], words].concat()).ok();
    }

    /// Writes a file that has no zeros and does not compress, and returns its path.
    pub fn file(&self, mib: u32) -> String {
        self.xoar.file(&format!("{mib}.img"), noise((mib as usize) << 20, 1))
    }

    /// Starts a guest that has `block-load`, and the volumes as its disks from `xvda` on.
    pub fn guest(&self, volumes: &[String]) -> Guest {
        let disks =
            volumes.iter().zip('a'..).map(|(name, letter)| format!("{name},raw,xvd{letter},rw"));
        let builder = self.xoar.guest("load").set("ramdisk='load'");
        let mut guest = disks.fold(builder, |guest, disk| guest.disk(&disk)).start();
        for (_, letter) in volumes.iter().zip('a'..) {
            guest.run(&format!("await /dev/xvd{letter}")).ok();
        }
        guest
    }

    pub fn turns(&self) -> usize {
        self.turns
    }

    /// Returns a meter for the service VMs and the guests that run at present.
    pub fn meter(&self) -> Meter {
        let lists = [&["list"][..], &["list", "--services"]].map(|words| self.xoar.json(words));
        let domains = lists.iter().flat_map(|list| list.as_array().expect("an array")).map(|vm| {
            (
                vm["domid"].as_u64().expect("an id") as u16,
                vm["name"].as_str().expect("a name").into(),
            )
        });
        Meter::new(self.host.lab.as_ref().expect("a lab"), domains.collect())
    }

    /// Returns the cost of one of the `units` of `work`, in the median turn. It is told the turn.
    pub fn cost(&self, units: u32, mut work: impl FnMut(usize)) -> Breakdown {
        let mut meter = self.meter();
        for turn in 0..self.turns {
            meter.measuring(true);
            work(turn);
            meter.measuring(false);
            let work = Some((units.into(), "unit"));
            meter.record(Figure { work, ..Figure::cost("work", 0.0, "") });
        }
        median(&mut meter, "work")
    }

    /// Records a cost, and the one that it is compared with.
    pub fn record(&mut self, name: &str, per: &str, [own, other]: [Breakdown; 2]) {
        self.results.add_cost(Side::Xoar, name, per, own);
        self.results.add_cost(Side::Stock, name, per, other);
    }
}

/// Returns the median turn of the work that has that name.
pub fn median(meter: &mut Meter, name: &str) -> Breakdown {
    let turns = meter.take_turns().into_iter().find(|((own, _), _)| own == name).expect("turns").1;
    Breakdown::median(&turns).expect("a turn").clone()
}
