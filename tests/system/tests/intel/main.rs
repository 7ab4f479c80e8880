//! Rollbacks on VT-x, in the Intel lab.

mod lab;
mod linux;
#[path = "../microreboots/rollback.rs"]
mod rollback;

use std::path::Path;

use intel_lab::{Bochs, Disc};
use system_harness::{Host, SerialLog, Shared, part, repository};

const SMALL_HOST: &str = "tests/hosts/intel";
/// The last line of a boot, and the lines with which one fails.
const BOOT_ENDS: [&str; 3] = ["the boot domain has retired", "cannot boot", "Panic on CPU"];

static SERIAL: Shared<SerialLog> = Shared::new(|| {
    run(SMALL_HOST, &["(toolstack) finished", "(timer) finished", "(subject) finished"])
});

fn serial() -> &'static SerialLog {
    &SERIAL
}

fn disc(host: impl AsRef<Path>) -> Disc {
    Disc::of_host(&repository(host), &part(""), &Host::fresh_home()).unwrap()
}

/// Returns once Xen has begun to write to the serial line.
fn start(disc: Disc) -> (Bochs, SerialLog) {
    let mut bochs = Bochs::boot(disc).unwrap();
    let serial = SerialLog(bochs.serial_log());
    system_harness::wait_until("Xen to start", || {
        bochs.check().unwrap();
        !serial.read().is_empty()
    });
    (bochs, serial)
}

/// Runs a host on VT-x with EPT and APICv, until its slowest probes have logged their `last_lines`.
/// Bochs then ends, since it takes a whole core also while the host is idle.
fn run(host: &str, last_lines: &[&str]) -> SerialLog {
    let (_bochs, serial) = start(disc(host));
    let end = serial.wait_for_any(&BOOT_ENDS);
    assert!(end.contains(BOOT_ENDS[0]), "{end}");
    let log = serial.read();
    for feature in [
        "HVM: VMX enabled",
        "HVM: Hardware Assisted Paging (HAP) detected\n",
        "- Extended Page Tables (EPT)",
        "- APIC Register Virtualization",
        "- Virtual Interrupt Delivery",
    ] {
        assert!(log.contains(feature), "no {feature:?} in {}", serial.0.display());
    }
    for line in last_lines {
        serial.wait_for_any(&[line, "Panic on CPU"]);
    }
    serial.assert_xen_is_well();
    serial
}

#[test]
fn avx_registers_that_were_in_use_at_the_snapshot_are_restored() {
    let seen = ["before", "damaged", "restored"].map(|topic| serial().words("avx-early", topic));
    assert_eq!(seen, ["avx=true ymm15=0x600d", "avx=true ymm15=0xbad", "avx=true ymm15=0x600d"]);
}

#[test]
fn avx_that_was_turned_on_after_the_snapshot_is_off_and_empty_again() {
    let seen = ["before", "damaged", "restored"].map(|topic| serial().words("avx-late", topic));
    assert_eq!(seen, ["avx=false ymm15=0x0", "avx=true ymm15=0xbad", "avx=false ymm15=0x0"]);
}

#[test]
fn logic_is_rolled_back_once_for_each_request_on_vt_x() {
    for round in 1..=10 {
        assert_eq!(
            serial().words("toolstack", &format!("round {round}")),
            format!("read={round} rollbacks={} crashes=0", 2 * round)
        );
    }
}
