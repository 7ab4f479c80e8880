//! BlkBack and its volumes, under guests with Debian's kernel. Xen rolls the BlkBacks back all the
//! while, and their disks lose unflushed writes at each reset and power cut.

mod disks;
mod paths;
mod power_cut;
mod restarts;
mod volumes;

use std::fs::File;
use std::sync::{LazyLock, Mutex};

use system_harness::{GuestBuilder, Host, Output, Xoar, part};

const NVME: &str = "blkback";
/// Its disk has sectors of 4 KiB.
const VIRTIO: &str = "blkback-virtio";
/// Its controller has a spare disk, which Linux finds first.
const SCRAMBLED: &str = "blkback-scrambled";

/// Two tests boot it again.
static RUNNING: LazyLock<Mutex<Option<Host>>> = LazyLock::new(|| {
    let host = Host::lab("tests/hosts/storage")
        .initrd_volume("verifier", &[part("bin/block-verifier")])
        .volume("tiny", part("bin/ending-probe"))
        .ext4_volume("files", 4);
    Mutex::new(Some(host.boot()))
});

fn host() -> Xoar {
    Xoar::clone(RUNNING.lock().unwrap().as_ref().expect("the host did not boot again"))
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

#[test]
fn written_data_is_there_after_the_host_boots_again() {
    create("kept", "1M", VIRTIO);
    let start = |name| {
        let disks = guest(name).disk(&format!("backend={NVME},vdev=xvda,target=demo-disk"));
        let mut guest = disks.disk("kept,raw,xvdb,rw").mount("/dev/xvda").start();
        guest.run("await /dev/xvdb").ok();
        guest
    };
    // The guest syncs nothing: the host's shutdown must let it unmount.
    let mut writer = start("writer");
    writer.run("head -c 1048576 /dev/urandom | tee /mnt/file >/dev/xvdb").ok();
    let checksum = writer.run("sha256sum </mnt/file").ok();

    let off = RUNNING.lock().unwrap().take().unwrap().power_off();
    drop(writer);
    *RUNNING.lock().unwrap() = Some(off.boot());

    let mut reader = start("reader");
    assert_eq!(reader.run("sha256sum </mnt/file").ok(), checksum);
    assert_eq!(reader.run("sha256sum </dev/xvdb").ok(), checksum);
}
