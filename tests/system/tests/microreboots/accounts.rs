//! What the Toolstack reports of snapshots and rollbacks.

use system_harness::{soak, wait_for, wait_until};

use crate::HOST;

#[test]
fn a_rollback_by_the_timer_is_counted_with_its_cause() {
    wait_until("three rollbacks", || HOST.restarts("timer") >= 3);
    assert_eq!(HOST.service("timer")["rollbacks"]["last_cause"], "timer");
}

#[test]
fn a_vm_that_gave_its_recovery_box_back_gets_no_snapshot() {
    assert!(HOST.wait_for_serial("(hollow) hollow: removed").ends_with("=true"));
    let hollow = wait_for("its snapshot to end", || {
        let vm = HOST.service("hollow");
        (vm["state"] == "crashed" || vm["has_snapshot"] == true).then_some(vm)
    });
    assert_eq!(hollow["has_snapshot"], false);
}

#[test]
fn many_rollbacks_leave_free_memory_unchanged() {
    let batch = || {
        let end = HOST.restarts("churn") + 1001;
        HOST.xoar(&["service", "restart", "churn"]).ok();
        HOST.wait_for_serial(&format!("(churn) resting: restarts={end}"));
    };
    HOST.wait_for_serial("(churn) resting");
    // The first batch makes Xen allocate its tables of ports and mappings.
    batch();
    let mut last = 0;
    let before = wait_for("earlier guests' memory to return", || {
        Some(HOST.free_kib()).filter(|now| std::mem::replace(&mut last, *now) == *now)
    });
    (0..soak(3, 100)).for_each(|_| batch());
    assert_eq!(HOST.free_kib(), before);
    assert_eq!(HOST.crashes("churn"), 0);
}

#[test]
fn a_linux_vms_snapshot_is_far_smaller_than_the_vm() {
    for name in ["netback", "blkback", "toolstack"] {
        let pages = HOST.service(name)["rollbacks"]["reserved_pages"].as_u64().unwrap();
        assert!((256..12 * 256).contains(&pages), "{name} has {pages} pages set aside");
    }
}
