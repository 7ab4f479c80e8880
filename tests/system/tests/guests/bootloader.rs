//! Guests that boot by the menus on their own disks, and those that find nothing to boot.

use system_harness::GuestBuilder;

use crate::disks::MENUS;
use crate::{HOST, from_disk};

/// The disk comes first in the config, though the CD's name and number are the lower ones.
fn beside_installer(name: &str, volume: &str) -> GuestBuilder {
    from_disk(name, volume).set("memory=256").disk("installer,raw,hdc,cdrom")
}

#[test]
fn a_pv_guest_boots_each_kind_of_menu_from_its_first_disk() {
    for menu in MENUS {
        let guest = beside_installer(menu, &format!("pv-{menu}")).set("type='pv'");
        guest.set("memory=32").set("extra='a=\"b c\" d;e'").create(&["-F"]).ok();
        let console = HOST.xoar(&["logs", menu]).ok();
        assert!(console.ends_with(&format!("who={menu} \"a=b c\" d;e")), "{console}");
        assert!(!console.contains("error"), "{console}");
    }
}

#[test]
fn a_pvh_guest_boots_from_its_first_disk_and_has_its_cds_as_read_only_disks() {
    let mut guest = beside_installer("fedora", "pvh-bls").start();
    assert!(guest.run("cat /proc/cmdline").ok().contains("who=bls console=hvc0"));
    HOST.xoar(&["block-attach", "fedora", "installer,raw,xvdd,cdrom"]).ok();
    guest.run("await /dev/xvdc /dev/xvdd").ok();
    for disk in ["/dev/xvdc", "/dev/xvdd"] {
        let facts = format!("blockdev --getro {disk}; head -c 32774 {disk} | tail -c 5");
        assert_eq!(Vec::from_iter(guest.run(&facts).ok().split_whitespace()), ["1", "CD001"]);
    }
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_pvh_guest_boots_each_kind_of_menu_from_its_first_disk() {
    for menu in MENUS {
        let mut guest = beside_installer(&format!("pvh-{menu}"), &format!("pvh-{menu}")).start();
        assert!(guest.run("cat /proc/cmdline").ok().contains(&format!("who={menu} ")));
    }
}

#[test]
fn a_guest_that_cannot_boot_has_failed_with_its_cause_and_is_not_restarted() {
    HOST.xoar(&["volume", "create", "blank", "1M"]).ok();
    let no_kernel = HOST.guest("lost").set("type='pv'").set("kernel='blank'").set("ramdisk=''");
    for (guest, cause) in [
        (from_disk("lost", "blank"), "no disk has a boot menu"),
        (beside_installer("lost", "broken"), "the kernel /vmlinuz is missing"),
        (from_disk("lost", "broken").set("type='pv'"), "the kernel /vmlinuz is missing"),
        (no_kernel, "the PV shim cannot load the kernel"),
    ] {
        let guest = guest.set("memory=32").set("on_poweroff=restart").set("on_crash=restart");
        let end = guest.create(&["-F"]);
        assert!(end.status == 3 && end.stderr.contains(cause), "{end:?}");
        let exit = HOST.xoar(&["--json", "wait", "lost"]).stdout;
        let exit: serde_json::Value = serde_json::from_str(&exit).unwrap();
        assert!(exit["reason"] == "crash" && exit["restarted_as"].is_null(), "{exit}");
        assert!(exit["boot_error"].as_str().unwrap().contains(cause), "{exit}");
        assert!(!HOST.guest_names().contains(&"lost".into()));
    }
}
