//! The whole host stands still for longer than Logic's watchdog, as a lab does on a busy machine.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use system_harness::StoreProbe;
use xoar_lab::Lab;

use crate::HOST;

/// Half a second more than the watchdog of `configs/hosts/public-cloud`.
const STALL: Duration = Duration::from_millis(2500);
/// About one in six finds Logic at work.
const MOST_STALLS: usize = 200;

#[test]
fn a_stall_of_the_whole_host_costs_no_request() {
    let qemu = Lab::new(HOST.home()).running().unwrap().expect("a running lab").qemu;
    let qemu = Pid::from_raw(qemu.pid.try_into().unwrap()).unwrap();
    let mut probe = StoreProbe::start(HOST.guest("stalled"));
    let before = HOST.crashes("xenstore-logic");
    probe.begin("flood");
    // QEMU's own `stop` would stop the clock too, and fire no watchdog.
    let fired_twice = (0..MOST_STALLS).any(|_| {
        kill_process(qemu, Signal::STOP).unwrap();
        std::thread::sleep(STALL);
        kill_process(qemu, Signal::CONT).unwrap();
        HOST.crashes("xenstore-logic") >= before + 2
    });
    assert!(fired_twice, "too few stalls found Logic at work");
    probe.run("");
    let log = HOST.xoar(&["service", "logs", "xenstore-state"]).ok();
    assert!(!log.contains("XenStore-Logic failed"), "{log}");
}
