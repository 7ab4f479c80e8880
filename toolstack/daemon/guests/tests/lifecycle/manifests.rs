//! A guest's rules, its Gate and its network log.

use xen_abi::sys;
use xoar_api::ChangeRules;

use crate::sim::world::NETBACK;
use crate::sim::{Sim, spec};

const CONFINED: &str = "vif=['manifest=job']; allow=['job: icmp:any']";
/// The SHA-256 of the line `icmp:any`.
const HASH: &str = "344afbc36ef066471262ba4b0b2c4d42e0fbc2614399074a1a90d3aee3aaeefa";

pub fn allow(rule: &str) -> ChangeRules {
    ChangeRules { allow: vec![rule.into()], ..ChangeRules::default() }
}

/// The values of the nodes whose paths end so.
fn nodes(sim: &Sim, end: &str) -> Vec<String> {
    sim.world().nodes().into_iter().filter(|it| it.0.ends_with(end)).map(|it| it.1).collect()
}

#[test]
fn each_set_of_rules_is_recorded_and_reaches_every_frontend_of_its_vifs() {
    let sim = Sim::new();
    let id =
        sim.launch("pc", &format!("type='hvm'; kernel=''; memory=64; {CONFINED}")).unwrap().domid;
    assert_eq!(sim.world().notes, [(id, "vif 0: job".into(), HASH.into())]);
    sim.attach_vif("pc", &spec("manifest=job")).unwrap();
    let changed = sim.change_rules("pc", &allow("in:tcp:any:22")).unwrap();
    assert_eq!(nodes(&sim, "/manifest"), ["icmp:any in:tcp:any:22"; 3]);
    assert_eq!(sim.world().notes.last(), Some(&(id, "vif 1: job".into(), changed.hash)));

    let revoke = ChangeRules { revoke: vec!["in:tcp:any:2".into()], ..allow("any:any") };
    for (error, cause) in [
        (sim.change_rules("pc", &revoke).unwrap_err(), "no rule `in:tcp:any:2`"),
        (sim.change_rules("pc", &allow("tcp:any")).unwrap_err(), "has no port"),
        (sim.change_rules("pc", &allow("tcp:a.test:1")).unwrap_err(), "one Gate"),
        (sim.attach_vif("pc", &spec("")).unwrap_err(), "is not confined"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(sim.manifests("pc").unwrap()[0].rules, changed.rules);
}

#[test]
fn a_gate_comes_with_the_first_name_is_replaced_ever_more_slowly_and_goes_with_its_vif() {
    let sim = Sim::new();
    sim.launch("web", CONFINED).unwrap();
    let gate = |name: &str| sim.world().named(&format!("gate/{name}"));
    assert_eq!(gate("web"), None);
    sim.change_rules("web", &allow("tcp:a.test:443")).unwrap();
    assert_eq!(nodes(&sim, "/gate"), ["icmp:any tcp:a.test:443"]);
    sim.rename("web", "job").unwrap();
    assert_eq!(sim.list().unwrap().len(), 1);

    let mut crashes = 0;
    for _ in 0..100 {
        let live = gate("job").filter(|id| !sim.world().domains[id].is(sys::XOAR_STATE_shutdown));
        if let Some(id) = live {
            sim.world().shut_down(id, sys::SHUTDOWN_crash);
            crashes += 1;
        }
        sim.run_for(1);
    }
    assert!((4..=8).contains(&crashes), "{crashes}");
    sim.detach_vif("job", "0").unwrap();
    assert_eq!(sim.world().guests().count(), 1);
}

#[test]
fn the_log_adds_up_reports_is_bounded_and_outlasts_its_guest() {
    let sim = Sim::new();
    let id = sim.launch("web", CONFINED).unwrap().domid;
    let report = |text: &str| {
        let node = format!("backend/vif/{id}/0/manifest/traffic");
        sim.world().store.peer(NETBACK).write(&node, text).unwrap();
    };
    report("2,refused,out,tcp,192.0.2.1,80 nonsense 1,refused,out,dns,a<b>.test,0");
    assert_eq!(sim.network_log("web").unwrap()[1].peer.as_deref(), Some("a?b?.test"));
    for round in 0..20 {
        report(&String::from_iter(
            (1..50).map(|port| format!("1,refused,in,tcp,::{round},{port} ")),
        ));
        assert!(sim.network_log("web").unwrap().len() <= 500);
    }
    report("3,refused,out,tcp,192.0.2.1,80");
    sim.destroy("web").unwrap();
    let first = sim.network_log("web").unwrap().remove(0);
    assert_eq!((first.port, first.count), (Some(80), 5));
}

#[test]
fn a_gate_that_its_netback_refuses_is_tried_ever_more_slowly() {
    let sim = Sim::new();
    sim.launch("web", "vif=['manifest=job']; allow=['job: tcp:a.test:443']").unwrap();
    let first = sim.world().named("gate/web").unwrap();
    sim.world().taken.insert(NETBACK);
    sim.world().shut_down(first, sys::SHUTDOWN_crash);
    sim.run_for(200);
    sim.world().taken.clear();
    sim.run_for(300);
    let tries = sim.world().named("gate/web").unwrap() - first;
    assert!((4..=12).contains(&tries), "{tries}");
}
