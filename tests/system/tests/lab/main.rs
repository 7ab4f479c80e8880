//! Starting and ending the lab.

mod emulator;
mod pair;

use system_harness::{GATEWAY, Host, Xoar, noise, processes_in, soak};

/// Boots a host that cannot, and returns the one message that it leaves.
fn failure(folder: &str) -> String {
    let lab = Host::lab(folder);
    let xoar = Xoar::clone(&lab);
    let Err(said) = lab.try_boot() else { panic!("{folder} has booted") };
    let errors: Vec<_> = said.lines().filter(|line| !line.starts_with('[')).collect();
    let [error] = errors[..] else { panic!("not one message:\n{said}") };
    assert!(error.starts_with("error: the host cannot boot: "), "{error}");
    assert_eq!(processes_in(xoar.home()), [""; 0]);
    assert!(xoar.xoar(&["list"]).fails().contains("no host is chosen"));
    error.into()
}

#[test]
fn a_host_with_no_iommu_says_so_and_leaves_nothing_running() {
    let error = failure("tests/hosts/no-iommu");
    assert!(error.contains("IOMMU"), "{error}");
}

#[test]
fn a_device_that_cannot_be_reset_is_refused_before_its_vm_runs() {
    let error = failure("tests/hosts/no-reset");
    for part in ["netback", "00:02.0", "it cannot be reset; remove the VM's restart_policy"] {
        assert!(error.contains(part), "{error}");
    }
}

/// It needs `make drivers`.
#[test]
#[ignore = "slow, so `make soak` runs it"]
fn sata_and_scsi_disks_keep_their_data_through_a_rollback() {
    let host = Host::lab("tests/hosts/controllers").boot();
    let (content, copy) = (noise(1 << 20, 1), host.file("copy", ""));
    let file = host.file("original", &content);
    for blkback in ["blkback", "blkback-megaraid", "blkback-scsi"] {
        host.xoar(&["volume", "import", "data", &file, "--backend", blkback]).ok();
        host.xoar(&["service", "restart", blkback]).ok();
        host.xoar(&["volume", "export", "data", &copy, "--backend", blkback]).ok();
        assert!(std::fs::read(&copy).unwrap() == content, "{blkback}");
    }
    for service in host.json(&["service", "status"]).as_array().unwrap() {
        assert_eq!(service["rollbacks"]["crashes"], 0, "{service}");
    }
}

/// Each boot runs the example guest, which counts the boots on its disk and is still running when
/// the host powers off. So the count also shows that a power-off lets guests write their data.
#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_lab_boots_again_and_again_without_a_fault() {
    let mut lab = Host::lab("configs/hosts/public-cloud");
    for boot in 1..=soak(2, 10) {
        let host = lab.boot();
        host.xoar(&["create", "configs/guests/demo.cfg"]).ok();
        let mut guest = host.guest("demo").attach();
        assert_eq!(guest.run("echo >>/mnt/boots; wc -l </mnt/boots").ok(), boot.to_string());
        guest.run(&format!("ping -c 1 -w 60 {GATEWAY}")).ok();
        for service in host.json(&["service", "status"]).as_array().unwrap() {
            assert_eq!(service["rollbacks"]["crashes"], 0, "boot {boot}: {service}");
        }
        let serial = host.serial();
        for fault in ["Panic", "BUG", "Kernel panic", "segfault", "triple fault", "Triple fault"] {
            assert!(!serial.contains(fault), "boot {boot}: {fault} in\n{serial}");
        }
        if boot == 2 {
            let before = host.json(&["info"]);
            host.xoar(&["host", "reboot", "--wait", "300"]).ok();
            assert_ne!(host.json(&["info"])["boot_id"], before["boot_id"]);
            assert_eq!(host.guest_names(), [""; 0]);
        }
        lab = host.power_off();
    }
    assert_eq!(processes_in(lab.home()), [""; 0]);
}
