//! The whole host stands still for longer than Logic's watchdog, as a lab does on a busy machine.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use system_harness::{StoreProbe, wait_until};
use xoar_lab::Lab;

use crate::HOST;

/// Half a second more than the watchdog of `configs/hosts/public-cloud`.
const STALL: Duration = Duration::from_millis(2500);

#[test]
fn a_stall_of_the_whole_host_costs_no_request() {
    let qemu = Lab::new(HOST.home()).running().unwrap().expect("a running lab").qemu;
    let qemu = Pid::from_raw(qemu.pid.try_into().unwrap()).unwrap();
    let mut probe = StoreProbe::start(HOST.guest("stalled"));
    let before = HOST.crashes("xenstore-logic");
    probe.begin("flood");
    // Only a stall that finds Logic at work fires its watchdog. QEMU's `stop` would stop the clock.
    wait_until("three watchdogs", || {
        kill_process(qemu, Signal::STOP).unwrap();
        std::thread::sleep(STALL);
        kill_process(qemu, Signal::CONT).unwrap();
        HOST.crashes("xenstore-logic") >= before + 3
    });
    probe.run("");
    let log = HOST.xoar(&["service", "logs", "xenstore-state"]).ok();
    assert!(!log.contains("XenStore-Logic failed"), "{log}");
}
