//! Who gets in when the clock is wrong, and when the disk is gone. Tests run in the order of their
//! names, so this one is the last.

use std::fs::{self, File};

use system_harness::{Xoar, wait_until};

use crate::{HOST, xoar};

/// A context with a copy of the present `admin`, and without the authority's key.
fn copy_of_admin(name: &str) -> Xoar {
    let ((address, from), to) = (HOST.lab_context("toolstack"), HOST.home().join(name));
    fs::create_dir(&to).unwrap();
    for file in ["ca.pem", "admin.pem", "admin.key"] {
        fs::copy(format!("{from}/{file}"), to.join(file)).unwrap();
    }
    HOST.xoar(&["context", "add", &format!("lab-{name}"), &address, to.to_str().unwrap()]).ok();
    HOST.toolstack(name)
}

#[track_caller]
fn assert_refused(client: &Xoar, why: &str) {
    let message = client.xoar(&["list"]).fails();
    assert!(message.contains(why), "{message}");
}

fn renew(name: &str) {
    HOST.xoar(&["credential", "renew", name, HOST.home().join(name).to_str().unwrap()]).ok();
}

#[test]
fn no_clock_and_no_disk_brings_a_certificate_back_or_stops_the_authority() {
    xoar("host set-clock").ok();
    let brief = HOST.issue("toolstack", "brief", &["--valid-for", "1s"]);
    let stayer = HOST.issue("toolstack", "stayer", &["--valid-for", "20d"]);
    assert!(stayer.xoar(&["list"]).stderr.contains("warning: this certificate expires at"));
    renew("stayer");
    assert_eq!(stayer.xoar(&["list"]).stderr, "");

    xoar("host set-clock 2069-01-01T00:00:00Z").ok();
    assert_refused(&stayer, "expired at");
    xoar("host set-clock 2001-01-01T00:00:00Z").ok();
    stayer.xoar(&["list"]).ok();
    wait_until("a certificate to expire", || brief.xoar(&["list"]).stderr.contains("expired at"));
    xoar("host set-clock").ok();

    // The booted image knows of none of these, and the authority's folder not of the last.
    let (rotated, fired) = (copy_of_admin("rotated"), HOST.issue("toolstack", "fired", &[]));
    xoar("credential rotate").ok();
    xoar("credential revoke fired").ok();
    let ousted = HOST.issue("toolstack", "ousted", &[]);
    let key = ousted.json(&["credential", "whoami"])["key_id"].as_str().unwrap().to_owned();
    stayer.xoar(&["credential", "revoke", &key]).ok();

    let disk = File::options().write(true).open(HOST.home().join("lab/disks/blkback.img")).unwrap();
    let size = disk.metadata().unwrap().len();
    disk.set_len(0).and_then(|()| disk.set_len(size)).unwrap();
    let rebooted = stayer.xoar(&["host", "reboot", "--grace", "0", "--wait"]);
    assert!(rebooted.fails().contains("cannot tell which certificates are revoked"));
    for client in [&rotated, &fired, &ousted, &stayer] {
        assert_refused(client, "cannot tell which certificates are revoked");
    }
    xoar("list").ok();
    assert_refused(&stayer, "cannot tell which certificates are revoked");

    xoar("volume init").ok();
    for client in [&rotated, &fired] {
        assert_refused(client, "has been revoked");
    }
    for client in [&ousted, &stayer] {
        assert_refused(client, "had lost its list of revocations");
    }
    renew("stayer");
    stayer.xoar(&["list"]).ok();
    xoar("credential renew").ok();
    assert_eq!(xoar("list").stderr, "");
}
