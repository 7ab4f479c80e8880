//! What a rollback undoes and keeps. The subject goes through its attempts once, at boot.

use system_harness::{soak, wait_for, wait_until};

use crate::HOST;

/// The `name=value` words of the subject's lines on `topic`.
#[track_caller]
fn seen(topic: &str) -> String {
    HOST.wait_for_serial("(subject) finished");
    let (serial, start) = (HOST.serial(), format!("(subject) {topic}: "));
    let lines = serial.lines().filter_map(|line| Some(line.split_once(&start)?.1));
    lines.collect::<Vec<_>>().join(" ")
}

#[test]
fn data_code_page_tables_ports_and_mappings_are_undone() {
    assert_eq!(seen("before memory"), "data=1 code=1 table=1 port=false mapping=0");
    assert_eq!(seen("damaged memory"), "data=2 code=7 table=2 port=true mapping=1");
    assert_eq!(seen("restored memory"), seen("before memory"));
}

#[test]
fn registers_are_undone() {
    let (before, damaged) = (seen("before registers"), seen("damaged registers"));
    let changed = before.split(' ').zip(damaged.split(' ')).filter(|(old, new)| old != new);
    assert_eq!(changed.count(), 6, "{before}\n{damaged}");
    assert_eq!(seen("restored registers"), before);
}

#[test]
fn areas_registered_by_physical_address_are_forgotten() {
    assert_eq!(seen("areas of this run"), "written=[true, true, false]");
    assert_eq!(seen("areas of the last run"), "written=[false, false, false]");
    assert_eq!(seen("areas from before the snapshot"), "written=[false, false, false]");
}

#[test]
fn the_recovery_box_is_kept_and_time_moves_on() {
    assert_eq!(seen("kept"), "marker=0xfeed count=1 cause=self forward=true");
}

#[test]
fn the_recovery_box_cannot_be_executed() {
    assert_eq!(seen("ran from memory"), "result=7");
    assert_eq!(seen("ran from the box"), "");
    assert_eq!(seen("after the box"), "cause=crash");
}

#[test]
fn a_second_snapshot_or_a_later_box_is_refused() {
    assert_eq!(seen("second snapshot"), "result=Err(EEXIST) exempt=false");
}

#[test]
fn the_watchdog_ends_a_spin_with_interrupts_off() {
    assert_eq!(seen("after spinning"), "cause=watchdog");
}

#[test]
fn a_vm_that_finds_work_waiting_starts_its_own_watchdog() {
    assert_eq!(seen("after its own event"), "cause=watchdog");
}

#[test]
fn the_timer_ends_a_spin_with_interrupts_off() {
    wait_until("three rollbacks", || HOST.restarts("timer") >= 3);
    assert_eq!(HOST.service("timer")["rollbacks"]["last_cause"], "timer");
}

#[test]
fn a_vm_is_told_when_its_timer_is_due() {
    const INTERVAL_NS: u64 = 500_000_000;
    wait_until("six rollbacks", || HOST.restarts("timer") >= 6);
    let times = |line: &str| {
        let (now, due) =
            line.split_once("(timer) run ")?.1.split_once("now=")?.1.split_once(" due=")?;
        Some((now.parse::<u64>().ok()?, due.parse::<u64>().ok()?))
    };
    let runs = Vec::from_iter(HOST.serial().lines().filter_map(times));
    assert!(runs.len() > 1, "{runs:?}");
    for (&(_, due), &(now, next_due)) in runs.iter().zip(&runs[1..]) {
        // The next run's timer was set between this one's expiry and that run's look at the clock.
        assert!((due..=now).contains(&(next_due - INTERVAL_NS)), "{runs:?}");
    }
}

#[test]
fn a_peer_reaches_nothing_but_rings_after_the_snapshot() {
    assert_eq!(seen("held page"), "mapped=1 copied=1 snapshot=Err(EBUSY)");
    assert_eq!(seen("granted ring"), "mapped=1 copied=1");
    for page in ["early", "late", "box"] {
        assert_eq!(seen(&format!("granted {page}")), "mapped=0 copied=0", "{page}");
    }
}

#[test]
fn what_a_backend_writes_through_a_raised_read_only_mapping_is_undone() {
    assert!(HOST.wait_for_serial("(lender) before the rollback").ends_with("word=7"));
    assert!(HOST.wait_for_serial("(lender) after the rollback").ends_with("word=0"));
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
fn the_physical_map_is_frozen() {
    assert_eq!(seen("physical map"), "added=false removed=false");
}

#[test]
fn powering_off_is_no_way_out() {
    assert_eq!(seen("after powering off"), "cause=crash");
}

#[test]
fn retained_copies_decay() {
    // The subject writes 64 pages in some runs. Its other copies vary by a few.
    let step = |step| {
        let line = seen(&format!("decay {step}"));
        let (retained, writes) = line.strip_prefix("retained=")?.split_once(" writes=")?;
        Some((retained.parse::<u32>().ok()?, writes == "true"))
    };
    let steps: Vec<_> = (0..).map_while(step).collect();
    assert_eq!(steps.len(), 32);
    let mut decay: u32 = 0;
    for (index, (retained, writes)) in steps.iter().enumerate() {
        assert_eq!(*retained > steps[0].0 + 32, decay > 0, "step {index} of {steps:?}");
        decay = if *writes { (decay + 2).min(8) } else { decay }.saturating_sub(1);
    }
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
