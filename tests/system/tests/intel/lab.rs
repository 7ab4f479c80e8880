//! The lab's own Xen reaches no user, and the fault that it works around is Bochs's.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use system_harness::{Host, Output, Xoar, part, repository};

use crate::{BOOT_ENDS, SMALL_HOST, disc, start};

#[test]
fn no_image_is_made_with_the_intel_labs_xen() {
    let home = Host::fresh_home();
    let (parts, iso) = (home.join("parts"), home.join("host.iso"));
    fs::create_dir_all(parts.join("xen")).unwrap();
    for name in ["bin", "firmware", "linux", "xen/flask"] {
        symlink(part(name), parts.join(name)).unwrap();
    }
    symlink(part("intel-lab/xen.gz"), parts.join("xen/xen.gz")).unwrap();

    let mut image = Xoar::new(&home).command(&["image", SMALL_HOST, "-o"]);
    let message = Output::of(image.arg(&iso).env("XOAR_PARTS", &parts), b"").fails();
    assert!(message.contains("xen.gz: this Xen is for the Intel lab alone"), "{message}");
    assert!(!iso.exists());
}

/// The package is made by the same script.
#[test]
fn the_intel_labs_xen_is_not_installed() {
    let prefix = tempfile::tempdir().unwrap();
    Output::of(Command::new(repository("packaging/install.sh")).arg(prefix.path()), b"").ok();
    let mut find = Command::new("find");
    find.arg(prefix.path()).args(["-type", "f", "-name", "*xen*.gz", "-o", "-name", "xen-syms"]);
    let installed = Output::of(&mut find, b"").ok();
    assert!(
        installed.ends_with("/lib/xoar/xen/xen.gz") && !installed.contains('\n'),
        "{installed}"
    );
    assert!(fs::read(installed).unwrap() != fs::read(part("intel-lab/xen.gz")).unwrap());
}

#[test]
fn the_products_xen_refuses_the_intel_lab_for_want_of_an_iommu() {
    // With its assertions on, it would stop earlier, at the XSAVE sizes that Bochs reports.
    let host = tempfile::tempdir().unwrap();
    let settings = format!("base = '{}'\nxen_extra = 'xsave=0'", repository(SMALL_HOST).display());
    fs::write(host.path().join("host.cfg"), settings).unwrap();
    let (_bochs, serial) = start(disc(&host).with("/boot/xen.gz", &part("xen/xen.gz")).unwrap());
    let end = serial.wait_for_any(&BOOT_ENDS);
    assert!(end.contains("cannot boot") && end.contains("IOMMU"), "{end}");
}

/// Once this fails on a newer Bochs, the lab's Xen can do without its preemption timer.
#[test]
#[ignore = "slow, so `make soak` runs it"]
fn bochs_withholds_interrupts_from_stock_xen_too() {
    let menu = tempfile::NamedTempFile::new().unwrap();
    let commands = "multiboot2 /boot/xen.gz console=com1 com1=115200,8n1 no-real-mode noreboot \
                    dom0=pvh dom0-iommu=none dom0_mem=64M\n\
                    module2 /boot/probe role=masked\n\
                    boot\n";
    fs::write(&menu, commands).unwrap();
    let stock = (disc(SMALL_HOST).with("/boot/xen.gz", &part("intel-lab/stock-xen.gz")))
        .and_then(|disc| disc.with("/boot/probe", &part("bin/rollback-probe")))
        .and_then(|disc| disc.with("/boot/grub/grub.cfg", menu.path()));
    let (_bochs, serial) = start(stock.unwrap());

    let end = serial.wait_for_any(&["Watchdog timer", "with CLI: outlasted", "Panic on CPU"]);
    let log = serial.read();
    assert!(log.contains("HVM: VMX enabled") && !log.contains("xoar"), "{log}");
    assert!(log.contains("without CLI: outlasted the watchdog"), "{log}");
    assert!(end.contains("Watchdog timer"), "{end}");
}
