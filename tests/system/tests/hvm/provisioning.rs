//! Seeds, clones and edits, with a guest that boots at once. `cloud` runs the real cloud-init.

use system_harness::{Xoar, wait_until};

use crate::HOST;

fn volumes(start: &str) -> Vec<String> {
    let list = HOST.json(&["volume", "list"]);
    let names = list.as_array().unwrap().iter().map(|volume| volume["name"].as_str().unwrap());
    names.filter(|name| name.starts_with(start)).map(String::from).collect()
}

/// Returns all that a client can learn of the guest `cloned`.
fn shown_to(client: &str, xoar: &Xoar) -> String {
    let config =
        HOST.curl("toolstack", Some(client), ("GET", "/v1/guests/cloned/config"), b"").ok();
    let commands = [
        &["--json", "list", "--stored"][..],
        &["--json", "list", "--stored", "cloned"],
        &["store"],
    ];
    config + &commands.map(|command| xoar.xoar(command).ok()).concat()
}

#[test]
fn a_guest_gets_its_clone_once_and_a_seed_that_only_administrators_see() {
    HOST.file("data", "#cloud-config\r\npassword: sesame\r\n");
    let guest = HOST.tiny_guest("cloned").disk("own,raw,xvda,rw,base=sector");
    let guest = guest.set(&format!("user_data={}/data", HOST.home().display()));
    let guest = guest.set("ssh_keys=ssh-rsa AAAA sesame");
    guest.create(&["-p"]).ok();
    let (seeds, uuid) = (volumes("cloud-seed"), HOST.json(&["list", "cloned"])[0]["uuid"].clone());
    assert_eq!((seeds.len(), volumes("own").len()), (1, 1));

    // The guest is stored with the secrets from its seed.
    assert!(HOST.xoar(&["config-update", "cloned", "memory=1"]).fails().contains("out of range"));
    HOST.xoar(&["config-update", "cloned", "memory=12", "disk=['own,,xvda,base=absent']"]).ok();
    let reader = HOST.issue("toolstack", "reader", &["--read-only"]);
    assert_eq!(shown_to("toolstack", &HOST).matches("sesame").count(), 6);
    let shown = shown_to("reader", &reader);
    assert!(shown.contains("(hidden)") && !shown.contains("sesame"), "{shown}");
    reader.xoar(&["volume", "export", &seeds[0], &HOST.file("stolen", "")]).fails();

    // The clone exists, so its base is not looked at again.
    HOST.xoar(&["unpause", "cloned"]).ok();
    HOST.curl("toolstack", Some("toolstack"), ("POST", "/v1/guests/cloned/console"), b"r").ok();
    wait_until("the first seed to go", || !volumes("cloud-seed").contains(&seeds[0]));
    let listed = &HOST.json(&["list", "cloned"])[0];
    assert_eq!((&listed["memory_mib"], &listed["uuid"]), (&12.into(), &uuid));
    HOST.xoar(&["destroy", "cloned"]).ok();
    HOST.xoar(&["forget", "cloned"]).ok();
    assert_eq!((volumes("cloud-seed").len(), volumes("own").len()), (0, 1));

    let failing = guest.set("disk=['fresh,,xvda,base=sector']").set("kernel=absent");
    assert!(failing.create(&[]).fails().contains("no volume `absent`"));
    assert_eq!([volumes("cloud-seed"), volumes("fresh")].concat(), [""; 0]);
}

/// Makes what a create leaves when the Toolstack is restarted in the middle of it.
pub fn leave_a_seed() {
    HOST.xoar(&["volume", "create", &format!("cloud-seed+{}", "0".repeat(24)), "1M"]).ok();
}

pub fn await_seeds(count: usize) {
    wait_until("the leftover seed to go", || volumes("cloud-seed").len() <= count);
    assert_eq!(volumes("cloud-seed").len(), count);
}
