//! A boot that fails says why on the screen and the serial line, and the report helps to cure it.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::server::{Server, image};

static STRANGER: LazyLock<PathBuf> = LazyLock::new(|| image("tests/hosts/stranger"));
const UEFI: &str = "-bios /usr/share/ovmf/OVMF.fd";
const CANNOT_BOOT: &str = "xoar: cannot boot: ";

/// The two root ports are functions of one device, so only ACS puts their devices in two groups.
fn assert_report(server: &mut Server) {
    for row in [
        "0000:00:04.0 network 10ec:8139 1     none         no MSI, no reset",
        "0000:01:00.0 network 8086:10d3 3     e1000e",
        "0000:02:00.0 storage 1b36:0010 4     nvme         reserved memory",
        "0000:05:00.0 network 1af4:1041 5     virtio_net",
        "0000:06:00.0 network 1af4:1041 5     virtio_net",
        "0000:06:00.0 is assign_pci_device(0, 0x06, 0x00, 0)",
    ] {
        server.assert_shows(&[row]);
    }
}

#[test]
fn one_boot_names_every_device_at_fault_and_its_cure() {
    let mut server = Server::boot(&STRANGER, "", "ret");
    server.wait_for_serial("pciback failed");
    for [vm, cause, cure] in [
        ["net-absent", "0000:3b:00.0, which this machine lacks", "assign_pci_device"],
        ["net-lean", "0000:01:00.0: its image lacks the driver", "'e1000e' to `drivers`"],
        ["net-realtek", "0000:00:04.0: Xoar has no driver", "assign_pci_device"],
        ["net-second", "0000:06:00.0: the IOMMU cannot keep it apart", "allow_shared_group"],
        ["blkback", "0000:02:00.0: firmware reserves memory", "allow_reserved_memory"],
        ["netback", "needs a network controller", "remove that VM"],
    ] {
        server.assert_shows(&[CANNOT_BOOT, vm, cause, cure]);
    }
    assert_report(&mut server);
}

fn report_entry(firmware: &str) -> Server {
    let mut server = Server::boot(&STRANGER, firmware, "r");
    server.wait_for_serial("the report is complete");
    assert_report(&mut server);
    assert!(!server.serial().contains(CANNOT_BOOT), "{}", server.serial());
    server
}

#[test]
fn the_report_needs_no_matching_config_with_uefi() {
    assert!(report_entry(UEFI).serial().contains("EFI RAM map"));
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_hardware_error_halts_the_boot_with_its_cause_on_the_screen() {
    let mut server = report_entry("");
    server.monitor.command_line("nmi").unwrap();
    server.wait_for_serial(CANNOT_BOOT);
    server.assert_shows(&["FATAL TRAP", "NMI"]);
    server.assert_shows(&[CANNOT_BOOT, "Xen has stopped"]);
}

/// QEMU has no VT-x. Nor does it take microcode, but Xen says which it has tried.
#[test]
fn an_intel_cpu_gets_its_microcode_and_is_told_to_turn_virtualisation_on() {
    let mut server = Server::boot(&STRANGER, "-cpu Skylake-Server,-xsave,-smap,-smep,-pku", "ret");
    server.wait_for_serial(CANNOT_BOOT);
    server.assert_shows(&[CANNOT_BOOT, "no VT-x", "on in the firmware"]);
    assert!(server.serial().contains("microcode: CPU0 update"), "{}", server.serial());
}

#[test]
fn too_little_memory_is_named_with_what_is_needed() {
    let mut server = Server::boot(&STRANGER, "-m 512", "ret");
    server.wait_for_serial(CANNOT_BOOT);
    server.assert_shows(&[CANNOT_BOOT, "MiB are free", "lower `memory`"]);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_screen_names_a_driver_vm_that_cannot_start_and_is_spared_the_rest_of_the_log() {
    let mut server = Server::boot(&image("tests/hosts/no-init"), "", "ret");
    let chatter = "PCI: Fatal: No config space access function found";
    for text in ["netback cannot start", chatter] {
        server.wait_for_serial(text);
    }
    server.assert_shows(&["xoar: netback cannot start", "raise `memory`"]);
    let serial = server.serial();
    assert!(!server.screen().shows(serial.lines().find(|line| line.contains(chatter)).unwrap()));
}
