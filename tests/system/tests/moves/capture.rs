//! Captures, as an analyst takes and reads them.

use std::process::Command;

use system_harness::traveller::{Traveller, has_secret};
use system_harness::{Output, Shell, part, sha256, wait_until};

use crate::{PAIR, audited_moves, refused};

#[test]
fn a_capture_is_encrypted_to_the_analyst_and_the_audit_log_has_its_hash() {
    let ([_, host], file) = (&*PAIR, PAIR[1].path("suspect.core"));
    host.tiny_guest("suspect")
        .set("on_crash='coredump-destroy'")
        .extra("a-known-string")
        .create(&[])
        .ok();
    let has_string = || std::fs::read(&file).unwrap().windows(14).any(|it| it == b"a-known-string");
    let client = host.issue("toolstack", "operator", &[]);
    refused(client.xoar(&["dump-core", "suspect", &file]), "name an analyst's key with --key");
    client.xoar(&["dump-core", "--encrypted", "suspect", &file]).ok();
    assert!(!has_string());
    refused(host.toolstack("tenant").xoar(&["service", "dump-core", "netback", &file]), "");

    let hash = host.json(&["dump-core", "suspect", &file])["sha256"].clone();
    assert!(has_string() && hash == sha256(&std::fs::read(&file).unwrap()));
    assert_eq!(audited_moves(host, "suspect", 2), ["capture done"; 2]);
    host.xoar(&["audit", "core", &file]).ok();

    // It runs again, and hears that it is to crash.
    refused(
        host.xoar(&["dump-core", "--crashed", "suspect", &file]),
        "no capture of `suspect` is kept",
    );
    let mut console =
        Shell::open("suspect", &mut host.command(&["console", "suspect"]), host.home());
    console.type_line("c");
    wait_until("the guest's end", || host.guest_names().is_empty());
    std::fs::remove_file(&file).unwrap();
    host.xoar(&["dump-core", "--crashed", "suspect", &file]).ok();
    assert!(has_string());
    refused(host.xoar(&["dump-core", "--crashed", "suspect", &file]), "no capture");
}

#[test]
#[ignore = "needs the kernel's symbols, so `make soak` runs it"]
fn crash_lists_the_processes_of_a_captured_debian_guest() {
    let ([host, _], file) = (&*PAIR, PAIR[0].path("debian.core"));
    let mut guest =
        Traveller::start(host, "debian", |guest| guest.set("vcpus=2").set("memory=192"));
    guest.verify(2000);
    let pid = guest.shell.run("pidof block-verifier").ok();
    host.xoar(&["dump-core", "debian", &file]).ok();
    guest.check();
    guest.end(host);

    assert!(has_secret(&std::fs::read(&file).unwrap()));
    let mut crash = Command::new("crash");
    let listing =
        Output::of(crash.arg("-s").arg(part("guest/vmlinux-debug")).arg(file), b"ps\nquit\n").ok();
    let is_listed = |line: &str| {
        line.ends_with("block-verifier")
            && line.trim_start_matches(['>', ' ']).starts_with(&format!("{pid} "))
    };
    assert!(listing.lines().any(is_listed) && listing.contains("[swapper/1]"), "{listing}");
}
