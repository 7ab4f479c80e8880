//! BlkBack and its volumes, under guests with Debian's kernel. Xen rolls the BlkBacks back all the
//! while, and their disks lose unflushed writes at each reset and power cut.

mod backups;
mod disks;
mod paths;
mod pool;
mod power_cut;
mod restarts;
mod shares;
mod transactions;
mod volumes;
mod worker;

use std::fs::File;
use std::process::Command;
use std::sync::Mutex;

use system_harness::{GuestBuilder, Host, Output, Xoar, part, repository};

const NVME: &str = "blkback";
/// Its disk has sectors of 4 KiB.
const VIRTIO: &str = "blkback-virtio";
/// Its controller has a spare disk, which Linux finds first.
const SCRAMBLED: &str = "blkback-scrambled";

/// Two tests boot it again, and the second leaves none.
static RUNNING: Mutex<Option<Host>> = Mutex::new(None);

fn boot() -> Host {
    let host = Host::lab("tests/hosts/storage")
        .initrd_volume("verifier", &[part("bin/block-verifier"), part("bin/block-flood")])
        .volume("tiny", part("bin/ending-probe"))
        .ext4_volume("files", 4);
    // The spare is small, so that a pool on it is soon full.
    let disks = host.home().join("lab/disks");
    std::fs::create_dir_all(&disks).unwrap();
    File::create(disks.join(format!("{SCRAMBLED}.spare"))).unwrap().set_len(6 << 20).unwrap();
    host.boot()
}

fn host() -> Xoar {
    Xoar::clone(RUNNING.lock().expect("the host did not boot").get_or_insert_with(boot))
}

fn restart(blkback: &str) {
    host().xoar(&["service", "restart", blkback]).ok();
}

fn create(name: &str, size: &str, blkback: &str) {
    host().xoar(&["volume", "create", name, size, "--backend", blkback]).ok();
}

fn export(name: &str, blkback: &str) -> Vec<u8> {
    let file = host().home().join(format!("{name}-{blkback}.export"));
    host().xoar(&["volume", "export", name, file.to_str().unwrap(), "--backend", blkback]).ok();
    std::fs::read(file).unwrap()
}

/// A file in the lab's `disks`, as the drive's medium has it.
fn disk_file(host: &Xoar, name: &str) -> File {
    File::options().read(true).write(true).open(host.home().join("lab/disks").join(name)).unwrap()
}

fn volume(words: &[&str], blkback: &str) -> Output {
    host().xoar(&[&["volume"], words, &["--backend", blkback]].concat())
}

fn guest(name: &str) -> GuestBuilder {
    host().guest(name).set("ramdisk='verifier'")
}

/// While the host is off, its first disk is swapped for a full one that the release e5b74dc wrote.
#[test]
fn written_data_is_there_after_the_host_boots_again_and_so_is_that_of_an_earlier_release() {
    create("kept", "1M", VIRTIO);
    worker::dismiss();
    let disks = guest("writer").disk(&format!("backend={VIRTIO},vdev=xvda,target=files"));
    // The guest syncs nothing: the host's shutdown must let it unmount.
    let mut writer = disks.disk("kept,raw,xvdb,rw").mount("/dev/xvda").start();
    writer.run("await /dev/xvdb; head -c 1048576 /dev/urandom | tee /mnt/file >/dev/xvdb").ok();
    let checksum = writer.run("sha256sum </mnt/file").ok();

    let off = RUNNING.lock().unwrap().take().unwrap().power_off();
    drop(writer);
    let sample = File::open(repository("lib/volumes/tests/samples/disk-1-full.xz")).unwrap();
    let disk = File::create(off.home().join(format!("lab/disks/{NVME}.img"))).unwrap();
    assert!(Command::new("xz").arg("-d").stdin(sample).stdout(disk).status().unwrap().success());
    *RUNNING.lock().unwrap() = Some(off.boot());

    let (image, file) =
        (host().file("files.img", export("files", VIRTIO)), host().file("file", ""));
    Output::of(
        Command::new("/sbin/debugfs").args(["-R", &format!("dump file {file}"), &image]),
        b"",
    )
    .ok();
    for content in [std::fs::read(file).unwrap(), export("kept", VIRTIO)] {
        assert!(checksum.starts_with(&system_harness::sha256(&content)));
    }

    let content = &"written by e5b74dc\n".repeat(65_000).into_bytes()[..1_234_567];
    assert_eq!(pool::space(&host(), NVME, "free_bytes"), 0);
    host().xoar(&["start", "-p", "elm"]).ok();
    volume(&["snapshot", "root.img", "converted"], NVME).ok();
    assert!(export("converted", NVME) == content);
    let folder = host().path("elm-backups");
    host().xoar(&["backup", "elm", &folder]).ok();
    host().xoar(&["destroy", "elm"]).ok();
    let refusal = paths::try_disk("/xen/oak/root.img", "rw").fails();
    assert!(refusal.contains("oak+root.img"), "{refusal}");
    RUNNING.lock().unwrap().take();
}
