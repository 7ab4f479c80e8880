//! QEMU's debug log, which is on only while something is counted. `tests/bench/qemu.sh` keeps all
//! but a few addresses out of it.

use std::fs;
use std::path::Path;

use xoar_lab::Monitor;

const FILE: &str = "counts.log";

/// `items` are those of QEMU's `-d`.
pub fn start(qemu: &mut Monitor, items: &str) {
    tell(qemu, &format!("logfile {FILE}"));
    tell(qemu, &format!("log {items}"));
}

/// Returns what was logged since the start, in the lab whose state folder is `home`.
pub fn finish(qemu: &mut Monitor, home: &Path) -> String {
    tell(qemu, "log none");
    let file = home.join("lab").join(FILE);
    let log = fs::read_to_string(&file).expect("reading QEMU's log");
    fs::remove_file(file).expect("removing it");
    log
}

fn tell(qemu: &mut Monitor, line: &str) {
    assert_eq!(qemu.command_line(line).expect("QEMU's monitor"), "", "after `{line}`");
}
