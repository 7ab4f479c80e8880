//! Updates that the host must refuse, and updates that it must recover from by itself.

use std::fs;

use system_harness::Host;

use crate::site::*;

/// Sends an update that does not come up, and returns its name once the host has fallen back.
#[track_caller]
fn fails(host: &Host, site: &Site, trial: &str, sign: &str, reason: &str) -> String {
    let (before, seen) = (running_image(host), host.serial().len());
    let said = host.xoar(&["host", "update", site.folder(), "--trial", trial]).fails();
    assert!(said.contains(&format!("was given up, and {before} runs")), "{said}");
    assert!(host.serial()[seen..].contains(sign), "the serial line lacks {sign:?}");
    let (name, state) = latest_update(host);
    assert_eq!(state, reason);
    assert!(host.xoar(&["info"]).ok().contains(&format!("{name} {reason}: ")));
    assert_guest_and_volume_are_whole(host);
    name
}

fn refusals(host: &Host, site: &Site) {
    let file = host.file("update", "");
    let make = |site: &Site, credentials: &str| {
        let credentials = host.home().join(credentials);
        let options = ["-o", &file, "--credentials", credentials.to_str().unwrap()];
        host.xoar(&[&["host", "update", site.folder()], &options[..]].concat())
    };
    let send = || host.xoar(&["host", "update", &file]).fails();
    assert!(send().contains("this is no update"));
    assert!(make(site, "elsewhere").fails().contains("has no update.key"));
    make(&site.with("host.cfg", "name = 'rack5'"), "lab/credentials").ok();
    assert!(send().contains("the update is for the host rack5"));

    make(site, "lab/credentials").ok();
    let good = fs::read(&file).unwrap();
    fs::write(&file, [&good[..1000], b"!", &good[1001..]].concat()).unwrap();
    assert!(send().contains("changed or damaged"));
    fs::write(&file, &good[..100_000]).unwrap();
    assert!(send().contains("cut short"));
    assert_eq!(host.json(&["host", "images"]).as_array().unwrap().len(), 1);
    assert!(host.xoar(&["volume", "delete", "host-updates"]).fails().contains("in use"));
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_host_refuses_bad_updates_and_falls_back_from_broken_ones() {
    let (site, lifeless) = (Site::new(), Site::lifeless());
    let host = site.lab().with_audit().boot();
    store_guest_and_volume(&host);
    let medium = running_image(&host);
    refusals(&host, &lifeless);

    let panicking = lifeless.with("host.cfg", "xen_extra = 'xoar-audit-records=1'");
    let panicked = fails(&host, &panicking, "1h", "Panic on CPU", "failed");
    let greedy =
        lifeless.with("builder.cfg", "memory = 2048").with("xenstore-logic.cfg", "memory = 2048");
    fails(&host, &greedy, "1h", "cannot boot: the service VMs", "failed");
    fails(&host, &lifeless, "10s", "nothing has confirmed this image", "failed");
    let astray = "management = ['toolstack=toolstack,bridge=xenbr0,address=10.0.2.99/24']";
    let sign = "is not confirmed, so the host falls back";
    let unreachable = fails(&host, &site.with("host.cfg", astray), "70s", sign, "unconfirmed");

    let expected = [
        format!("update {panicked} received"),
        format!("update {panicked} given up: failed"),
        format!("image {unreachable} on trial"),
        format!("update {unreachable} given up: unconfirmed"),
        format!("image {medium}"),
    ];
    await_records(&host, &expected);
}
