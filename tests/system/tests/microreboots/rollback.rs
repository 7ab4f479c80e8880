//! What a rollback undoes and keeps. The subject goes through its attempts once, at boot.
//!
//! These tests read only the serial line, so that the program `intel` runs them too, on VT-x.

use crate::serial;

/// The `name=value` words of the subject's lines on `topic`.
#[track_caller]
fn seen(topic: &str) -> String {
    serial().wait_for("(subject) finished");
    let (log, start) = (serial().read(), format!("(subject) {topic}: "));
    let lines = log.lines().filter_map(|line| Some(line.split_once(&start)?.1));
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
    let pairs = Vec::from_iter(before.split(' ').zip(damaged.split(' ')));
    assert!(pairs.len() >= 9 && pairs.iter().all(|(old, new)| old != new), "{pairs:?}");
    assert_eq!(seen("restored registers"), before);
}

/// Stock Xen switches lazily on most CPUs, where the lab would then test other code than hosts run.
#[test]
fn every_host_switches_the_fpu_eagerly() {
    assert!(!serial().wait_for("Command line:").contains("eager-fpu"));
    assert!(serial().wait_for("Support for HVM VMs:").contains("EAGER_FPU"));
}

#[test]
fn an_interrupt_that_was_pending_is_dropped() {
    assert_eq!(serial().words("interrupts", "raised"), "pending=true");
    assert_eq!(serial().words("interrupts", "after the interrupt"), "cause=self");
    assert_eq!(serial().words("interrupts", "with interrupts on"), "pending=false");
}

/// VT-x refuses to enter a VM that has this shadow and the snapshot's clear interrupt flag.
#[test]
fn a_vm_that_is_stopped_in_the_shadow_of_sti_runs_again() {
    let line = serial().wait_for_any(&["(interrupts) after the shadow", "vmentry failure"]);
    assert!(line.ends_with("after the shadow: cause=crash run=3"), "{line}");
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
    serial().wait_for("(timer) finished");
    let log = serial().read();
    let runs = Vec::from_iter(log.lines().filter(|line| line.contains("(timer) run ")).skip(1));
    assert!(runs.len() >= 5 && runs.iter().all(|run| run.contains("cause=timer")), "{runs:?}");
}

#[test]
fn a_vm_is_told_when_its_timer_is_due() {
    const INTERVAL_NS: u64 = 500_000_000;
    serial().wait_for("(timer) finished");
    let times = |line: &str| {
        let (now, due) =
            line.split_once("(timer) run ")?.1.split_once("now=")?.1.split_once(" due=")?;
        Some((now.parse::<u64>().ok()?, due.parse::<u64>().ok()?))
    };
    let runs = Vec::from_iter(serial().read().lines().filter_map(times));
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
    assert!(serial().wait_for("(lender) before the rollback").ends_with("word=7"));
    assert!(serial().wait_for("(lender) after the rollback").ends_with("word=0"));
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

/// What the VM `constant` finds in that run, and how many pages Xen has set aside for it.
fn found_by_constant(run: u32) -> (String, u32) {
    let words = serial().words("constant", &format!("run {run}"));
    let (found, reserved) = words.split_once(" reserved=").unwrap();
    (found.into(), reserved.parse().unwrap())
}

#[test]
fn zeros_and_constant_pages_have_no_copy_set_aside_and_are_restored() {
    let (found, reserved) = found_by_constant(1);
    assert_eq!(found, "declared=true again=false cause=self zeros=0 constant=0");
    assert!(reserved < 200, "{reserved}");
}

#[test]
fn a_vm_that_writes_many_constant_pages_is_rolled_back_whole() {
    let (found, reserved) = found_by_constant(2);
    assert_eq!(found, "declared=true again=false cause=crash zeros=0 constant=0");
    assert!(!serial().read().contains("(constant) wrote in run 1"));
    // Its next run has the few copies again.
    assert_eq!(found_by_constant(3), (found.replace("crash", "self"), reserved));
}
