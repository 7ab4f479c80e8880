//! UEFI, and booting from the network. `cloud` boots Debian by UEFI.

use crate::media::boot_sector;
use crate::{HOST, small_pc};

const UEFI: [&str; 3] = ["firmware=uefi", "memory=128", "disk=['esp,raw,hda,rw']"];

fn says(guest: &str, text: &str) {
    HOST.xoar(&["wait", guest, "--for", text, "--timeout", "290"]).ok();
}

/// The guest ends once GRUB has set its variable.
fn boot_grub(name: &str, screen: &str) {
    small_pc(name, &[&UEFI[..], &[screen, "on_reboot=destroy"]].concat());
    HOST.xoar(&["wait", name, "--timeout", "290"]).ok();
    assert!(HOST.xoar(&["logs", name]).ok().contains("from uefi"));
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_uefi_guest_boots_and_its_variables_reach_their_volume() {
    boot_grub("modern", "vga=cirrus");
    let copy = HOST.home().join("modern.nvram");
    HOST.xoar(&["volume", "export", "modern.nvram", copy.to_str().unwrap()]).ok();
    let name = Vec::from_iter("OsIndications\0".encode_utf16().flat_map(u16::to_le_bytes));
    assert!(std::fs::read(copy).unwrap().windows(name.len()).any(|bytes| bytes == name));
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn uefi_variables_outlast_their_guest() {
    boot_grub("first", "vga=none");
    small_pc("second", &[&UEFI[..], &["vga=none", "nvram=first.nvram"]].concat());
    says("second", "Boot Maintenance Manager");
    assert!(!HOST.xoar(&["logs", "second"]).ok().contains("from uefi"));
    HOST.xoar(&["destroy", "second"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_pc_boots_from_the_network() {
    let server = HOST.guest("server").vif("bridge=private,permit=dhcp-server");
    let mut server = server.address([192, 0, 2, 1].into()).start();
    let program =
        String::from_iter(boot_sector("net")[..200].iter().map(|it| format!("\\{it:03o}")));
    let dhcp = "interface eth0\\nstart 192.0.2.10\\nend 192.0.2.20\\nlease_file /tmp/leases\\n\
                option subnet 255.255.255.0\\nsiaddr 192.0.2.1\\nboot_file http://192.0.2.1/a.pxe\\n";
    server.run(&format!("printf '{program}' >/tmp/a.pxe; printf '{dhcp}' >/tmp/dhcp")).ok();
    server.run("httpd -h /tmp && udhcpd /tmp/dhcp").ok();

    // The CD would boot too. Scrolling a text screen takes a trip to QEMU for each byte, which
    // would be most of the test's time.
    small_pc("client", &["boot=nd", "vif=['bridge=private']", "vga=none"]);
    says("client", "from net");
    HOST.xoar(&["destroy", "client"]).ok();
}
