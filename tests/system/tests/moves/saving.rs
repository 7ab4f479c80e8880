//! Saves, checkpoints and restores, and the files that are refused.

use std::process::Command;

use system_harness::traveller::{Traveller, has_secret, light};
use system_harness::{Output, soak};

use crate::{PAIR, audited_moves, belongings, refused};

#[test]
fn a_saved_guest_goes_on_with_its_disk_and_no_other_file_runs() {
    let [one, two] = &*PAIR;
    let (mut guest, file) = (Traveller::start(one, "sleeper", light), one.path("sleeper.saved"));
    guest.verify(500);
    refused(one.xoar(&["save", "sleeper", &one.path("nowhere/file")]), "cannot write");
    one.xoar(&["save", "sleeper", &file]).ok();
    let saved = std::fs::read(&file).unwrap();
    assert!(one.guest_names().is_empty() && !has_secret(&saved));

    let (before, mut changed) = (belongings(one), saved.clone());
    changed[1 << 20] ^= 1;
    for (bytes, why) in [
        (&changed[..2 << 20], "it has been changed"),
        (&saved[..1 << 20], "cut short"),
        (b"text", "it is no saved guest"),
    ] {
        refused(one.xoar(&["restore", &one.file("bad.saved", bytes)]), why);
    }
    for other in [(**two).clone(), one.toolstack("tenant")] {
        refused(other.xoar(&["restore", &file]), "meant for another host or another Toolstack");
        assert!(other.guest_names().is_empty());
    }
    assert_eq!(belongings(one), before);

    one.xoar(&["restore", &file]).ok();
    guest.meet(one);
    guest.check();
    one.xoar(&["destroy", "sleeper"]).ok();
    refused(one.xoar(&["restore", &file]), "its disk xvda has changed since the save");
    let moves = audited_moves(one, "sleeper", 4);
    assert_eq!(moves, ["save done", "restore failed", "restore failed", "restore done"]);

    // An analyst's key opens the file, and what is inside can be restored as stock xl's can.
    let (key, plain) =
        (format!("{}/analyst.key", one.lab_context("toolstack").1), one.path("sleeper.plain"));
    Output::of(Command::new("age").args(["-d", "-i", &key, "-o", &plain, &file]), b"").ok();
    let mut stream = std::fs::read(&plain).unwrap();
    assert!(has_secret(&stream));
    // This is the first leaf of CPUID, whose ECX is to claim AVX. The lab's CPU has none.
    let leaf = stream.windows(8).position(|it| it == [1, 0, 0, 0, 255, 255, 255, 255]).unwrap();
    stream[leaf + 19] |= 0x10;
    let unlike = one.file("unlike.plain", &stream[..1 << 20]);
    refused(one.xoar(&["restore", "--revert", &unlike]), "needs a CPU with avx");
    for again in &[file, plain][..soak(1, 2)] {
        one.xoar(&["restore", "--revert", again]).ok();
        guest.meet(one);
        guest.check();
        one.xoar(&["destroy", "sleeper"]).ok();
    }
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_checkpoint_lets_its_guest_go_on_and_can_be_forked() {
    let [one, _] = &*PAIR;
    let (mut guest, file) =
        (Traveller::start(one, "elder", |guest| guest), one.path("elder.saved"));
    guest.verify(500);
    guest.download(one);
    one.xoar(&["save", "-c", "elder", &file]).ok();
    guest.check();
    refused(one.xoar(&["restore", &file]), "a guest called `elder` exists");

    let volumes = one.json(&["volume", "list"]);
    let mut names = volumes.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
    one.xoar(&[
        "volume",
        "clone",
        names.find(|name| name.starts_with("saved+elder+")).unwrap(),
        "fork",
    ])
    .ok();
    one.xoar(&["restore", &file, "name=fork", "disk=['fork,raw,xvda,rw']", "vif=[]"]).ok();
    let mut fork = Traveller::found(one, "fork");
    fork.check();
    guest.end(one);
    fork.end(one);
}
