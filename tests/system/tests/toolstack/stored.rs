//! What outlives a reboot of the host. Tests run in the order of their names, so this is late.

use system_harness::{Value, wait_until};

use crate::{HOST, json, listed, xoar};

fn define(name: &str, settings: &str) {
    let config =
        format!("name = '{name}'\r\ntype = 'pvh'\r\nmemory = 8\r\nkernel = 'tiny'\r\n{settings}");
    HOST.xoar(&["define", &HOST.file("stored.cfg", config)]).ok();
}

fn column(list: &Value, key: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

#[test]
fn stored_guests_revocations_and_the_clock_outlive_a_reboot() {
    for (name, order, settings) in
        [("zero", 1, "vif = ['']"), ("broken", 2, "kernel = 'absent'"), ("idle", 3, "")]
    {
        define(name, settings);
        xoar(&format!("autostart {name} --order {order}")).ok();
    }
    xoar("autostart idle --off").ok();
    xoar("rename zero first").ok();
    xoar("bridge add added backend=netback-spare").ok();
    let bridges = json("bridge list");
    HOST.tiny_guest("adopted").vif("bridge=added").create(&[]).ok();
    xoar("autostart adopted").ok();
    let mac = json("network-list adopted")[0]["mac"].clone();
    assert!(xoar("rename adopted idle").fails().contains("a stored guest is called `idle`"));
    HOST.tiny_guest("passing").create(&["-p"]).ok();
    assert!(xoar("rename passing idle").fails().contains("a stored guest is called `idle`"));

    xoar("start first").ok();
    for line in [
        "block-attach --no-wait first text,raw,xvdb,ro",
        "block-attach --no-wait first tiny,raw,xvdc,ro",
        "block-detach first xvdb",
        "network-attach --no-wait first bridge=spare",
    ] {
        xoar(line).ok();
    }
    let devices = || {
        [column(&json("block-list first"), "volume"), column(&json("network-list first"), "mac")]
    };
    let plugged = devices();
    assert_eq!((&plugged[0][..], plugged[1].len()), (&["tiny".into()][..], 2));
    assert!(xoar("autostart nobody").fails().contains("no stored guest `nobody`"));
    assert!(xoar("volume delete toolstack-state").fails().contains("in use"));

    let leaver = HOST.issue("toolstack", "leaver", &[]);
    xoar("credential revoke leaver").ok();
    assert!(xoar("host set-clock 1999-01-01T00:00:00Z").fails().contains("2000 to 2069"));
    xoar("host set-clock 2041-03-04T05:06:00Z").ok();

    xoar("host reboot --grace 0 --wait").ok();
    assert!(json("info")["time"].as_str().unwrap().starts_with("2041-03-04T05:"));
    assert!(leaver.xoar(&["list"]).fails().contains("revoked"));
    wait_until("autostart", || xoar("domid adopted").status == 0);
    assert_eq!(column(&json("list"), "name"), ["first", "adopted"]);
    assert_eq!(json("network-list adopted")[0]["mac"], mac);
    assert_eq!((devices(), &json("bridge list")), (plugged, &bridges));
    let stored = json("list --stored");
    assert_eq!(column(&stored, "name"), ["first", "broken", "idle", "adopted"]);
    assert!(stored[1]["error"].as_str().unwrap().contains("no volume `absent`"), "{stored}");

    // A restart of the Toolstack is no boot, and needs no disk to keep a revoked key out.
    xoar("destroy first").ok();
    xoar("service restart toolstack").ok();
    assert!(leaver.xoar(&["list"]).fails().contains("revoked"));
    assert_eq!(json("bridge list"), bridges);
    assert!(xoar("bridge remove added").fails().contains("a vif is on it"));
    xoar("start idle -p").ok();
    assert_eq!(listed("first"), None);
    xoar("forget idle").ok();
    assert!(listed("idle").is_some() && xoar("start idle").fails().contains("no stored guest"));
}
