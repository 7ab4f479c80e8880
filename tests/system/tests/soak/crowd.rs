//! Many small guests at once, each with a vif and a disk.

use std::time::Instant;

use system_harness::{Host, wait_until};
use xoar_api::{ConsoleChunk, ConsoleQuery, HostInfo, Route};

use crate::api::{Api, small_guest};
use crate::host;

pub fn come_and_go(host: &Host, count: usize) {
    let api = Api::new(host);
    let names = Vec::from_iter((0..count).map(|number| format!("crowd-{number}")));
    for (tens, names) in names.chunks(10).enumerate() {
        let started = Instant::now();
        for name in names {
            api.despite_upsets(|| api.create(&small_guest(name, true, true)), || api.remove(name));
        }
        println!(
            "{} guests: the last ten took {:.1?}; {} KiB free",
            tens * 10 + names.len(),
            started.elapsed(),
            api.read::<HostInfo>(&Route::Host).memory.free_kib
        );
    }
    // Each backend takes all of their devices up again.
    for backend in ["netback", "blkback"] {
        host::insist(host, &["service", "restart", backend]);
    }
    for name in &names {
        let console = Route::ReadConsole(name.clone(), ConsoleQuery::default());
        wait_until(&format!("{name} to run"), || {
            let ConsoleChunk { data, .. } = api.read(&console);
            String::from_utf8_lossy(&data).contains("waiting for a key")
        });
    }
    assert_eq!(api.guests().len(), count);
    names.iter().for_each(|name| api.remove(name));
}
