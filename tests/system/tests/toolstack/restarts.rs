//! Guests while the Toolstack and the driver VMs are restarted.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use system_harness::{soak, wait_for, wait_until};

use crate::traces::Traces;
use crate::{HOST, json, listed, press, serial_number, wait_for_next_run, xoar};

fn restart_toolstack() {
    let before = HOST.restarts("toolstack");
    assert_eq!(json("service restart toolstack")["restarts"], before + 1);
    let log = xoar("service logs toolstack").ok();
    assert!(log.matches("toolstack ready").count() > 1, "the log of the last run is gone: {log}");
}

#[test]
fn a_restarted_toolstack_finds_its_guests_and_carries_out_their_actions() {
    for name in ["rebooter", "crasher", "midway"] {
        HOST.tiny_guest(name).vif("bridge=spare").set("on_crash='restart'").create(&[]).ok();
    }
    let (runs, vifs) =
        (["rebooter", "crasher", "midway"].map(serial_number), json("network-list crasher"));
    // With the Builder held, this guest's reboot stops between its two domains.
    xoar("service hold builder").ok();
    press("midway", "r");
    wait_until("the old domain to go", || listed("midway").is_none());

    restart_toolstack();
    assert_eq!(["rebooter", "crasher"].map(serial_number), runs[..2]);
    assert_eq!(json("network-list crasher"), vifs);
    xoar("service release builder").ok();
    press("rebooter", "r");
    press("crasher", "c");
    for (name, run) in ["rebooter", "crasher", "midway"].into_iter().zip(runs) {
        wait_for_next_run(name, run);
        HOST.xoar(&["destroy", name]).ok();
    }
}

#[test]
fn a_restarted_toolstack_undoes_the_creates_that_were_under_way() {
    // One create waits for its held backend, and the other is feeding Linux to the Builder.
    xoar("service hold netback-spare").ok();
    std::thread::scope(|scope| {
        for (name, guest) in [("stuck", HOST.tiny_guest("stuck")), ("half", HOST.guest("half"))] {
            scope.spawn(|| guest.vif("bridge=spare").create(&[]).fails());
            wait_for("the new domain", || listed(name));
        }
        restart_toolstack();
    });
    xoar("service release netback-spare").ok();
    wait_until("the domains to go", || listed("stuck").is_none() && listed("half").is_none());

    assert!(!xoar("store").ok().contains(r#"bridge = "spare""#), "a vif is left");
    for name in ["stuck", "half"] {
        HOST.tiny_guest(name).vif("bridge=spare").create(&[]).ok();
        HOST.xoar(&["destroy", name]).ok();
    }
}

#[test]
fn guests_are_created_hot_plugged_and_destroyed_while_restarts_go_on() {
    /// Ends the restarts also when the test fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    xoar("volume create plugged 1M").ok();
    let (traces, stopped) = (Traces::now(), AtomicBool::new(false));
    let drivers = ["netback", "blkback"];
    let before = drivers.map(|name| HOST.restarts(name));
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            for name in drivers.iter().cycle().take_while(|_| !stopped.load(SeqCst)) {
                // The answer may be lost with NetBack; Xen's counters show what happened.
                let _ = HOST.xoar(&["service", "restart", name]);
                std::thread::sleep(std::time::Duration::from_secs(1));
            }
        });
        let mut guest = HOST.guest("churn").start();
        for round in 0..soak(2, 20) {
            xoar("block-attach churn plugged,raw,xvdb,rw").ok();
            xoar("network-attach churn bridge=xenbr0").ok();
            guest.run("await /dev/xvdb eth0").ok();
            let last = guest.run("head -c 8 /dev/xvdb | tr -d '\\0'").ok();
            assert_eq!(last, if round == 0 { String::new() } else { format!("r{}", round - 1) });
            guest.run(&format!("printf r{round} | dd of=/dev/xvdb conv=fsync")).ok();
            guest.run("ip address add 10.0.2.19/24 dev eth0; ip link set eth0 up").ok();
            guest.run("until ping -c 1 -W 1 10.0.2.15; do :; done").ok();
            xoar("block-detach churn xvdb").ok();
            xoar("network-detach churn 0").ok();
            guest.run("while [ -e /dev/xvdb -o -e /sys/class/net/eth0 ]; do sleep 0.1; done").ok();
            assert_eq!(json("block-list churn"), serde_json::json!([]));

            HOST.tiny_guest("brief")
                .vif("bridge=xenbr0")
                .disk("plugged,raw,xvda,rw")
                .create(&[])
                .ok();
            xoar("destroy brief").ok();
        }
        assert_eq!(HOST.service("blkback")["linked_guests"], 0, "a detach left its link");
        xoar("shutdown -w churn").ok();
    });
    assert!(drivers.iter().zip(before).all(|(name, before)| HOST.restarts(name) > before + 1));
    traces.assert_unchanged();
}
