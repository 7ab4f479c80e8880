//! The administrator's commands on the serial line.

use system_harness::{Output, wait_for};

use crate::{HOST, listed, press, xoar};

/// Types a command, and returns what the Toolstack prints up to its verdict.
fn command(line: &str) -> String {
    let start = HOST.serial().len();
    Output::of(&mut HOST.command(&["lab", "serial"]), format!("{line}\r").as_bytes()).ok();
    wait_for(&format!("the answer to `{line}`"), || {
        let answer = HOST.serial().split_off(start);
        let verdicts = [format!("ok: {line}\n"), format!("error: {line}: ")];
        (answer.ends_with('\n') && verdicts.iter().any(|it| answer.contains(it))).then_some(answer)
    })
}

#[test]
fn the_serial_line_works_while_netback_is_down_and_brings_it_back() {
    HOST.tiny_guest("stranded").create(&["-p"]).ok();
    assert!(command("service hold netback").contains("ok: "));
    assert!(xoar("--patience 2 list").fails().contains("cannot reach"));

    assert!(command("info").contains("10.0.2.15/24"));
    assert!(command("list --services").contains("held"));
    assert!(command("list").contains("stranded"));
    assert!(command("destroy stranded").contains("ok: "));
    assert!(command("volume export text -").contains("no such command"));
    assert!(command("service hold console").contains("could not release"));

    assert!(command("service release netback").contains("ok: "));
    assert_eq!(listed("stranded"), None);
}

#[test]
fn neither_a_debug_key_nor_a_crash_shows_a_guests_registers() {
    // On stock Xen, three times Ctrl-A leads to the debug keys, and `d` dumps the registers.
    let keys = b"\x01\x01\x01d\x01\x01\x01\x15";
    Output::of(&mut HOST.command(&["lab", "serial"]), keys).ok();
    assert!(command("info").contains("ok: "));
    assert!(!HOST.serial().contains("Serial input to Xen"));

    let start = HOST.serial().len();
    HOST.tiny_guest("faulty").set("on_reboot='destroy'").create(&[]).ok();
    press("faulty", "t");
    xoar("wait faulty").ok();
    assert!(xoar("dmesg").ok().contains("Triple fault"));
    assert!(!HOST.serial()[start..].contains("RIP:"), "{}", &HOST.serial()[start..]);
}
