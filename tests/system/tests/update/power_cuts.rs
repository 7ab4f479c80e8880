//! Cuts the power at each stage of an update, on a disk that loses what has not been flushed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use system_harness::{Host, wait_until};

use crate::site::*;

/// The lab would make a new medium for each boot, and a new medium supersedes every update.
fn cut_power(host: Host) -> Host {
    let (medium, credentials) =
        (host.home().join("medium.iso"), host.home().join("lab/credentials"));
    if !medium.exists() {
        fs::copy(host.home().join("lab/host.iso"), &medium).unwrap();
    }
    let host = host.cut_power().with_image(&medium, &credentials).boot();
    assert_guest_and_volume_are_whole(&host);
    host
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_power_cut_at_each_stage_of_an_update_leaves_a_host_that_boots() {
    // A BIOS writes through the cache of a virtio disk, so GRUB's own write is certain.
    let disk =
        r#"{"devices": {"blkback": "virtio-blk"}, "disks": {"blkback": {"volatile_cache": true}}}"#;
    let site = Site::new().with("lab.json", disk);
    let mut host = site.lab().boot();
    store_guest_and_volume(&host);
    let medium = running_image(&host);
    let update = |host: &Host, site: &Site, options: &[&str]| {
        text(&host.json(&[&["host", "update", site.folder()], options].concat())["image"])
    };
    let outcome = |host: &Host| (running_image(host), latest_update(host));

    // While it is sent.
    let disk = host.home().join("lab/disks/blkback.img");
    let used = || disk.metadata().unwrap().blocks() * 512;
    let before = used();
    let mut sender = host.command(&["host", "update", site.folder(), "--no-reboot"]);
    let mut sender = sender.stderr(Stdio::null()).spawn().unwrap();
    wait_until("a part of the update to reach the disk", || used() > before + (4 << 20));
    host = cut_power(host);
    assert!(!sender.wait().unwrap().success());
    assert_eq!(latest_update(&host), (medium.clone(), "good".into()));

    // At the start of its first boot.
    let name = update(&host, &Site::lifeless(), &["--no-reboot"]);
    host.xoar(&["host", "reboot"]).ok();
    host.wait_for_serial(&format!("xoar-image={name}"));
    host = cut_power(host);
    assert_eq!(outcome(&host), (medium.clone(), (name, "failed".into())));

    // Before it is confirmed.
    let name = update(&host, &site, &["--no-confirm"]);
    assert!(host.xoar(&["host", "update", site.folder()]).fails().contains("is on trial"));
    host = cut_power(host);
    assert_eq!(outcome(&host), (medium.clone(), (name, "interrupted".into())));

    // After it is confirmed, which a restarted Toolstack must know too.
    let name = update(&host, &site.with("toolstack.cfg", "memory = 120"), &[]);
    host.xoar(&["service", "restart", "toolstack"]).ok();
    assert!(host.json(&["info"])["image"]["trial_left_s"].is_null());
    await_records(&host, &[format!("image {name} on trial"), format!("confirm {name}")]);
    host = cut_power(host);
    assert_eq!(outcome(&host), (name.clone(), (name.clone(), "good".into())));
    assert!(host.xoar(&["list", "--services"]).ok().contains(" 120 "));

    host.xoar(&["host", "revert"]).ok();
    assert_eq!(outcome(&host), (medium, (name, "withdrawn".into())));
}
