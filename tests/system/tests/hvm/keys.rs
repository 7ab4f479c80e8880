//! What a Debian guest with [`SETTINGS`] finds.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use system_harness::{Guest, Output, noise, sha256};

use crate::HOST;

pub const CD_BYTES: usize = 64 << 10;
const UUID: &str = "3f0c8d52-71aa-4c07-9b1e-000000000007";
pub const SETTINGS: [&str; 9] = [
    "disk=['demo-hvm-disk,raw,hda,rw', ',,hdc,cdrom']",
    "uuid=3f0c8d52-71aa-4c07-9b1e-000000000007",
    "viridian=1",
    "localtime=1",
    "timezone=Asia/Tokyo",
    "rtc_timeoffset=-7200",
    "hostname=pc.example.org",
    "ssh_keys=ssh-ed25519 AAAAC3Nz me@desk",
    "user_data=#!/bin/true",
];

pub fn has_its_uuid_and_local_time(guest: &mut Guest) {
    assert_eq!(guest.run("cat /sys/class/dmi/id/product_uuid").ok(), UUID);
    assert_eq!(HOST.json(&["list", "demo-hvm"])[0]["uuid"], UUID);
    assert!(HOST.xoar(&["list", "-v", "demo-hvm"]).ok().ends_with(UUID));

    let rtc: f64 = guest.run("cat /sys/class/rtc/rtc0/since_epoch").ok().parse().unwrap();
    let utc = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    assert_eq!(((rtc - utc) / 3600.0).round(), 9.0 - 2.0);
}

/// This guest cannot mount FAT, so its seed is read here, from the same bytes.
pub fn finds_its_seed(guest: &mut Guest) {
    assert_eq!(guest.run("findfs LABEL=CIDATA; cat /sys/block/xvdz/ro").ok(), "/dev/xvdz\n1");
    let disks = HOST.json(&["block-list", "demo-hvm"]);
    let copy = HOST.path("seed.img");
    HOST.xoar(&["volume", "export", disks[1]["volume"].as_str().unwrap(), &copy]).ok();
    let start = sha256(&std::fs::read(&copy).unwrap()[..64 << 10]);
    assert_eq!(guest.run("head -c 65536 /dev/xvdz | sha256sum").ok(), format!("{start}  -"));
    let read = |file| Output::of(Command::new("mtype").args(["-i", &copy, file]), b"").ok();
    let files = ["::meta-data", "::user-data"].map(read).concat();
    for text in ["xoar-demo-hvm-disk", "pc.example.org", "AAAAC3Nz me@desk", "#!/bin/true"] {
        assert!(files.contains(text), "{files}");
    }
}

pub fn reads_each_cd_that_it_is_given(guest: &mut Guest) {
    let change = |words: &[&str]| HOST.xoar(&[&[words[0], "demo-hvm"], &words[1..]].concat());
    let has_none =
        |guest: &mut Guest| guest.run("head -c 1 /dev/sr0").fails().contains("No medium");
    let reads = |guest: &mut Guest, cd: &[u8]| {
        // QEMU reports a change twice, and Linux refuses to read until an open has seen the second
        // report. So this is the open that udev would make, and the next one reads.
        guest.run("true </dev/sr0").ok();
        let read = guest.run(&format!("head -c {CD_BYTES} /dev/sr0 | sha256sum")).ok();
        assert_eq!(read, format!("{}  -", sha256(&cd[..CD_BYTES])));
    };
    assert!(has_none(guest));
    change(&["cd-insert", "hdc", "cd"]).ok();
    assert!(change(&["cd-insert", "hdc", "absent"]).fails().contains("no volume `absent`"));
    assert!(change(&["cd-eject", "hda"]).fails().contains("no CD drive hda"));
    reads(guest, &std::fs::read(HOST.home().join("cd.iso")).unwrap());
    change(&["cd-insert", "xvdc", "/srv/iso/other"]).ok();
    reads(guest, &noise(CD_BYTES, 3));

    // Linux locks the drive while it is open.
    guest.run("exec 3</dev/sr0").ok();
    change(&["cd-eject", "hdc"]).ok();
    guest.run("exec 3<&-").ok();
    assert!(has_none(guest));
    HOST.xoar(&["volume", "delete", "other"]).ok();
}
