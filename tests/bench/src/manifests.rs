//! The `manifest-` rows: what a download costs under rules by address and by name, beside what it
//! costs a guest with no manifest in the same boot.

use system_harness::{GATEWAY, Guest, WebServer, Xoar, noise, part, sha256};
use workloads::{Figure, Recorder};

use crate::cost::meter::Meter;
use crate::cost::model::Breakdown;
use crate::hosts::{Emulated, Host, Toolstack, all_domains};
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

        // The free guest is also the resolver.
        let mut free = xoar.guest("free").set("ramdisk='site'").vif("").start();
        free.run(&format!("(site-probe {SERVER} >/dev/null &)")).ok();

        // The rule that allows the download is the last of ten.
        let others = (1..10).map(|host| format!("job: tcp:10.0.1.{host}:80"));
        let rules = Vec::from_iter(others.chain([format!("job: tcp:{SERVER}:80")]));
        let confined = xoar.guest("confined").vif("manifest=job").set(&format!("allow={rules:?}"));
        let mut confined =
            confined.set(&format!("gate='netmask=24,dns={}'", free.address())).start();
        let by_address =
            download.costs([(&mut confined, WebServer::URL), (&mut free, WebServer::URL)]);

        xoar.xoar(&["network-allow", "confined", "--only", "tcp:files.example.org:80"]).ok();
        confined
            .run(&format!(
                "ip route add default via {GATEWAY}; echo nameserver {GATEWAY} >/etc/resolv.conf"
            ))
            .ok();
        let by_name = download.costs([(&mut confined, NAMED), (&mut free, WebServer::URL)]);
        for (row, [cost, baseline]) in
            [("manifest-address", by_address), ("manifest-name", by_name)]
        {
            results.add_cost(Side::Xoar, row, "MiB", cost);
            results.add_cost(Side::Stock, row, "MiB", baseline);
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
    /// Checks the first guest's download, and returns each guest's median. They take turns, since
    /// the size of a batch of packets drifts with the machine's load.
    fn costs(&self, mut guests: [(&mut Guest, &str); 2]) -> [Breakdown; 2] {
        let (guest, url) = &mut guests[0];
        let found = guest.run(&format!("wget -q -O - {url} | sha256sum")).ok();
        assert!(found.starts_with(&self.checksum));
        let mut meter = Meter::new(self.lab, all_domains(self.xoar));
        for _ in 0..self.turns {
            for (index, (guest, url)) in guests.iter_mut().enumerate() {
                meter.await_quiet();
                meter.measuring(true);
                guest.run(&format!("wget -q -O /dev/null {url}")).ok();
                meter.measuring(false);
                let figure = Figure::cost(index.to_string(), 0.0, "");
                meter.record(Figure { work: Some((MIB as f64, "MiB")), ..figure });
            }
        }
        let mut turns = meter.take_turns().into_values();
        [(); 2]
            .map(|()| Breakdown::median(&turns.next().expect("a guest")).expect("a turn").clone())
    }
}
