//! What grows with a pool's size and what does not, counted in bytes that are read.

use volumes::protocol::{MAX_REPLY, encode};

use crate::*;

/// Returns the bytes that `work` reads on a pool that has just been opened, and that opening reads.
fn cost(disk: &Disk, work: impl FnOnce(&mut Pool)) -> (u64, u64) {
    disk.read_bytes.take();
    let mut pool = Pool::open(disk.clone()).unwrap();
    let opening = disk.read_bytes.take();
    work(&mut pool);
    (disk.read_bytes.take(), opening)
}

/// A terabyte of format 1 stands for one that is fully written.
fn terabyte() -> Disk {
    let disk = Disk::large(16 << 10);
    conversion::write_format_1(&disk, &[("alice", "huge", MIB, 1 << 40, 0)]);
    Pool::open(disk.clone()).unwrap();
    disk
}

#[test]
fn opening_and_a_snapshot_read_little_whatever_the_pool_holds() {
    let disk = terabyte();
    let mut pool = Pool::open(disk.clone()).unwrap();
    pool.ask(&reserve("large", 4 << 30)).unwrap();
    for number in 0..4000 {
        pool.ask(&create(&format!("volume-{number}"), 1 << 30)).unwrap();
    }
    for name in ["volume-7", "large", "huge"] {
        let (work, opening) =
            cost(&disk, |pool| drop(pool.ask(&snapshot(name, &format!("{name}.1"))).unwrap()));
        assert!(work <= 200 << 10 && opening <= 700 << 10, "{name}: {work} {opening}");
    }
}

#[test]
fn a_difference_costs_what_has_changed_and_fits_its_replies() {
    let disk = terabyte();
    let mut pool = Pool::open(disk.clone()).unwrap();
    pool.ask(&snapshot("huge", "monday")).unwrap();
    // These take more pages than are cached.
    let offsets = Vec::from_iter((0..1100).map(|number| number * 15_013 * BLOCK));
    offsets
        .iter()
        .for_each(|offset| assert_eq!(pool.write("huge", *offset, &[1; 512]), Outcome::Done));
    let changed = pool.all_ranges(alice(), "huge", Some("monday")).unwrap();
    assert_eq!(Vec::from_iter(changed.iter().map(|range| range.offset)), offsets);
    let all = pool.all_ranges(alice(), "monday", None).unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|range| range.bytes)), [1 << 40]);

    pool.ask(&snapshot("huge", "tuesday")).unwrap();
    pool.write("huge", 1 << 39, &[2; 512]);
    let (work, _) = cost(&disk, |pool| {
        assert_eq!(pool.all_ranges(alice(), "huge", Some("tuesday")).unwrap().len(), 1)
    });
    assert!(work <= 200 << 10, "{work}");

    let mut pool = Pool::open(disk).unwrap();
    pool.ask(&create("striped", volumes::MAX_BYTES)).unwrap();
    (1..500).for_each(|number| {
        _ = pool.write("striped", volumes::MAX_BYTES - number * 2 * BLOCK, &[1; 512])
    });
    let request = Request::Ranges { volume: pool.volume("striped").handle(), since: None, from: 0 };
    assert!(encode(&pool.ask(&request)).len() <= MAX_REPLY);
    assert_eq!(pool.all_ranges(alice(), "striped", None).unwrap().len(), 499);
}

#[test]
fn a_block_that_many_volumes_share_is_freed_with_the_last() {
    let mut pool = new_pool(&Disk::large(1));
    pool.put("0", 3 * BLOCK);
    for number in 1..40 {
        pool.ask(&clone("0", &number.to_string())).unwrap();
        pool.write(&number.to_string(), 0, &[number; 512]);
    }
    (0..39).for_each(|number| pool.delete(alice(), &number.to_string()).unwrap());
    assert!(pool.get("39")[512..] == pattern(3 * BLOCK as usize)[512..]);
    pool.empty();
}
