//! The host's orderly end. Tests run in the order of their names, so this one is the last.

use crate::HOST;

#[test]
fn a_power_off_stops_the_guests_of_every_tenant_first() {
    for tenant in ["a", "b"] {
        let toolstack = HOST.toolstack(&format!("toolstack-{tenant}"));
        toolstack.tiny_guest(&format!("deaf-{tenant}")).create(&[]).ok();
    }
    let request = br#"{"action": "poweroff", "grace_ms": 500}"#;
    let answer = HOST.curl("toolstack-a", Some("toolstack-a"), ("POST", "/v1/host/power"), request);
    assert_eq!(answer.ok(), "null");
    HOST.wait_for_serial("ACPI S5");
    let serial = HOST.serial();
    for tenant in ["a", "b"] {
        let line = format!("(toolstack-{tenant}) destroying deaf-{tenant}");
        assert!(serial.contains(&line), "{serial}");
    }
    assert!(!serial.contains("has not stopped its guests"), "{serial}");
}
