//! A NetBack and its NIC VM with three vCPUs each.

use system_harness::{Guest, Host, WebServer, noise, sha256, soak};

use crate::events;

const QUEUES: usize = 3;
const FLOWS: usize = 6;

/// Has several flows fetch a URL over and over, and note each copy's checksum.
fn fetch(guest: &mut Guest, url: &str) {
    let flow =
        format!("until [ -e /tmp/stop ]; do wget -q -O - {url} | sha256sum >>/tmp/sums; done");
    let flows = format!("for n in $(seq {FLOWS}); do ({flow}) & done; wait; touch /tmp/ended");
    guest.run(&format!("touch /tmp/sums; (({flows}) &)")).ok();
}

fn advance(guest: &mut Guest) {
    let copies = "$(wc -l </tmp/sums)";
    guest.run(&format!("n=$(({copies} + 2)); until [ {copies} -ge $n ]; do sleep 0.2; done")).ok();
}

fn finish(guest: &mut Guest, checksum: &str) {
    guest.run("touch /tmp/stop; until [ -e /tmp/ended ]; do sleep 0.2; done").ok();
    assert_eq!(guest.run("sort -u /tmp/sums").ok(), format!("{checksum}  -"));
    let faults = "cd /sys/class/net/eth0; echo $(cat carrier_down_count statistics/rx_errors)";
    assert_eq!(guest.run(faults).ok(), "0 0");
    println!("{}: {} copies", guest.name().to_owned(), guest.run("wc -l </tmp/sums").ok());
}

/// The guest with three queues fetches from the wire, and serves a guest that has one.
#[test]
#[ignore = "it needs a second kernel, so `make soak` runs it"]
fn several_vcpus_serve_a_vifs_queues_through_rollbacks() {
    let host = Host::lab("tests/hosts/queues").boot();
    let body = noise(400_003, 3);
    let (checksum, _server) = (sha256(&body), WebServer::new(&host, body));
    let mut wide = host.guest("wide").vif("").set(&format!("vcpus={QUEUES}")).start();
    let mut narrow = host.guest("narrow").vif("").start();
    let url = WebServer::URL;
    wide.run(&format!("mkdir /tmp/www; wget -q -O /tmp/www/file {url}; httpd -h /tmp/www")).ok();
    let before = events(&mut wide, "eth0");
    assert_eq!((before.len(), events(&mut narrow, "eth0").len()), (QUEUES, 1));

    fetch(&mut narrow, &format!("http://{}/file", wide.address()));
    fetch(&mut wide, url);
    for round in 0..soak(6, 50) {
        let service = if round % 3 == 2 { "netback-nic" } else { "netback" };
        host.xoar(&["service", "restart", service]).ok();
        advance(&mut wide);
        advance(&mut narrow);
    }
    finish(&mut wide, &checksum);
    finish(&mut narrow, &checksum);
    let after = events(&mut wide, "eth0");
    assert!(before.iter().zip(&after).all(|(before, after)| *after > before + 20), "{after:?}");
    assert_eq!(["netback", "netback-nic"].map(|service| host.crashes(service)), [0, 0]);
    host.assert_xen_is_well();
}
