//! Guests from create to their end.

use crate::{HOST, PACKERS, Traces, json, listed, press, serial, wait_for_next_run, xoar};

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
fn of_two_creates_with_one_name_one_succeeds() {
    let create = |file: &str| {
        let config = "name = 'twin'\ntype = 'pvh'\nmemory = 8\nkernel = 'tiny'\n";
        HOST.xoar(&["create", &HOST.file(file, config)]).status
    };
    let statuses = std::thread::scope(|scope| {
        ["one.cfg", "two.cfg"]
            .map(|file| scope.spawn(move || create(file)))
            .map(|t| t.join().unwrap())
    });
    assert_eq!(statuses.iter().filter(|status| **status == 0).count(), 1, "{statuses:?}");
    xoar("destroy twin").ok();
}

#[test]
fn a_reboot_keeps_the_devices_and_a_crash_is_preserved_on_request() {
    HOST.tiny_guest("phoenix").vif("bridge=spare").set("on_crash='preserve'").create(&[]).ok();
    let mac = || json("network-list phoenix")[0]["mac"].as_str().unwrap().to_owned();
    let (first_run, first_mac) = (serial("phoenix"), mac());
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
