//! What the boot medium starts. The tests write to its disks as a BlkBack could, past every check
//! of the Toolstack's.

use std::io::Write;
use std::process::{Command, Stdio};

use host_update::{Disk, Label, Slot, Status, Volume};

use crate::emulator::{Boot, Drive, boot, boot_and};
use crate::{HOST, KEY, OTHER_KEY, SLOTS, image, position, script, store, update, update_with};

/// A disk that says that both of its slots are good, and holds these bytes in them.
fn drive_with(updates: [&[u8]; 2]) -> Drive {
    let drive = Drive::new();
    drive.volume();
    let slots = format!("{:#<512}", "# GRUB Environment Block\nxoar_a=good\nxoar_b=good\n");
    (&drive).write(512, slots.as_bytes()).unwrap();
    SLOTS.into_iter().zip(updates).for_each(|(at, update)| (&drive).write(at, update).unwrap());
    drive
}

fn changed(name: &str, text: &str) -> Vec<u8> {
    let mut update = update(name);
    let at = position(&update, text);
    update[at] ^= 1;
    update
}

#[track_caller]
fn assert_both_refused(updates: [&[u8]; 2]) -> Boot {
    let boot = boot(&[&drive_with(updates)]);
    assert_eq!((&*boot.image, &boot.report.refused[..]), ("3", &Slot::ALL[..]));
    assert_eq!((boot.report.slot, boot.report.is_trial), (None, false));
    boot
}

#[test]
fn an_update_gets_one_try_and_then_the_last_good_image_boots() {
    let drive = Drive::new();
    let start = || {
        let Boot { image: name, report, .. } = boot(&[&drive]);
        let settle = |slots: &mut host_update::Slots| {
            slots.settle(&name, &report, &image(&name));
            Ok(report.slot.is_some_and(|slot| slots.end_trial(slot, Status::Good)))
        };
        assert!(drive.volume().change(settle).unwrap());
        assert_eq!(report.medium, image("3"));
        (name, report.slot, report.is_trial)
    };
    store(&mut drive.volume(), &update("4"), None).unwrap();
    assert_eq!(start(), ("4".into(), Some(Slot::A), true));

    // Nothing answers for this one, as if it had hung.
    store(&mut drive.volume(), &update("5"), Some(Slot::A)).unwrap();
    let trial = boot(&[&drive]);
    assert_eq!((&*trial.image, trial.report.is_trial), ("5", true));
    assert_eq!(drive.volume().slots().status(Slot::B), Some(Status::Tried));
    assert_eq!(start(), ("4".into(), Some(Slot::A), false));
}

#[test]
fn an_update_whose_try_cannot_be_written_down_gets_none() {
    let mut drive = Drive::new();
    store(&mut drive.volume(), &update("4"), None).unwrap();
    drive.is_read_only = true;
    assert_eq!(boot(&[&drive]).image, "3");
}

#[test]
fn an_update_that_is_altered_or_has_another_signer_never_starts() {
    let others = update_with(HOST, "4", &OTHER_KEY, &script("4"));
    assert_both_refused([&changed("4", "as it was signed"), &others]);
}

#[test]
fn an_update_of_another_host_or_from_before_the_medium_never_starts() {
    assert_both_refused([&update_with("rack5", "4", &KEY, &script("4")), &update("2")]);
}

#[test]
fn no_file_system_sees_an_update_before_its_head_is_verified() {
    let Boot { console, .. } =
        assert_both_refused([&changed("4", "manifest.json"), &changed("5", "trial_s")]);
    let (before, verifying) = console.split_once("verifying the update").unwrap();
    let verifying = verifying.split_once("slot b is refused").unwrap().0;
    assert!(before.contains("Detecting newc") && !verifying.contains("Detecting"));
}

#[test]
fn what_was_verified_is_loaded_although_the_disk_changes() {
    // GRUB drops its cache of the disks after two idle seconds.
    let start = format!("echo paused\nread\nsleep 3\ncat $xoar_files/note\n{}", script("4"));
    let update = update_with(HOST, "4", &KEY, &start);
    let drive = drive_with([&update, b""]);
    let note = SLOTS[0] + position(&update, "as it was signed") as u64;
    let boot = boot_and(&[&drive], || (&drive).write(note, b"forged").unwrap());
    assert!(boot.console.contains("as it was signed"));
}

#[test]
fn a_volume_without_the_hosts_label_is_passed_over_and_left_alone() {
    let [tenants, packed, own] = [(); 3].map(|()| Drive::new());
    store(&mut Volume::open(&tenants, Label::new(&[2; 32])).unwrap(), &update("4"), None).unwrap();
    store(&mut own.volume(), &update("5"), None).unwrap();

    // GRUB's gzio would unpack this sector to the true label.
    let mut sector = [0; 512];
    (&own).read(0, &mut sector).unwrap();
    let mut gzip =
        Command::new("gzip").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    gzip.stdin.take().unwrap().write_all(&sector).unwrap();
    let gzipped = gzip.wait_with_output().unwrap().stdout;
    (&packed).write(0, &gzipped).unwrap();
    (&packed).write(512 - 8, &gzipped[gzipped.len() - 8..]).unwrap();

    assert_eq!(boot(&[&tenants, &packed, &own]).image, "5");
    let untouched = Volume::open(&tenants, Label::new(&[2; 32])).unwrap();
    assert_eq!(untouched.slots().status(Slot::A), Some(Status::New));
}
