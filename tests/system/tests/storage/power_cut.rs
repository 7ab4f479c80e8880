//! One power cut, with bits flipped in the table while the host is off, and what outlasts it.

use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use system_harness::{Output, noise, wait_until};

use crate::paths::try_disk;
use crate::{NVME, RUNNING, VIRTIO, create, disk_file, export, guest, host, volume};

/// The bytes that are free, which a refusal tells.
fn free(blkback: &str) -> String {
    let refusal = volume(&["create", "huge", "1T"], blkback).fails();
    refusal.rsplit_once(", of ").expect(&refusal).1.into()
}

#[test]
fn acknowledged_writes_outlast_a_reset_and_a_power_cut_and_the_disk_is_put_in_order() {
    volume(&["import", "unsynced", &host().file("zeros", [0; 4096])], NVME).ok();
    create("odd", "2500", VIRTIO);
    let disks = guest("careless").disk("/srv/xen/unsynced,raw,xvda,rw").disk("odd,raw,xvdb,rw");
    let mut guest = disks.start();
    let sizes =
        "await /dev/xvda /dev/xvdb; cd /sys/block/xvdb; echo $(cat size queue/*l_block_size)";
    assert_eq!(guest.run(sizes).ok(), "5 512 4096");
    let config = "name = 'outlast'; type = 'pvh'; kernel = 'tiny'";
    host().xoar(&["define", &host().file("outlast.cfg", config)]).ok();
    // The guest sends no flush.
    let mut write = |text: &str, sector: u32| {
        let dd = format!("dd of=$disk seek={sector} conv=sync,notrunc oflag=direct");
        guest.run(&format!("for disk in /dev/xvd[ab]; do printf {text} | {dd}; done")).ok();
    };
    write("reset", 1);
    [NVME, VIRTIO]
        .iter()
        .for_each(|blkback| drop(host().xoar(&["service", "restart", blkback]).ok()));

    let room = free(NVME);
    let file = host().file("endless", noise(64 << 20, 8));
    let mut import = host().command(&["volume", "import", "endless", &file, "--backend", NVME]);
    let mut import = import.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the import to begin", || free(NVME) != room);
    // A stopped import stays unfinished.
    Output::of(Command::new("sh").args(["-c", &format!("kill -STOP {}", import.id())]), b"").ok();
    write("power", 2);
    let off = RUNNING.lock().unwrap().take().unwrap().cut_power();
    import.kill().unwrap();
    import.wait().unwrap();
    drop(guest);
    std::fs::remove_file(file).unwrap();

    let disk = disk_file(&off, &format!("{NVME}.img"));
    let flip = |at: u64| {
        let mut byte = [0];
        disk.read_exact_at(&mut byte, at).unwrap();
        disk.write_all_at(&[byte[0] ^ 1], at).unwrap();
    };
    let (primary, backup) = (536, disk.metadata().unwrap().len() - 488);
    [primary, backup].into_iter().for_each(flip);
    *RUNNING.lock().unwrap() = Some(off.boot());
    let refusals = [host().xoar(&["list", "--stored"]), volume(&["list"], NVME)];
    flip(backup);
    for refusal in refusals.map(|refusal| refusal.fails()) {
        assert!(refusal.contains("is damaged") && !refusal.contains("erase"), "{refusal}");
    }

    for (name, blkback) in [("unsynced", NVME), ("odd", VIRTIO)] {
        let content = export(name, blkback);
        assert_eq!([&content[512..517], &content[1024..1029]], [b"reset", b"power"], "{blkback}");
    }
    host().xoar(&["forget", "outlast"]).ok();
    try_disk("/srv/other/unsynced", "rw").fails();
    try_disk("/srv/xen/unsynced", "rw").ok();
    wait_until("the import's space to be freed", || free(NVME) == room);
    let event = format!("disk_repaired {NVME} the primary table");
    wait_until("the repair's event", || host().xoar(&["events", "--past"]).ok().contains(&event));
}
