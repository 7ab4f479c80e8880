//! Neither tenant reaches the other's guests, backends or volumes, though A has the host's controls.

use serde_json::Value;

use crate::{HOST, Tenant};

/// `intruder` tries everything on a guest of `owner`, whose backends end in `suffix`.
fn assert_out_of_reach(intruder: &Tenant, intruder_name: &str, owner: &Tenant, suffix: &str) {
    // A tenant may still read the console of an earlier guest of its own with the same name.
    let secret = &*format!("secret-{suffix}");
    owner.run("volume create private 1M").ok();
    owner.tiny_guest(secret).vif("bridge=xenbr0").disk("private,raw,xvda,rw").create(&[]).ok();
    owner.xoar(&["wait", secret, "--for", "waiting for a key"]).ok();
    let guest = owner.json(&["list", secret])[0].clone();
    let (domid, serial) = (guest["domid"].to_string(), &guest["serial"]);

    assert!(intruder.guest_names().is_empty());
    assert!(!intruder.run("graph").ok().contains(secret));
    assert!(!intruder.run("metrics").ok().contains(secret));
    for verb in ["list", "pause", "shutdown", "destroy", "console", "block-list", "vcpu-list"] {
        for name in [secret, &domid] {
            let message = intruder.xoar(&[verb, name]).fails();
            assert!(message.contains("no guest"), "{verb} {name}: {message}");
        }
    }
    // By serial number the Toolstack checks nothing, and the Console decides.
    let console = |toolstack: &str| -> Value {
        let route = ("GET", &*format!("/v1/guests/{secret}/console?serial={serial}"));
        serde_json::from_str(&HOST.curl(toolstack, Some(toolstack), route, b"").ok()).unwrap()
    };
    assert_eq!(console(intruder_name)["kind"], "not_found");
    assert_eq!(console(&format!("toolstack-{suffix}"))["serial"], *serial);

    let vif = owner.json(&["network-list", secret])[0]["backend_path"].clone();
    for path in [&format!("/local/domain/{domid}"), vif.as_str().unwrap()] {
        assert!(!owner.xoar(&["store", path]).ok().is_empty());
        intruder.xoar(&["store", path]).fails();
    }

    let create = |setting: String| intruder.tiny_guest("thief").set(&setting).create(&[]).fails();
    let message = create(format!("vif=['backend=netback-{suffix}']"));
    assert!(message.contains("is delegated to"), "{message}");
    let message = create(format!("disk=['backend=blkback-{suffix},vdev=xvda,target=private']"));
    assert!(message.contains("is delegated to"), "{message}");
    assert!(create("disk=['private,raw,xvda,ro']".into()).contains("no volume `private`"));

    assert_eq!(owner.json(&["list", secret])[0]["state"], "blocked");
    owner.xoar(&["destroy", secret]).ok();
    owner.run("volume delete private").ok();
}

#[test]
fn a_cannot_reach_the_guests_and_backends_of_b() {
    let (a, b) = Tenant::both();
    assert_out_of_reach(&a, "toolstack-a", &b, "b");
}

#[test]
fn b_cannot_reach_the_guests_and_backends_of_a() {
    let (a, b) = Tenant::both();
    assert_out_of_reach(&b, "toolstack-b", &a, "a");
}

#[test]
fn only_the_hosts_toolstack_has_the_host_wide_controls() {
    let (a, b) = Tenant::both();
    for line in [
        "dmesg",
        "host power-off",
        "host set-clock",
        "service restart netback-x",
        "service hold builder",
    ] {
        let message = b.run(line).fails();
        assert!(message.contains("only the host's Toolstack"), "{line}: {message}");
    }
    assert!(b.run("service restart netback-a").fails().contains("no service VM"));
    b.run("service restart blkback-b").ok();
    a.run("service restart netback-x").ok();
}
