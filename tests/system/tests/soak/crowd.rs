//! Many small guests at once, each with a vif and a disk.

use std::time::Instant;

use system_tests::Host;

use crate::host::{self, despite_upsets};

pub fn come_and_go(host: &Host, count: usize) {
    let names = Vec::from_iter((0..count).map(|number| format!("crowd-{number}")));
    for (tens, names) in names.chunks(10).enumerate() {
        let started = Instant::now();
        for name in names {
            let create = || host.tiny_guest(name).vif("").disk("shared,raw,xvda,r").create(&[]);
            despite_upsets(host, create, || host::remove(host, name));
        }
        let free = &host::json(host, &["info"])["memory"]["free_kib"];
        println!(
            "{} guests: the last ten took {:.1?}; {free} KiB free",
            tens * 10 + names.len(),
            started.elapsed()
        );
    }
    // Each backend takes all of their devices up again.
    for backend in ["netback", "blkback"] {
        host::insist(host, &["service", "restart", backend]);
    }
    for name in &names {
        host::insist(host, &["wait", name, "--for", "waiting for a key"]);
    }
    assert_eq!(host::list(host, &["list"]).len(), count);
    names.iter().for_each(|name| host::remove(host, name));
}
