//! Guests from create to their end.

use system_harness::{soak, wait_until};

use crate::kernels::PACKERS;
use crate::traces::Traces;
use crate::{HOST, json, listed, press, serial_number, wait_for_next_run, xoar};

#[test]
fn kernels_of_each_packing_are_created_at_the_same_time_and_leave_nothing() {
    let traces = Traces::now();
    std::thread::scope(|scope| {
        for (name, _) in PACKERS {
            scope.spawn(move || {
                let guest = HOST.tiny_guest(name).set(&format!("kernel='{name}'"));
                guest.vif("bridge=spare").disk("text,raw,xvda,ro").create(&[]).ok();
                press(name, "p");
                HOST.xoar(&["wait", name]).ok();
            });
        }
    });
    traces.assert_unchanged();
}

#[test]
fn a_reboot_keeps_the_devices_and_a_crash_is_preserved_on_request() {
    HOST.tiny_guest("phoenix").vif("bridge=spare").set("on_crash='preserve'").create(&[]).ok();
    let mac = || json("network-list phoenix")[0]["mac"].as_str().unwrap().to_owned();
    let (first_run, first_mac) = (serial_number("phoenix"), mac());
    press("phoenix", "r");
    wait_for_next_run("phoenix", first_run);
    assert_eq!(mac(), first_mac);

    press("phoenix", "c");
    assert_eq!(xoar("wait phoenix").status, 3);
    assert_eq!(listed("phoenix").unwrap()["state"], "crashed");
    xoar("destroy phoenix").ok();
    assert_eq!(listed("phoenix"), None);
}

#[test]
fn one_unpause_undoes_any_number_of_pauses() {
    HOST.tiny_guest("sleeper").create(&["-p"]).ok();
    xoar("pause sleeper").ok();
    assert_eq!(listed("sleeper").unwrap()["state"], "paused");
    xoar("unpause sleeper").ok();
    press("sleeper", "p");
    xoar("wait sleeper").ok();
}

#[test]
fn a_renamed_guest_has_its_new_name_everywhere_and_after_its_reboot() {
    HOST.tiny_guest("larva").create(&[]).ok();
    HOST.tiny_guest("other").create(&["-p"]).ok();
    let (domid, run) = (xoar("domid larva").ok(), serial_number("larva"));
    assert!(xoar("rename larva other").fails().contains("`other` exists"));
    assert!(xoar("rename larva 7").fails().contains("cannot be a guest's name"));
    let mut attached = HOST.guest("larva").connect();
    attached.expect("waiting for a key");
    xoar("rename larva moth").ok();
    assert_eq!(xoar(&format!("domname {domid}")).ok(), "moth");
    assert!(xoar(&format!("store /local/domain/{domid}/name")).ok().ends_with("\"moth\""));
    xoar("domid larva").fails();
    attached.type_line("r");
    wait_for_next_run("moth", run);
    xoar("destroy moth").ok();
    xoar("destroy other").ok();
}

#[test]
fn xenstores_counts_return_to_their_baseline_after_any_number_of_guests() {
    let counts = || {
        let counters = json("store --counters");
        ["clients", "nodes", "watches"].map(|name| counters[name].as_u64().unwrap())
    };
    let live = || {
        HOST.tiny_guest("mayfly").vif("bridge=xenbr0").disk("text,raw,xvda,ro").create(&[]).ok();
        let during = counts();
        xoar("destroy mayfly").ok();
        during
    };
    // The first guest makes directories that stay, and a backend that restarts has no watches.
    let during = live();
    let baseline = (0..5).map(|_| counts()).max_by_key(|counts| counts[2]).unwrap();
    assert!(during[0] > baseline[0] && during[1] > baseline[1], "{during:?} {baseline:?}");
    (0..soak(3, 200)).for_each(|_| _ = live());
    wait_until("the counts to return", || counts() == baseline);
}

#[test]
fn the_output_of_a_guest_that_ends_at_once_is_kept() {
    // Its key is there before it first runs, and nobody reads its console until it is gone.
    HOST.tiny_guest("flash").create(&["-p"]).ok();
    HOST.curl("toolstack", Some("toolstack"), ("POST", "/v1/guests/flash/console"), b"p").ok();
    xoar("unpause flash").ok();
    assert_eq!(xoar("wait flash").ok(), "poweroff");
    assert_eq!(xoar("logs flash").ok(), "waiting for a key");
}

#[test]
fn a_guest_that_keeps_crashing_waits_with_its_output_readable() {
    HOST.tiny_guest("looper").set("on_crash='restart'").create(&[]).ok();
    let uptime_s = || json("info")["uptime_ns"].as_u64().unwrap() / 1_000_000_000;
    assert!(xoar("logs -p looper").fails().contains("no earlier run"));
    let start = uptime_s();
    // The tests of `xoar-guests` check the longer waits that follow.
    for _ in 0..2 {
        let run = serial_number("looper");
        press("looper", "c");
        wait_for_next_run("looper", run);
    }
    assert!(uptime_s() >= start + 5, "the second restart did not wait");
    assert_eq!(xoar("logs -p looper").ok(), "waiting for a key");

    press("looper", "c");
    wait_until("the crash", || listed("looper").is_some_and(|it| it["state"] == "crashed"));
    xoar("destroy looper").ok();
    assert_eq!(listed("looper"), None);
}
