//! What a tenant does to the things that it shares harms only itself.

use system_harness::wait_until;

use crate::{HOST, Tenant};

const SHARED: [&str; 2] = ["netback-a", "blkback-a"];

#[test]
fn a_tenant_that_fills_its_share_of_the_audit_ring_stops_nobody_else() {
    let (a, b) = Tenant::both();
    b.tiny_guest("restless").create(&[]).ok();
    a.run("lab database stop").ok();
    // Each word of the list is one request.
    let path = format!("/v1/guests/restless/{{{}}}", ["pause,unpause"; 40].join(","));
    wait_until("the ring to refuse B", || {
        let answers = HOST.curl("toolstack-b", Some("toolstack-b"), ("POST", &path), b"").ok();
        answers.contains("audit ring is full")
    });
    assert!(b.tiny_guest("more").create(&[]).fails().contains("audit ring is full"));
    a.tiny_guest("more").vif("bridge=xenbr0").create(&[]).ok();
    a.run("service hold toolstack-b").ok();
    a.run("service release toolstack-b").ok();

    a.run("lab database start").ok();
    wait_until("B's records to go", || b.tiny_guest("more").create(&[]).status == 0);
}

#[test]
fn a_tenant_that_rolls_itself_back_restarts_no_shared_backend_and_ends_no_hold() {
    let (a, c) = (HOST.toolstack("toolstack-a"), HOST.toolstack("toolstack-c"));
    // This attaches a volume to the Toolstack itself.
    c.xoar(&["define", &c.file("kept.cfg", "name = 'kept'; kernel = 'tiny'")]).ok();
    let restarts = || SHARED.map(|name| a.restarts(name));
    let (before, own) = (restarts(), a.restarts("toolstack-c"));
    let restart = || c.xoar(&["service", "restart", "toolstack-c"]).ok();
    restart();
    assert_eq!((restarts(), a.restarts("toolstack-c")), (before, own + 1));

    assert!(c.xoar(&["list", "--stored"]).ok().contains("kept"));
    a.xoar(&["service", "hold", "blkback-a"]).ok();
    let while_held = std::thread::scope(|scope| {
        scope.spawn(restart);
        wait_until("the rollback to begin", || {
            let status = a.service("toolstack-c");
            status["state"] == "restarting" || status["restarts"] != own + 1
        });
        let while_held = restarts();
        a.xoar(&["service", "release", "blkback-a"]).ok();
        while_held
    });
    assert_eq!((while_held, restarts()), (before, before));
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_tenant_changes_the_group_of_a_shared_backend_once_a_minute() {
    let c = Tenant(HOST.toolstack("toolstack-c"));
    let uptime_s = || c.json(&["info"])["uptime_ns"].as_u64().unwrap() / 1_000_000_000;
    let visit = |group| {
        c.tiny_guest("flit")
            .vif(&format!("bridge=xenbr0,constraint_group={group}"))
            .create(&[])
            .ok();
        c.run("destroy flit").ok();
    };
    visit("first");
    let start = uptime_s();
    visit("second");
    visit("third");
    assert!(uptime_s() >= start + 60);
}
