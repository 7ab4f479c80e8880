//! Snapshots of large volumes, and a pool with many. The volumes are made before the host boots.

use std::fs::{self, File};
use std::path::Path;

use volumes::protocol::Request;
use volumes::{Image, Owner, Pool};

use super::rig::Rig;
use crate::results::Side;

/// The lab's own size for a disk.
const DISK_BYTES: u64 = 16 << 30;
const WRITTEN: [(&str, u64); 2] = [("large", 4 << 30), ("small", 64 << 20)];
const CROWD: usize = 4000;

/// Puts a topic's volumes on the disk that the lab in `home` will use.
pub fn prepare(topic: &str, home: &Path) {
    fs::create_dir_all(home.join("lab/disks")).expect("making a folder");
    let disk = File::create_new(home.join("lab/disks/blkback.img")).expect("making a disk");
    disk.set_len(DISK_BYTES).expect("making a disk");
    let mut pool = Pool::format(Image::new(disk, 512), false).expect("making a pool");
    let mut run = |request| drop(pool.run(Owner::named("toolstack"), &request).expect("a request"));
    let create = |name, bytes, reserved| Request::Create { name, bytes, complete: true, reserved };
    for (name, bytes) in WRITTEN.into_iter().filter(|_| topic == "pool-snapshot") {
        // This maps and writes each block, and leaves a thin volume like any other.
        run(create(name.into(), bytes, true));
        run(Request::Unreserve { name: name.into() });
    }
    for number in (0..CROWD).filter(|_| topic == "pool-volumes") {
        run(create(format!("crowd-{number}"), 1 << 20, true));
    }
}

pub fn snapshots(rig: &mut Rig) {
    let costs = WRITTEN.map(|(name, bytes)| {
        let cost = rig.cost(1, |turn| rig.volume(&["snapshot", name, &format!("{name}-{turn}")]));
        let copy =
            rig.xoar.json(&["volume", "clone", &format!("{name}-0"), &format!("{name}-copy")]);
        assert_eq!(copy["used_bytes"], bytes, "not every block is mapped");
        cost
    });
    rig.record("pool-snapshot-4g", "snapshot", costs);
}

pub fn volumes(rig: &mut Rig) {
    let list = || {
        let count = rig.xoar.json(&["volume", "list"]).as_array().expect("an array").len();
        assert!(count > CROWD, "the pool has {count} volumes");
    };
    let each =
        |verb, first: &str, turn| rig.volume(&[verb, first, &format!("{verb}-among-{turn}")]);
    let costs = [
        ("list", rig.cost(1, |_| list())),
        ("create", rig.cost(1, |turn| rig.volume(&["create", &format!("new-{turn}"), "1G"]))),
        ("snapshot", rig.cost(1, |turn| each("snapshot", "crowd-2000", turn))),
        ("delete", rig.cost(1, |turn| rig.volume(&["delete", &format!("crowd-{turn}")]))),
    ];
    for (verb, cost) in costs {
        rig.results.add_cost(Side::Xoar, &format!("pool-4000-{verb}"), "command", cost);
    }
}
