//! The spool on a file: wrapping, reopening, torn writes and a disk that lies.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use audit_db::Record;
use audit_db::spool::{Error, Spool};

use crate::history::Boot;

pub fn volume(records: u32) -> File {
    let file = tempfile::tempfile().unwrap();
    file.set_len(Spool::bytes_for(records)).unwrap();
    file
}

pub fn open(volume: &File) -> Spool {
    Spool::open(volume.try_clone().unwrap(), b"secret", &[]).unwrap()
}

#[test]
fn records_keep_their_order_through_wrapping_and_reopening() {
    let (volume, records) = (volume(5), Boot::new(1, 0).records);
    let (mut added, mut removed) = (0, 0);
    for (add, remove) in [(3, 2), (9, 1), (1, 5), (2, 0), (9, 3), (2, 4)] {
        let stored = open(&volume).add(&records[added..(added + add).min(records.len())]).unwrap();
        assert_eq!(stored, add.min(5 - (added - removed)));
        added += stored;
        assert_eq!(open(&volume).oldest(100).unwrap(), records[removed..added]);
        open(&volume).remove(remove).unwrap();
        removed += remove;
    }
    assert!(open(&volume).is_empty());
}

#[test]
fn the_largest_record_fits() {
    let mut boot = Boot::new(1, 0);
    let party =
        audit_db::Party { serial: u64::MAX, domid: u16::MAX, class: 255, name: "n".repeat(64) };
    let record = boot.add("link", Some(&party), Some(&party));
    (record.actor, record.detail) = (Some(party), "d".repeat(64));
    (record.sequence, record.time_ns, record.count, record.kind.0) =
        (u64::MAX, u64::MAX, u32::MAX, u32::MAX);
    assert_eq!(open(&volume(1)).add(std::slice::from_ref(record)).unwrap(), 1);
}

#[test]
fn a_torn_header_repeats_records_and_loses_none() {
    let records = &Boot::new(1, 0).records[..4];
    let left = [0, 4096].map(|header| {
        let volume = volume(8);
        let mut spool = open(&volume);
        spool.add(records).unwrap();
        spool.remove(2).unwrap();
        volume.write_all_at(&[0xff; 100], header + 12).unwrap();
        open(&volume).oldest(100).unwrap()
    });
    assert_eq!(left, [&records[2..], records]);
}

#[test]
fn the_disk_cannot_change_or_move_a_record() {
    let records = &Boot::new(1, 0).records[..4];
    let volume = volume(8);
    let mut spool = open(&volume);
    spool.add(records).unwrap();
    let mut sector = [0; 512];
    volume.read_exact_at(&mut sector, Spool::bytes_for(3)).unwrap();
    volume.write_all_at(&sector, Spool::bytes_for(2)).unwrap();
    assert_eq!(open(&volume).oldest(100).unwrap(), records[..2]);

    volume.write_all_at(&[9], Spool::bytes_for(1) + 16).unwrap();
    assert_eq!(spool.oldest(100).unwrap(), [records[0].clone(), records[3].clone()]);
}

#[test]
fn a_spool_with_another_key_is_left_as_it_is() {
    let (volume, records) = (volume(8), &Boot::new(1, 0).records[..4]);
    open(&volume).add(records).unwrap();
    let rekeyed = Spool::open(volume.try_clone().unwrap(), b"another secret", &[]);
    assert!(matches!(rekeyed, Err(audit_db::spool::Error::OtherKey)));
    assert_eq!(open(&volume).oldest(100).unwrap(), records);
}

#[test]
fn a_flipped_bit_costs_only_the_records_beside_it() {
    let records = Boot::new(1, 0).records;
    // In a record, in its code, and in each header of a spool that has wrapped.
    let slot = Spool::bytes_for(5);
    for (offset, lost) in [(slot + 20, 5..6), (slot + 500, 5..7), (12, 0..0), (4096 + 12, 0..0)] {
        let volume = volume(12);
        let mut spool = open(&volume);
        spool.add(&records[..12]).unwrap();
        assert_eq!(spool.make_room(2).unwrap(), 2);
        spool.add(&records[12..14]).unwrap();
        let mut byte = [0];
        volume.read_exact_at(&mut byte, offset).unwrap();
        volume.write_all_at(&[byte[0] ^ 1], offset).unwrap();
        let left =
            (2..14).filter(|index| !lost.contains(index)).map(|index| records[index].clone());
        assert_eq!(open(&volume).oldest(100).unwrap(), Vec::from_iter(left), "at {offset}");
    }
}

/// `count` records of each of two boots.
fn two_boots(count: u64) -> Vec<Record> {
    let boot = |number| {
        let first = Boot::new(number, 0).records.remove(0);
        (1..=count).map(move |sequence| Record { sequence, ..first.clone() })
    };
    boot(1).chain(boot(2)).collect()
}

fn damage(volume: &File, slots: Range<u32>) {
    let noise = vec![0x5a; slots.len() * 512];
    volume.write_all_at(&noise, Spool::bytes_for(slots.start)).unwrap();
}

#[test]
fn damage_of_any_place_and_size_costs_no_later_record() {
    let records = two_boots(400);
    // The oldest record, the end of a boot, the start of the next, and most of both.
    for slots in [0..1, 399..400, 400..401, 0..700, 20..790] {
        let volume = volume(1000);
        records.chunks(400).for_each(|boot| assert_eq!(open(&volume).add(boot).unwrap(), 400));
        damage(&volume, slots.clone());
        // A record's code covers the sector before it.
        let (before, after) = (..slots.start as usize, slots.end as usize + 1..);
        let left = [&records[before], &records[after]].concat();
        assert!(open(&volume).oldest(1000).unwrap() == left, "{slots:?}");
    }
}

#[test]
fn no_record_returns_from_an_earlier_round_or_a_torn_write() {
    let (volume, records) = (volume(1000), two_boots(400));
    let mut spool = open(&volume);
    spool.add(&records[..20]).unwrap();
    spool.remove(20).unwrap();
    spool.add(&records[20..24]).unwrap();
    assert_eq!(open(&volume).oldest(1000).unwrap(), records[20..24]);

    // The power fails in a write of which only the end reaches the disk, and no header.
    let mut headers = [0; 8192];
    let mut spool = open(&volume);
    volume.read_exact_at(&mut headers, 0).unwrap();
    spool.add(&records[24..400]).unwrap();
    volume.write_all_at(&headers, 0).unwrap();
    damage(&volume, 4..300);
    open(&volume).add(&records[400..600]).unwrap();
    assert!(open(&volume).oldest(1000).unwrap() == [&records[20..24], &records[400..600]].concat());
}

#[test]
fn records_that_come_again_after_a_rollback_are_stored_once() {
    let (volume, records) = (volume(8), Boot::new(1, 0).records);
    open(&volume).add(&records[..4]).unwrap();
    // One of them was torn.
    volume.write_all_at(&[0xff], Spool::bytes_for(2) + 1).unwrap();
    open(&volume).add(&records[1..6]).unwrap();
    assert_eq!(open(&volume).oldest(100).unwrap(), records[..6]);
}

#[test]
fn a_newer_spool_and_other_data_are_left_alone() {
    let volume = volume(8);
    let attempt = || Spool::open(volume.try_clone().unwrap(), b"secret", &[]).err();
    volume.write_all_at(b"somebody's disk", 0).unwrap();
    assert!(matches!(attempt(), Some(Error::Foreign)));
    volume.write_all_at(b"XoarSpl\0\x03", 0).unwrap();
    assert!(matches!(attempt(), Some(Error::Newer(3))));
}
