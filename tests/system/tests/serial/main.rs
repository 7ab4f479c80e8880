//! Xen and the Console share the serial line.

use system_harness::Host;

/// The rest of a line that was cut could pass for another VM's, or for Xen's.
#[test]
fn no_line_is_cut_by_another() {
    let host = Host::lab("tests/hosts/serial").boot();
    host.wait_for_serial("(by-console) probe done");
    host.wait_for_serial("(by-xen) probe done");
    let serial = host.serial();
    let lines = Vec::from_iter(serial.lines().filter(|line| line.contains("xxx")));
    let is_whole = |line: &str| {
        let text = line.strip_prefix("(by-console) ").or(line.strip_prefix("(by-xen) "));
        text.is_some_and(|text| text.len() == 150 && !text.contains('('))
    };
    assert_eq!(lines.iter().find(|line| !is_whole(line)), None);
    assert_eq!(lines.len(), 4 * 300);
    let turns = lines.windows(2).filter(|pair| pair[0][..5] != pair[1][..5]).count();
    assert!(turns > 2, "the VMs did not log at the same time");
}
