//! The largest guest. Tests run in the order of their names, so this one is the last.

use crate::HOST;

#[test]
fn a_guest_has_several_vcpus_and_more_than_4_gib() {
    let mut guest = HOST.guest("large").set("memory=4352").set("vcpus=2").start();
    assert_eq!(guest.run("nproc").ok(), "2");
    assert_eq!(guest.run("dmesg | grep -c 'MTRRs disabled'").stdout.trim(), "0");
    let kib = guest.run("awk '/^MemTotal/ { print $2 }' /proc/meminfo").ok();
    assert!(kib.parse::<u64>().unwrap() > 4 << 20, "{kib}");
    // Linux takes a file's pages from above 4 GiB first.
    let written = guest.run("head -c 2000000 /dev/urandom | tee /tmp/high | sha256sum").ok();
    for cpu in [1, 2] {
        assert_eq!(guest.run(&format!("taskset {cpu} sha256sum </tmp/high")).ok(), written);
    }
    // The host ends with this program, which spares Xen the scrubbing of all that memory.
    std::mem::forget(guest);
}
