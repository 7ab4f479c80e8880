//! The whole host stands still while Logic has a request, as a lab does on a busy machine.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use xoar_lab::Lab;

use crate::{HOST, attacker};

/// Logic's watchdog is 2 s, so each of its periods holds a whole stall.
const RUNNING: Duration = Duration::from_millis(400);
const STALLED: Duration = Duration::from_millis(1500);

/// It takes signals, since QEMU's own `stop` would stop the host's clock too.
fn with_stalls<T>(work: impl FnOnce() -> T) -> T {
    let qemu = Lab::new(HOST.home()).running().unwrap().expect("a running lab").qemu;
    let qemu = Pid::from_raw(qemu.pid.try_into().unwrap()).unwrap();
    thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(RUNNING) == Err(RecvTimeoutError::Timeout) {
                kill_process(qemu, Signal::STOP).unwrap();
                thread::sleep(STALLED);
                kill_process(qemu, Signal::CONT).unwrap();
            }
        });
        work()
    })
}

#[test]
fn a_stall_earns_a_request_one_more_logic() {
    let (mut attacker, before) = (attacker(), HOST.crashes("xenstore-logic"));
    assert_eq!(with_stalls(|| attacker.run("ask Read rogue/hang/|")), "EIO");
    assert!(HOST.crashes("xenstore-logic") >= before + 2, "only one Logic had the request");
}
