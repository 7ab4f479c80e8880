//! The real NetBack and the real Builder on VT-x. Only `make soak` has the time to boot Linux here.

use system_harness::{SerialLog, Shared};

static SERIAL: Shared<SerialLog> =
    Shared::new(|| crate::run("tests/hosts/intel-linux", &["(toolstack) finished"]));

fn seen(topic: &str) -> String {
    SERIAL.words("toolstack", topic)
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_builder_builds_guests_that_run_on_vt_x() {
    use nanos::abi::sys::{SHUTDOWN_crash, SHUTDOWN_poweroff};

    assert_eq!(seen("sound"), format!("shutdown={SHUTDOWN_poweroff}"));
    assert!(seen("cut").contains("cut short"), "{}", seen("cut"));
    assert_eq!(seen("faulty"), format!("shutdown={SHUTDOWN_crash}"));
    for (count, guest) in (1..).zip(["sound", "cut", "faulty"]) {
        let builder = seen(&format!("builder after {guest}"));
        assert_eq!(builder, format!("rollbacks={count} cause=self"));
    }
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_linux_vm_serves_again_after_each_rollback_on_vt_x() {
    for (life, cause) in (1..).zip(["request", "request", "timer"]) {
        assert_eq!(
            seen(&format!("netback {life}")),
            format!("rollbacks={life} cause={cause} crashes=0 restored=true")
        );
    }
}
