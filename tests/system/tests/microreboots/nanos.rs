//! nanOS programs as guests: the example, and what its page tables forbid.

use crate::{HOST, unikernel};

/// Runs the probe until it ends, and returns the last line on its console.
fn provoke(fault: &str) -> String {
    let guest = unikernel(fault, "probe").extra(&format!("role=fault fault={fault}"));
    let guest = guest.set("on_crash='preserve'").set("on_poweroff='preserve'");
    guest.create(&[]).ok();
    let mut guest = guest.connect();
    guest.expect("\r\n")
}

#[test]
fn code_and_constants_cannot_be_written() {
    assert_eq!(provoke("none"), "survived");
    for fault in ["write-code", "write-constant"] {
        let line = provoke(fault);
        assert!(line.starts_with("page fault: cannot write to"), "{fault}: {line}");
    }
}

#[test]
fn only_code_can_be_executed() {
    for fault in ["run-constant", "run-data", "run-stack"] {
        let line = provoke(fault);
        assert!(line.starts_with("page fault: cannot execute"), "{fault}: {line}");
    }
}

#[test]
fn a_stack_overflow_hits_the_guard() {
    let line = provoke("overflow-stack");
    assert!(line.starts_with("page fault: stack overflow"), "{line}");
}

#[test]
fn the_example_unikernel_uses_its_store_and_console() {
    HOST.xoar(&["create", "configs/guests/hello.cfg"]).ok();
    let mut guest = HOST.guest("hello").connect();
    guest.expect("Hello from hello, with 2 MiB free");
    guest.type_line("echo me");
    guest.expect("echo me");
    guest.expect("Goodbye.");
}
