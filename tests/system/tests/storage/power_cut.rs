//! One power cut, with bits flipped in the table while the host is off, and what outlasts it.
//! While the host is dead, its volumes are read off its disks.

use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use manual::Runner;
use system_harness::{Output, Xoar, noise, wait_until};

use crate::paths::try_disk;
use crate::worker::worker;
use crate::{NVME, RUNNING, VIRTIO, create, disk_file, export, host, restart, volume};

fn used(blkback: &str) -> u64 {
    crate::pool::space(&host(), blkback, "used_bytes")
}

fn assert_written(content: &[u8]) {
    assert_eq!([&content[512..517], &content[1024..1029]], [b"reset", b"power"]);
}

/// Runs the commands of `docs/storage.md` on a disk, and checks that they leave it as it is.
fn rescue(off: &Xoar, name: &str, blkback: &str) -> Vec<u8> {
    let [disk, file] = [format!("lab/disks/{blkback}.img"), format!("{name}.rescued")];
    let [disk, file] = [disk, file].map(|path| off.path(&path));
    let changed = || std::fs::metadata(&disk).unwrap().modified().unwrap();
    let before = changed();
    let run = |command: &String| {
        let own = |word| match word {
            "/dev/nvme0n1" => &disk,
            "web-root" => name,
            "web-root.img" => &file,
            other => other,
        };
        off.xoar(&Vec::from_iter(command.split(' ').skip(1).map(own))).ok()
    };
    let outputs = Vec::from_iter(Runner::Rescue.examples()[0].commands().iter().map(run));
    assert!(outputs[0].contains(name), "{outputs:?}");
    let refusal =
        off.xoar(&["rescue", "export", "--owner", "toolstack", name, &disk, &disk]).fails();
    assert!(refusal.contains("exists") && changed() == before, "{refusal}");
    std::fs::read(file).unwrap()
}

#[test]
fn acknowledged_writes_outlast_a_reset_and_a_power_cut_and_the_disk_is_put_in_order() {
    volume(&["import", "unsynced", &host().file("zeros", [0; 4096])], NVME).ok();
    create("odd", "2500", VIRTIO);
    let mut guest =
        worker(&[("xvda", "target=/srv/xen/unsynced"), ("xvdb", "target=odd")]).into_guest();
    let sizes = "cd /sys/block/xvdb; echo $(cat size queue/*l_block_size)";
    assert_eq!(guest.run(sizes).ok(), "5 512 4096");
    let config = "name = 'outlast'; type = 'pvh'; kernel = 'tiny'";
    host().xoar(&["define", &host().file("outlast.cfg", config)]).ok();
    // The guest sends no flush.
    let mut write = |text: &str, sector: u32| {
        let dd = format!("dd of=$disk seek={sector} conv=sync,notrunc oflag=direct");
        guest.run(&format!("for disk in /dev/xvd[ab]; do printf {text} | {dd}; done")).ok();
    };
    write("reset", 1);
    [NVME, VIRTIO].into_iter().for_each(restart);
    // This one goes to a copy of a block that a snapshot shares.
    volume(&["snapshot", "odd", "odd-before"], VIRTIO).ok();

    let room = used(NVME);
    let file = host().file("endless", noise(64 << 20, 8));
    let mut import = host().command(&["volume", "import", "endless", &file, "--backend", NVME]);
    let mut import = import.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the import to begin", || used(NVME) != room);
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
    flip(primary);
    assert_written(&rescue(&off, "unsynced", NVME));
    assert_written(&rescue(&off, "odd", VIRTIO));
    assert_eq!(rescue(&off, "odd-before", VIRTIO)[1024..], [0; 1476]);
    flip(backup);
    *RUNNING.lock().unwrap() = Some(off.boot());
    let refusals = [host().xoar(&["list", "--stored"]), volume(&["list"], NVME)];
    flip(backup);
    for refusal in refusals.map(|refusal| refusal.fails()) {
        assert!(refusal.contains("is damaged") && !refusal.contains("erase"), "{refusal}");
    }

    assert_written(&export("unsynced", NVME));
    assert_written(&export("odd", VIRTIO));
    host().xoar(&["forget", "outlast"]).ok();
    try_disk("/srv/other/unsynced", "rw").fails();
    try_disk("/srv/xen/unsynced", "rw").ok();
    wait_until("the import's space to be freed", || used(NVME) == room);
    let event = format!("disk_repaired {NVME} the primary table");
    wait_until("the repair's event", || host().xoar(&["events", "--past"]).ok().contains(&event));
}
