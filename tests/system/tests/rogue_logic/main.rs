//! On a host with two tenants, XenStore-Logic misbehaves whenever a client asks it to
//! (`tests/probes/xenstore`). Whoever asks gains nothing, because State checks each access.

mod stall;

use std::{path::Path, process::Command};

use system_harness::{Host, Shared, StoreProbe, part, repository};

static HOST: Shared = Shared::new(|| {
    Host::lab("tests/hosts/rogue-logic")
        .volume(StoreProbe::VOLUME, part("bin/xenstore-probe"))
        .boot()
});

/// A guest of tenant B, with a NIC and a node `secret`.
fn victim() -> StoreProbe {
    let mut victim =
        StoreProbe::start(HOST.toolstack("toolstack-b").guest("victim").vif("bridge=xenbr0"));
    assert_eq!(victim.run("ask Write secret|classified"), "OK|");
    victim
}

fn attacker() -> StoreProbe {
    StoreProbe::start(HOST.toolstack("toolstack-a").guest("attacker"))
}

#[test]
fn logic_reaches_no_other_clients_nodes_and_cannot_pose_as_one() {
    let (mut victim, mut attacker) = (victim(), attacker());
    let home = format!("local/domain/{}", victim.id);
    // The tricks are real: for the owner of the node, they work.
    assert_eq!(victim.run(&format!("ask Read rogue/read/{home}/secret|")), "classified");
    assert_eq!(victim.run(&format!("ask Read rogue/pose/{}|", victim.id)), "classified");

    for trick in ["read", "list", "write", "remove", "share"] {
        let answer = attacker.run(&format!("ask Read rogue/{trick}/{home}/secret|"));
        assert_eq!(answer, "EACCES", "{trick}");
    }
    for trick in ["pose", "map"] {
        assert_eq!(
            attacker.run(&format!("ask Read rogue/{trick}/{}|", victim.id)),
            "EACCES",
            "{trick}"
        );
    }
    assert_eq!(attacker.run(&format!("ask Read rogue/watch/{home}|")), "OK|");
    assert_eq!(attacker.run("events"), format!("/{home}"));
    assert_eq!(victim.run("ask Write news|1"), "OK|");
    assert_eq!(attacker.run("events"), "");
    assert_eq!(victim.run("ask Read secret|"), "classified");
}

#[test]
fn logic_keeps_no_secret_for_the_next_request() {
    let mut attacker = attacker();
    assert_eq!(attacker.run("ask Read rogue/keep/4242|"), "4242 4242");
    assert_eq!(attacker.run("ask Read rogue/recall/|"), "0 0");
}

#[test]
fn a_logic_that_hangs_crashes_or_babbles_costs_one_request() {
    let mut victim = victim();
    for (trick, stopped_by_xen) in [("hang", 1), ("crash", 1), ("babble", 0)] {
        let (mut attacker, before) = (attacker(), HOST.crashes("xenstore-logic"));
        assert_eq!(attacker.run(&format!("ask Read rogue/{trick}/|")), "EIO");
        assert_eq!(victim.run("ask Read secret|"), "classified");
        assert!(HOST.crashes("xenstore-logic") >= before + stopped_by_xen, "{trick}");
        HOST.wait_for_serial(&format!("attacker (domain {}): XenStore-Logic failed", attacker.id));
        if trick == "hang" {
            // A second answer to the lost request would be taken for this one's.
            assert_eq!(attacker.run("ask Read name|"), "attacker");
        }
    }
}

/// The rogue Logic turns a Toolstack's read into any request, past all of that Toolstack's checks.
#[test]
fn a_toolstack_reaches_nothing_of_the_other_tenant() {
    let (mut victim, own) = (victim(), attacker());
    let (a, b) = (HOST.toolstack("toolstack-a"), HOST.toolstack("toolstack-b"));
    let secret = format!("/local/domain/{}/secret", victim.id);
    let backend = format!("/local/domain/{}/backend/vif", b.service("netback-b")["domid"]);
    let mac = format!("{backend}/{}/0/mac", victim.id);
    let nodes = || [&secret, &mac].map(|path| b.xoar(&["store", path]).ok());
    let before = nodes();
    assert!(before[0].contains("classified"));

    for path in [&secret, &mac] {
        a.xoar(&["store", path]).fails();
        for trick in ["read", "list", "write", "remove", "share"] {
            a.xoar(&["store", &format!("/rogue/{trick}{path}")]).fails();
        }
    }
    let plug = format!("/rogue/write{backend}/{}/0/state", own.id);
    assert!(a.xoar(&["store", &plug]).fails().contains("EACCES"));
    let all = a.xoar(&["store"]).ok();
    assert!(all.contains("attacker") && !all.contains("victim"), "{all}");
    assert_eq!(nodes(), before);

    b.xoar(&["store", &format!("/rogue/write{secret}")]).ok();
    assert_eq!(victim.run("ask Read secret|"), "defaced", "the trick works for the owner");
}

#[test]
fn the_shipped_image_has_no_rogue_logic() {
    let holds = |file: &Path, text| {
        Command::new("grep").args(["--quiet", text]).arg(file).status().unwrap().success()
    };
    let image = repository("out/xoar.iso");
    assert!(holds(&image, "map its mailbox"), "Logic is not to be seen in the image; run `make`");
    assert!(holds(&part("bin/rogue-logic"), "defaced"));
    assert!(!holds(&image, "defaced"));
}
