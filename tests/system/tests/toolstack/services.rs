//! `xoar service status`, `restart`, `hold` and `release`.

use std::time::Duration;

use system_harness::{Value, wait_until};

use crate::{HOST, json, xoar};

fn count(status: &Value) -> u64 {
    status["restarts"].as_u64().unwrap()
}

#[test]
fn status_shows_the_policy_and_each_restart_with_its_cause_and_downtime() {
    let before = json("service status builder");
    assert_eq!((&before["policy"], &before["policy_ms"]), (&"event".into(), &300_000.into()));
    xoar("service restart builder").ok();
    let after = json("service status builder");
    assert_eq!(count(&after), count(&before) + 1);
    assert_eq!(after["rollbacks"]["last_cause"], "request");
    let downtime = |status: &Value| status["rollbacks"]["total_downtime_ns"].as_u64().unwrap();
    let last = after["rollbacks"]["last_downtime_ns"].as_u64().unwrap();
    assert!(last > 0 && downtime(&after) == downtime(&before) + last, "{before} {after}");

    let refused = xoar("service restart xenstore-state").fails();
    assert!(refused.contains("restart_policy"), "{refused}");
}

#[test]
fn a_held_vm_is_not_rolled_back_until_it_is_released() {
    let held = json("service hold netback-spare");
    assert_eq!(held["state"], "held");
    assert!(xoar("service restart netback-spare").fails().contains("is held"));
    HOST.wait_for_timers(2 * Duration::from_millis(held["policy_ms"].as_u64().unwrap()));
    let later = json("service status netback-spare");
    assert_eq!((count(&later), &later["cpu_ns"]), (count(&held), &held["cpu_ns"]));

    xoar("service release netback-spare").ok();
    wait_until("Xen's timer", || HOST.restarts("netback-spare") > count(&held));
}

#[test]
fn the_toolstack_is_not_restarted_while_that_would_end_a_hold() {
    // This attaches a volume to the Toolstack itself.
    xoar("list --stored").ok();
    let held = json("service hold blkback");
    let restart = xoar("service restart toolstack");
    let later = json("service status blkback");
    assert_eq!((&later["state"], count(&later)), (&held["state"], count(&held)));
    xoar("service release blkback").ok();
    assert!(restart.fails().contains("blkback is held"));
}

#[test]
fn xenstore_can_be_held_and_released_but_not_what_the_api_needs() {
    assert_eq!(json("service hold xenstore-logic")["state"], "held");
    assert_eq!(json("service status xenstore-logic")["state"], "held");
    xoar("service release xenstore-logic").ok();
    assert!(json("store --counters")["requests"].as_u64() > Some(0));
    for name in ["toolstack", "netback"] {
        assert!(HOST.xoar(&["service", "hold", name]).fails().contains("nothing could release"));
    }
}
