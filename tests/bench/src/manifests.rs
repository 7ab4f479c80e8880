//! The `manifest-` rows: what a download costs under rules by address and by name, beside what it
//! costs a guest with no manifest in the same boot.

use system_harness::{GATEWAY, Guest, WebServer, Xoar, noise, part, sha256};
use workloads::{Figure, Recorder};

use crate::cost::meter::Meter;
use crate::cost::model::Breakdown;
use crate::hosts::{Emulated, Host, Toolstack};
use crate::plan::Plan;
use crate::results::{Results, Side};

/// Each connection is reported to the log once, which is no part of a rate.
const MIB: usize = 64;
/// The address in [`WebServer::URL`].
const SERVER: &str = "10.0.2.2";
const NAMED: &str = "http://files.example.org/file";

pub fn run(plan: &Plan, results: &mut Results) {
    for _ in 0..plan.runs {
        let builder = system_harness::Host::lab("tests/hosts/guests").counting_instructions();
        let Host { toolstack: Toolstack::Xoar(xoar), lab: Some(lab), .. } =
            &Host::boot_built(builder.initrd_volume("site", &[part("bin/site-probe")]))
        else {
            unreachable!("it is Xoar in the lab");
        };
        let body = noise(MIB << 20, 1);
        let download = Download { xoar, lab, checksum: sha256(&body), turns: plan.cost_turns };
        let _server = WebServer::new(xoar, body);

        // The free guest is then the resolver, and is paused once the Gate has its answer.
        let mut free = xoar.guest("free").set("ramdisk='site'").vif("").start();
        let baseline = download.cost(&mut free, WebServer::URL, || ());
        free.run(&format!("(site-probe {SERVER} >/dev/null &)")).ok();
        let set_free = |action| _ = xoar.xoar(&[action, "free"]).ok();

        // The rule that allows the download is the last of ten.
        let others = (1..10).map(|host| format!("job: tcp:10.0.1.{host}:80"));
        let rules = Vec::from_iter(others.chain([format!("job: tcp:{SERVER}:80")]));
        let confined = xoar.guest("confined").vif("manifest=job").set(&format!("allow={rules:?}"));
        let mut confined =
            confined.set(&format!("gate='netmask=24,dns={}'", free.address())).start();
        let by_address = download.cost(&mut confined, WebServer::URL, || set_free("pause"));

        set_free("unpause");
        xoar.xoar(&["network-allow", "confined", "--only", "tcp:files.example.org:80"]).ok();
        confined
            .run(&format!(
                "ip route add default via {GATEWAY}; echo nameserver {GATEWAY} >/etc/resolv.conf"
            ))
            .ok();
        let by_name = download.cost(&mut confined, NAMED, || set_free("pause"));
        for (row, cost) in [("manifest-address", by_address), ("manifest-name", by_name)] {
            results.add_cost(Side::Xoar, row, "MiB", cost);
            results.add_cost(Side::Stock, row, "MiB", baseline.clone());
        }
    }
}

struct Download<'a> {
    xoar: &'a Xoar,
    lab: &'a Emulated,
    checksum: String,
    turns: usize,
}

impl Download<'_> {
    /// Checks one download, calls `then`, lets another pass, and returns the median of the next.
    fn cost(&self, guest: &mut Guest, url: &str, then: impl FnOnce()) -> Breakdown {
        assert!(
            guest.run(&format!("wget -q -O - {url} | sha256sum")).ok().starts_with(&self.checksum)
        );
        then();
        let graph = self.xoar.json(&["graph"]);
        let domain = |node: &serde_json::Value| {
            Some((node["domid"].as_u64()? as u16, node["name"].as_str()?.into()))
        };
        let domains = graph["nodes"].as_array().expect("an array").iter().filter_map(domain);
        let mut meter = Meter::new(self.lab, domains.collect());
        // The Toolstack is still busy with the commands before this.
        let fetch = format!("wget -q -O /dev/null {url}");
        guest.run(&fetch).ok();
        for _ in 0..self.turns {
            meter.measuring(true);
            guest.run(&fetch).ok();
            meter.measuring(false);
            meter.record(Figure { work: Some((MIB as f64, "MiB")), ..Figure::cost(url, 0.0, "") });
        }
        let turns = meter.take_turns().into_values().next().expect("a turn");
        Breakdown::median(&turns).expect("a turn").clone()
    }
}
