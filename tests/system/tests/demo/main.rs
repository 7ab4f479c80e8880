//! `make demo`, from the boot to the power-off.

use std::process::Command;

use system_harness::{Host, processes_in, repository, sha256, wait_until};

#[test]
fn the_demo_downloads_through_restarts_and_leaves_nothing_running() {
    let work = Host::fresh_home().join("demo");
    // Each of the script's waits has its own deadline.
    let demo = Command::new(repository("scripts/demo.sh")).arg(&work).output().unwrap();
    let (shown, steps) =
        (String::from_utf8_lossy(&demo.stdout), String::from_utf8_lossy(&demo.stderr));
    assert!(demo.status.success(), "{shown}{steps}");

    let checksum = sha256(&std::fs::read(work.join("file")).unwrap());
    assert!(shown.contains(&format!("{checksum}  /mnt/file")), "{shown}");
    assert!(shown.contains("-cloud-amd64") && shown.contains("/dev/xvda /mnt ext4 rw"), "{shown}");
    for driver in ["netback", "blkback"] {
        let mut rows = shown.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let restarted = |row: Vec<&str>| {
            row.first() == Some(&driver) && (row.contains(&"request") || row.contains(&"timer"))
        };
        assert!(rows.any(restarted), "{driver} did not restart:\n{shown}");
    }
    let exposed = |line: &str| {
        line.split_whitespace().any(|word| word == "demo") && line.contains("public-cloud")
    };
    assert!(shown.lines().any(exposed), "the audit log does not name the guest:\n{shown}");
    wait_until("the demo's processes to end", || processes_in(&work).is_empty());
}
