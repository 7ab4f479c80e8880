//! A guest that abuses its ring or its quotas harms only itself, and is named in the log.

use system_harness::{GATEWAY, StoreProbe};

use crate::HOST;

/// Waits for State's line about `name`, as the administrator reads it.
#[track_caller]
fn assert_logged(name: &str, probe: &StoreProbe, reason: &str) {
    let line = format!("{name} (domain {}): {reason}", probe.id);
    HOST.wait_for_serial(&line);
    assert_eq!(HOST.xoar(&["service", "logs", "xenstore-state"]).ok().matches(&line).count(), 1);
}

/// A guest can be created, can fill a fair part of the store, and can be destroyed.
#[track_caller]
fn assert_others_go_on() {
    let mut bystander = StoreProbe::start(HOST.guest("bystander"));
    assert_eq!(bystander.run("repeat 50 Write data/#|v"), "50");
    assert_eq!(bystander.run("ask Read data/49|"), "v");
}

#[test]
fn others_go_on_while_a_guest_floods() {
    let mut flooder = StoreProbe::start(HOST.guest("flooder"));
    flooder.begin("flood");
    assert_others_go_on();
    let served: u32 = flooder.run("").parse().expect("a count");
    assert!(served > 50, "the flood had only {served} replies");
}

#[test]
fn a_guest_that_never_reads_is_no_longer_heard() {
    let mut deaf = StoreProbe::start(HOST.guest("deaf"));
    deaf.begin("deaf");
    assert_logged("deaf", &deaf, "refused, over its quota \"unread replies\"");
    assert_others_go_on();
}

#[test]
fn a_guest_that_breaks_its_ring_loses_only_its_ring() {
    let broken = [
        ("bad-requests", "corrupt req_prod", "error 2", "its indices are corrupt"),
        ("bad-replies", "corrupt rsp_cons", "error 2", "its indices are corrupt"),
        ("oversized", "oversize", "error 3", "it holds a request of more than 4096 bytes"),
    ];
    let _still_running = broken.map(|(name, command, error, reason)| {
        let mut probe = StoreProbe::start(HOST.guest(name));
        assert_eq!(probe.run(command), error);
        assert_logged(name, &probe, &format!("its ring is ignored from now on: {reason}"));
        probe
    });
    assert_others_go_on();
}

#[test]
fn a_guest_that_fills_its_quotas_is_refused_and_named() {
    let mut hoarder = StoreProbe::start(HOST.guest("hoarder"));
    let value = "x".repeat(2048);
    for (request, errno, quota) in [
        ("Watch w#|t|", "E2BIG", "watches"),
        ("TransactionStart |", "ENOSPC", "transactions"),
        (&format!("Write v|{value}x"), "ENOSPC", "value size"),
        ("Mkdir n#|", "ENOSPC", "nodes"),
        (&format!("Write n#|{value}"), "ENOSPC", "memory"),
    ] {
        let answer = hoarder.run(&format!("repeat 1100 {request}"));
        assert!(answer.ends_with(errno), "{quota}: {answer}");
        assert_logged("hoarder", &hoarder, &format!("refused, over its quota \"{quota}\""));
    }
    assert!(HOST.json(&["store", "--counters"])["refusals/hoarder/watches"].as_u64() > Some(0));
    let metrics = HOST.xoar(&["metrics"]).ok();
    assert!(metrics.contains(r#"quota_refusals_total{name="hoarder",quota="nodes"}"#), "{metrics}");
    assert_others_go_on();
    let home = format!("/local/domain/{}/n0", hoarder.id);
    HOST.xoar(&["store", &home]).ok();
    drop(hoarder);
    HOST.xoar(&["store", &home]).fails();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn linux_gets_its_devices_when_others_have_drained_the_common_pool() {
    // One deep path takes nearly all that a guest may have.
    let (deep, value) = ("a/".repeat(540), "x".repeat(2048));
    let mut hoarders = vec![];
    let mut drained = false;
    while !drained {
        let mut hoarder = StoreProbe::start(HOST.guest(&format!("hoarder-{}", hoarders.len())));
        drained = hoarder.run(&format!("ask Mkdir {deep}a|")) == "ENOSPC";
        assert!(hoarder.run(&format!("repeat 300 Write v#|{value}")).ends_with("ENOSPC"));
        hoarders.push(hoarder);
    }
    assert!(hoarders.len() > 1, "the path is too deep even for the first");
    let guest = HOST.guest("modest").disk("data,raw,xvda,rw").mount("/dev/xvda");
    let mut guest = guest.vif("bridge=xenbr0").start();
    guest.run(&format!("ping -c 1 -W 60 {GATEWAY} && touch /mnt/modest && sync")).ok();
    assert!(!HOST.serial().contains("modest (domain"));
}
