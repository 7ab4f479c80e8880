//! A command on a Linux guest succeeds only if it has happened, and loses nothing.

use std::process::Command;

use system_harness::Output;

use crate::{HOST, json, serial_number, xoar};

/// A file of the volume `mounted`, read without its journal.
fn read_from_volume(name: &str) -> String {
    let image = HOST.path("mounted.img");
    let _ = std::fs::remove_file(&image);
    HOST.xoar(&["volume", "export", "mounted", &image]).ok();
    Output::of(Command::new("/sbin/debugfs").args(["-R", &format!("cat {name}"), &image]), b"").ok()
}

#[test]
fn a_detach_keeps_what_was_written_and_a_wait_outlasts_a_reboot() {
    let mut guest = HOST.guest("writer").disk("mounted,raw,xvda,rw").start();
    guest.run("await /dev/xvda && mount -t ext4 /dev/xvda /mnt").ok();
    guest.run("head -c 8000000 /dev/zero >/mnt/bulk && echo keep >/mnt/first").ok();

    xoar("pause writer").ok();
    for line in
        ["block-detach writer xvda", "block-attach writer text,raw,xvdb,ro", "reboot writer"]
    {
        assert!(xoar(line).fails().contains("is paused"), "{line}");
    }
    assert_eq!(json("block-list writer").as_array().unwrap().len(), 1);
    xoar("unpause writer").ok();
    xoar("block-detach writer xvda").ok();
    assert_eq!(read_from_volume("first"), "keep");

    // Linux answers a request to sync also where it is set to ignore it.
    xoar("block-attach writer mounted,raw,xvdb,rw").ok();
    guest.run("echo 0 >/proc/sys/kernel/sysrq; await /dev/xvdb; mkdir /again").ok();
    guest.run("mount -t ext4 /dev/xvdb /again && echo this too >/again/second").ok();
    xoar("block-detach writer xvdb").ok();
    assert_eq!(read_from_volume("second"), "this too");

    let first_run = serial_number("writer");
    guest.run("echo last words >/dev/console").ok();
    xoar("reboot writer").ok();
    HOST.xoar(&["wait", "writer", "--for", "guest: ready"]).ok();
    assert!(serial_number("writer") > first_run);
    assert!(xoar("logs --previous writer").ok().contains("last words"));
}
