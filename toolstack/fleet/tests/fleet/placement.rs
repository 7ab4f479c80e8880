//! What the real scheduler and `kubectl drain` do with Guests.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;
use xoar_fleet::names::{self, IMAGE_PREFIX};
use xoar_fleet::resources::{Guest, Host, Node};

use crate::rig::{self, HOSTS, host_of, wait_for, wait_until};
use crate::support::plane::{self, object};

fn node_of(guest: &Guest) -> String {
    guest.status.place.clone().unwrap().node
}

#[test]
fn groups_and_namespaces_get_nodes_of_their_own_and_an_image_is_copied_once() {
    let (rig, _controller) = rig::take();
    rig.world()
        .hosts
        .values_mut()
        .for_each(|host| (host.imports, host.volumes) = Default::default());
    let on_beta = |group| json!({"group": group, "nodeSelector": {"rack": "beta"}});
    let names = ["blue/a", "blue/b", "blue/c", "red/a"];
    names.iter().for_each(|name| rig.create(name, on_beta("prod")));
    let nodes = names.map(|name| node_of(&rig.await_running(name)));
    assert!(nodes[0] == nodes[1] && nodes[1] == nodes[2] && nodes[2] != nodes[3], "{nodes:?}");
    assert!(nodes.iter().all(|node| node.starts_with("beta.")));
    // One download has served both BlkBacks, and each has got the disk and the kernel once.
    assert_eq!((rig.world().host("beta").imports, rig.downloads.load(SeqCst)), (4, 1));
    let table = rig.kubectl("get guests --namespace red");
    let words = Vec::from_iter(table.split_whitespace());
    assert_eq!(
        [&words[..4], &words[6..10]],
        [["NAME", "STATE", "HOST", "ADDRESS"], ["a", "Running", "beta", "192.0.2.7"]]
    );

    rig.create("blue/third", on_beta("test"));
    assert!(rig.await_reason("blue/third", "Unschedulable").1.contains("anti-affinity"));
    wait_until("the event", || {
        rig.kubectl("events --namespace blue --for guest/third").contains("anti-affinity")
    });
    rig.delete("red/a");
    assert_eq!(node_of(&rig.await_running("blue/third")), nodes[3]);
    rig.clear();
}

#[test]
fn a_group_fills_its_nodes_and_only_the_first_room_on_each_has_an_affinity_to_pods() {
    let (rig, _controller) = rig::take();
    // A Node holds three of these.
    let names = Vec::from_iter((0..7).map(|number| format!("blue/web-{number}")));
    names.iter().for_each(|name| rig.create(name, json!({"group": "prod", "memory": "1Gi"})));
    let nodes = BTreeSet::from_iter(names.iter().map(|name| node_of(&rig.await_running(name))));
    let pods = rig.list::<k8s_openapi::api::core::v1::Pod>();
    let affinities = pods.into_iter().filter_map(|it| it.spec?.affinity);
    let costly =
        affinities.filter(|it| it.pod_affinity.is_some() || it.pod_anti_affinity.is_some());
    assert_eq!((nodes.len(), costly.count()), (3, 3));
    rig.clear();
}

#[test]
fn a_room_that_is_bound_beside_another_groups_is_given_up() {
    let (rig, _controller) = rig::take();
    rig.create("blue/a", json!({"group": "prod"}));
    let node = node_of(&rig.await_running("blue/a"));
    // The scheduler sees this if the Node passes to another group just after a room has named it.
    let spec = json!({"nodeName": node, "containers": [{"name": "guest", "image": "none"}]});
    let mut other = object("Pod", "xoar-system/other", spec);
    other["metadata"]["labels"] = json!({names::GUEST: "other", names::GROUP: "other"});
    rig.plane.apply([other]);
    rig.create("blue/b", json!({"group": "prod"}));
    assert_ne!(node_of(&rig.await_running("blue/b")), node);
    rig.kubectl("delete pod other --namespace xoar-system --force");
    rig.clear();
}

#[test]
fn a_guest_that_is_wrong_or_too_large_says_why_and_blocks_no_other() {
    let (rig, _controller) = rig::take();
    let (mut forged, _) = plane::serve(b"not what was meant");
    forged["sha256"] = "0".repeat(64).into();
    let packed = plane::serve(b"\x1f\x8b\x08 and so on").0;
    rig.plane.apply([object("Image", "forged", forged), object("Image", "packed", packed)]);
    for (spec, cause) in [
        (json!({"memory": "lots"}), "spec.memory"),
        (json!({"memory": 512}), "spec.memory"),
        (json!({"vcpus": 0}), "spec.vcpus"),
        (json!({"bridges": ["xenbr0,permit=router"]}), "spec.bridges[0]"),
    ] {
        assert!(
            rig.try_create("blue/refused", spec).unwrap_err().to_string().contains(cause),
            "{cause}"
        );
    }
    let long = "x".repeat(50);
    let cases = [
        ("memory", json!({"memory": "64Gi"}), "Unschedulable", "Insufficient memory"),
        ("disk", json!({"dataDisks": ["2Ti"]}), "Unschedulable", "Insufficient ephemeral-storage"),
        ("selector", json!({"nodeSelector": {"rack": "none"}}), "Unschedulable", "selector"),
        ("label", json!({"nodeSelector": {"no label": ""}}), "PodRefused", "no label"),
        ("image", json!({"image": "nothing"}), "NoImage", "there is no Image nothing"),
        ("forged", json!({"image": "forged"}), "BadImage", "its SHA-256 is "),
        ("packed", json!({"image": "packed"}), "BadImage", "packed with gzip"),
        ("huge", json!({"memory": "2Ti"}), "BadSpec", "memory"),
        ("key", json!({"sshKeys": ["no key\n"]}), "BadSpec", "SSH key"),
        ("bridge", json!({"bridges": ["xenbr0"]}), "BridgeNotAllowed", "does not list xenbr0"),
        ("boot", json!({"cmdline": "unbootable"}), "CannotStart", "cannot run on this CPU"),
        (&long, json!({}), "BadSpec", "54 characters"),
    ];
    cases.iter().for_each(|(name, spec, ..)| rig.create(&format!("blue/{name}"), spec.clone()));
    rig.create("blue/good", json!({}));
    rig.await_running("blue/good");
    for (name, _, reason, cause) in cases {
        let (_, message) = rig.await_reason(&format!("blue/{name}"), reason);
        assert!(message.contains(cause), "{name}: {message}");
    }
    let refusal = rig.patch("blue/good", json!({"spec": {"group": "other"}})).unwrap_err();
    assert!(refusal.to_string().contains("can change"), "{refusal}");

    rig.patch("blue/selector", json!({"spec": {"nodeSelector": null}})).unwrap();
    rig.kubectl("annotate namespace blue fleet.xoar/bridges=storage,xenbr0");
    ["blue/selector", "blue/bridge"].iter().for_each(|name| drop(rig.await_running(name)));
    rig.clear();
}

#[test]
fn kubectl_drain_empties_a_host_whose_tenants_quota_is_full_and_stops_no_guest() {
    let (rig, _controller) = rig::take();
    let quota = object(
        "ResourceQuota",
        "small/memory",
        json!({"hard": {"requests.memory": "512Mi", "requests.cpu": "1"}}),
    );
    rig.plane.apply([object("Namespace", "small", json!({})), quota]);
    let names = ["small/a", "small/b", "red/c"];
    for (name, group) in names.iter().zip(["x", "x", "y"]) {
        rig.create(name, json!({"group": group, "nodeSelector": {"rack": "alpha"}}));
    }
    let before = names.map(|name| rig.only_copy(&rig.await_running(name)));
    rig.create("small/over", json!({}));
    wait_until("the quota", || {
        rig.await_reason("small/over", "OverQuota").1.contains("exceeded quota")
    });

    std::thread::scope(|scope| {
        let plane = &rig.plane;
        let drain = scope.spawn(|| {
            plane.kubectl("drain --selector fleet.xoar/host=alpha --timeout 120s", &json!(null))
        });
        // A drain takes one Node after the other. A guest that cannot go anywhere runs on.
        let waits = |it: &Guest| it.status.conditions[0].reason == "NoRoomToMove";
        wait_until("a guest to have nowhere to go", || rig.list::<Guest>().iter().any(waits));
        rig.world().hosts.values_mut().for_each(|host| host.refuses_guests = true);
        names.iter().for_each(|name| {
            drop(rig.patch(name, json!({"spec": {"nodeSelector": null}})).unwrap())
        });
        let is_refused =
            |it: &Guest| it.status.conditions[0].message.contains("cannot run on this CPU");
        wait_until("a host to refuse a guest", || rig.list::<Guest>().iter().any(is_refused));
        assert!(!drain.is_finished());
        rig.world().host("gamma").refuses_guests = false;
        drain.join().unwrap().unwrap();
    });
    assert!(rig.world().host("alpha").vms.is_empty());
    assert_eq!(names.map(|name| rig.only_copy(&rig.await_running(name))), before);
    assert_eq!(
        BTreeSet::from_iter(names.map(|it| host_of(&rig.await_running(it)))),
        ["gamma".to_owned()].into()
    );
    rig.await_reason("small/over", "OverQuota");

    rig.world().hosts.values_mut().for_each(|host| host.refuses_guests = false);
    rig.kubectl("uncordon --selector fleet.xoar/host=alpha");
    rig.delete("small/a");
    rig.await_running("small/over");
    rig.clear();
}

#[test]
fn a_host_joins_once_with_an_operators_certificate_and_leaves_once_it_is_empty() {
    let (rig, _controller) = rig::take();
    let says = |name: &str, words: &str| {
        let is_it = |it: &Host| {
            it.metadata.name.as_deref() == Some(name) && it.status.message.contains(words)
        };
        wait_until(words, || rig.list::<Host>().iter().any(is_it));
    };
    rig.simulated.add("delta", 1, 4 << 10);
    rig.world().host("delta").is_admin = true;
    let twin = object("Host", "twin", json!({"address": "alpha:443", "secret": "simulated"}));
    let keyless = object("Host", "keyless", json!({"address": "delta:443", "secret": "lost"}));
    let spare = object("Image", "spare", plane::serve(b"another disk").0);
    rig.plane.apply([plane::host("delta"), twin, keyless, spare]);
    says("delta", "its certificate is for administrators");
    says("twin", "the Host alpha is alpha already");
    says("keyless", "there is no Secret xoar-system/lost");

    rig.world().host("delta").is_admin = false;
    rig.create("blue/web", json!({"image": "spare", "nodeSelector": {"fleet.xoar/host": "delta"}}));
    let identity = rig.only_copy(&rig.await_running("blue/web"));
    rig.kubectl("delete --wait=false host/delta host/twin host/keyless image/spare");
    wait_for("the cordon", || rig.list::<Node>().into_iter().find(|it| it.spec.unschedulable));
    assert_eq!(rig.only_copy(&rig.await_running("blue/web")), identity);
    rig.patch(
        "blue/web",
        json!({"spec": {"nodeSelector": {"fleet.xoar/host": null, "rack": "beta"}}}),
    )
    .unwrap();
    rig.evict(&rig.await_running("blue/web"));
    wait_until("the Host and its Node to go", || {
        (rig.list::<Host>().len(), rig.list::<Node>().len()) == (HOSTS.len(), 2 * HOSTS.len())
    });
    assert_eq!(rig.only_copy(&rig.await_running("blue/web")), identity);
    rig.world().hosts.remove("delta");
    rig.clear();

    let unused = ("blkback-1".to_owned(), format!("{IMAGE_PREFIX}unused"));
    rig.world().host("beta").volumes.insert(unused.clone(), (1, 1));
    wait_until("an unused image to go", || !rig.world().host("beta").volumes.contains_key(&unused));
}
