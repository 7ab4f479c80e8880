//! The Toolstack on a booted host: its refusals, its guests' lifecycle, and its service VMs.

mod crowding;
mod hotplug;
mod kernels;
mod lifecycle;
mod observing;
mod refusals;
mod restarts;
mod serial_line;
mod services;
mod stored;
mod traces;
mod vanished_disk;

use system_harness::{Host, Output, Shared, Value, part, wait_for};

static HOST: Shared = Shared::new(|| {
    let mut lab = Host::lab("tests/hosts/toolstack").volume("tiny", part("bin/ending-probe"));
    for (name, content) in kernels::all() {
        let file = lab.file(name, content);
        lab = lab.volume(name, file);
    }
    lab.ext4_volume("mounted", 32).boot()
});

fn xoar(line: &str) -> Output {
    HOST.xoar(&line.split(' ').collect::<Vec<_>>())
}

fn json(line: &str) -> Value {
    HOST.json(&line.split(' ').collect::<Vec<_>>())
}

/// The guest's entry in `xoar list`, if it has one.
fn listed(name: &str) -> Option<Value> {
    json("list").as_array().unwrap().iter().find(|guest| guest["name"] == name).cloned()
}

fn serial_number(name: &str) -> u64 {
    listed(name).unwrap_or_else(|| panic!("no guest {name}"))["serial"].as_u64().unwrap()
}

/// Types a key on the console of a tiny guest, once it is listening.
fn press(name: &str, key: &str) {
    HOST.xoar(&["wait", name, "--for", "waiting for a key"]).ok();
    let route = ("POST", &*format!("/v1/guests/{name}/console"));
    assert_eq!(HOST.curl("toolstack", Some("toolstack"), route, key.as_bytes()).ok(), "null");
}

/// Waits until a later run than `old` of a tiny guest is listening.
fn wait_for_next_run(name: &str, old: u64) {
    wait_for("the guest's next run", || {
        let route = ("GET", &*format!("/v1/guests/{name}/console"));
        let chunk = HOST.curl("toolstack", Some("toolstack"), route, b"").ok();
        let chunk: Value = serde_json::from_str(&chunk).unwrap();
        (chunk["serial"].as_u64() > Some(old) && chunk["data"] != "").then_some(())
    });
}
