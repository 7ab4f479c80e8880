//! Constraint groups, on the two NetBacks that have the bridge `common` and serve both tenants.

use system_harness::{Output, soak};

use crate::{HOST, Tenant};

fn create(tenant: &Tenant, name: &str, vif: &str) -> Output {
    tenant.tiny_guest(name).vif(&format!("bridge=common,{vif}")).create(&["-q", "-p"])
}

fn backend(tenant: &Tenant, guest: &str) -> String {
    tenant.json(&["network-list", guest])[0]["backend"].as_str().unwrap().to_owned()
}

#[test]
fn each_group_gets_its_own_backend_until_none_is_free() {
    let (a, b) = Tenant::both();
    create(&a, "sky", "constraint_group=blue").ok();
    create(&b, "rose", "constraint_group=red").ok();
    create(&b, "sea", "constraint_group=blue").ok();
    assert_ne!(backend(&a, "sky"), backend(&b, "rose"));
    assert_eq!(backend(&a, "sky"), backend(&b, "sea"));

    for vif in ["constraint_group=green", "mac=00:16:3e:00:00:01"] {
        let message = create(&a, "third", vif).fails();
        let needed = ["netback-x", "netback-y", "needs a NetBack with bridge common"];
        assert!(needed.iter().all(|words| message.contains(words)), "{message}");
        assert!(!message.contains("rose") && !message.contains("sea"), "{message}");
    }
    assert_eq!(a.guest_names(), ["sky"]);

    // Hot-plug is held to the same rule, also where the guest has that link already.
    let (blue, red) = (backend(&a, "sky"), backend(&b, "rose"));
    for (backend, group) in [(&red, "blue"), (&blue, "red")] {
        let line =
            format!("network-attach --no-wait sky backend={backend} constraint_group={group}");
        let message = a.run(&line).fails();
        assert!(message.contains(backend) && !message.contains("rose"), "{message}");
    }
    b.run("network-attach --no-wait rose bridge=common constraint_group=red").ok();
    assert_eq!(b.json(&["network-list", "rose"])[1]["backend"], *red);
}

#[test]
fn disks_are_held_to_their_groups_too() {
    let (a, _) = Tenant::both();
    let disk = |group| format!("tiny,raw,xvda,ro,constraint_group={group}");
    a.tiny_guest("sky").disk(&disk("blue")).create(&[]).ok();
    let message = a.tiny_guest("rose").disk(&disk("red")).create(&[]).fails();
    assert!(message.contains("blkback-a serves constraint group `blue`"), "{message}");
    a.tiny_guest("rose").create(&["-p"]).ok();
    assert!(a.xoar(&["block-attach", "rose", &disk("red")]).fails().contains("blkback-a"));
}

#[test]
fn of_two_groups_that_ask_for_one_backend_at_the_same_moment_one_gets_it() {
    for _ in 0..soak(2, 50) {
        let (a, b) = Tenant::both();
        let outcomes = std::thread::scope(|scope| {
            let ask = |(tenant, group)| {
                let vif = format!("backend=netback-x,constraint_group={group}");
                scope.spawn(move || create(tenant, group, &vif))
            };
            [(&a, "blue"), (&b, "red")].map(ask).map(|thread| thread.join().unwrap())
        });
        let losers: Vec<_> = outcomes.iter().filter(|outcome| outcome.status != 0).collect();
        assert!(
            matches!(losers[..], [loser] if loser.stderr.contains("netback-x serves")),
            "{outcomes:?}"
        );
        let (guests, status) =
            ([a.guest_names(), b.guest_names()].concat(), a.service("netback-x"));
        assert_eq!(guests, [status["constraint_group"].as_str().unwrap()]);
        assert_eq!(status["linked_guests"], 1);
    }
}

#[test]
fn a_backend_changes_group_only_after_its_last_link_and_a_rollback_with_an_empty_box() {
    let (a, b) = Tenant::both();
    let on_y = |group| format!("backend=netback-y,constraint_group={group}");
    create(&a, "sky", &on_y("blue")).ok();
    create(&a, "sea", &on_y("blue")).ok();
    let before = a.restarts("netback-y");
    a.run("destroy sky").ok();
    create(&b, "rose", &on_y("red")).fails();
    assert_eq!(a.restarts("netback-y"), before);

    a.run("network-detach sea 0").ok();
    create(&b, "rose", &on_y("red")).ok();
    let status = a.service("netback-y");
    assert_eq!(status["constraint_group"], "red");
    assert_eq!(status["restarts"], before + 1);
    assert_eq!(status["rollbacks"]["last_cause"], "regroup");
}

#[test]
fn a_nic_vm_is_rolled_back_when_its_netback_changes_group() {
    let (_, b) = Tenant::both();
    let create = |name, group| {
        let vif = format!("backend=netback-b,constraint_group={group}");
        b.tiny_guest(name).vif(&vif).create(&["-q", "-p"]).ok()
    };
    create("sky", "blue");
    b.run("destroy sky").ok();
    let before = b.restarts("netback-b-nic");
    create("rose", "red");
    let status = b.service("netback-b-nic");
    assert_eq!(status["restarts"], before + 1);
    assert_eq!(status["rollbacks"]["last_cause"], "regroup");
}

#[test]
fn a_tenant_cannot_join_anothers_group_by_naming_its_tag() {
    let (a, b) = Tenant::both();
    let red = "backend=netback-x,constraint_group=red";
    create(&a, "poppy", red).ok();
    let message = create(&b, "rose", red).fails();
    assert!(message.contains("another Toolstack's group `red`"), "{message}");

    // B's Toolstack takes a backend with no guests for free, so here it is Xen that tells them apart.
    let before = a.restarts("netback-x");
    a.run("destroy poppy").ok();
    create(&b, "rose", red).ok();
    assert_eq!(a.restarts("netback-x"), before + 1);
}

#[test]
fn a_backends_home_outlasts_a_restart_and_not_a_change_of_group() {
    let c = Tenant(HOST.toolstack("toolstack-c"));
    let path = format!("/local/domain/{}/status/loot", c.service("hoarder")["domid"]);
    let loot = || c.xoar(&["store", &path]).ok().matches("secret").count();
    // It serves no device, but the link that is made for one gives it a group.
    let link = |group| {
        let line = format!(
            "network-attach --no-wait --timeout 0.1 bait bridge=trap constraint_group={group}"
        );
        assert!(c.run(&line).fails().contains("did not connect"));
    };
    c.tiny_guest("bait").create(&["-p"]).ok();
    c.run("service restart hoarder").ok();
    link("old");
    assert_eq!(loot(), 2);
    link("new");
    assert_eq!((c.restarts("hoarder"), loot()), (2, 1));
}
