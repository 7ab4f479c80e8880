//! A guest's requests to a BlkBack with four vCPUs and four queues, against the same to one with one.

use super::rig::Rig;

pub const HOST: &str = "tests/hosts/queues";
const BLKBACKS: [&str; 2] = ["blkback", "blkback-single"];
/// Each is a row, its direction, and the bytes and the number of its requests.
const ROWS: [(&str, &str, u32, u32); 3] = [
    ("pool-queues-write", "write", 4 << 10, 1000),
    ("pool-queues-read", "read", 4 << 10, 1000),
    ("pool-queues-large-read", "read", 128 << 10, 256),
];
const THREADS: u32 = 16;

pub fn run(rig: &mut Rig) {
    let mut guest = rig.xoar.guest("load").set("ramdisk='load'").set("vcpus=4");
    for (blkback, vdev) in BLKBACKS.into_iter().zip(["xvda", "xvdb"]) {
        rig.volume(&["create", vdev, "8M", "--reserved", "--backend", blkback]);
        guest = guest.disk(&format!("backend={blkback},vdev={vdev},target={vdev}"));
    }
    let mut guest = guest.start();
    let queues = guest
        .run("await /dev/xvda /dev/xvdb; echo $(ls /sys/block/xvda/mq) / $(ls /sys/block/xvdb/mq)");
    assert_eq!(queues.ok(), "0 1 2 3 / 0");
    for (row, direction, bytes, count) in ROWS {
        // The stride leaves gaps, so that the guest joins no requests.
        let flood = format!("block-flood {direction} {bytes} {} {THREADS} {count}", 2 * bytes);
        let costs = ["xvda", "xvdb"]
            .map(|vdev| rig.cost(count, |_| drop(guest.run(&format!("{flood} /dev/{vdev}")).ok())));
        rig.record(row, "request", costs);
    }
}
