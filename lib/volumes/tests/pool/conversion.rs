//! Disks of format 1, in which each volume is a partition.

use volumes::{Origin, Policy};

use crate::power_cuts::each_power_cut;
use crate::*;

/// Gives a disk a table as `docs/pool.md` describes it. Each partition has its owner, name, offset,
/// length and state. It needs nothing of this crate, so that it holds the conversion to the docs.
pub fn write_format_1(disk: &Disk, partitions: &[(&str, &str, u64, u64, u64)]) {
    let (sector, mut entries) = (disk.sector, vec![0; 128 * 128]);
    for ((id, entry), &(owner, name, offset, bytes, state)) in
        (1_u64..).zip(entries.chunks_mut(128)).zip(partitions)
    {
        let (spare, owner) =
            (bytes.next_multiple_of(sector) - bytes, Owner::named(owner).to_string());
        let owner = u64::from_str_radix(&owner, 16).unwrap().swap_bytes();
        let (first, last) = (offset / sector, (offset + bytes - 1) / sector);
        let words = [
            0x4d0b_6f52_b1c7_a9e4,
            0x0100_7261_6f78_389a,
            id,
            owner,
            first,
            last,
            state << 60 | spare << 48 | 77 << 3,
        ];
        entry[..56].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        entry[56..].iter_mut().step_by(2).zip(name.bytes()).for_each(|(unit, byte)| *unit = byte);
    }
    let (last, array) = (disk.size / sector - 1, entries.len() as u64 / sector);
    for (own, other, start) in [(1, last, 2), (last, 1, last - array)] {
        let sum = u64::from(crc32fast::hash(&entries));
        let (signature, guid) =
            (u64::from_le_bytes(*b"EFI PART"), u64::from_le_bytes(*b"xoarvt\x01\0"));
        let words = [
            signature,
            92 << 32 | 1 << 16,
            0,
            own,
            other,
            MIB / sector,
            last - array - 1,
            guid,
            5,
            start,
            128 << 32 | 128,
            sum,
        ];
        let mut header = words.map(u64::to_le_bytes).as_flattened().to_vec();
        let sum = crc32fast::hash(&header[..92]);
        header[16..20].copy_from_slice(&sum.to_le_bytes());
        disk.put(own * sector, &header);
        disk.put(start * sector, &entries);
    }
}

fn listing(pool: &mut Pool) -> Vec<(String, u64, bool)> {
    let all = [alice(), bob()].into_iter().flat_map(|owner| pool.volumes(owner).unwrap());
    all.map(|it| (it.name, it.bytes, it.complete)).collect()
}

#[test]
fn a_disk_of_format_1_is_converted_whenever_the_power_fails() {
    let expected = [("kernel", 11, true), ("data", MIB, true), ("half", 700, false)];
    let expected = expected.map(|(name, bytes, complete)| (name.to_owned(), bytes, complete));
    for (sample, sector) in [("disk-1.xz", 512), ("disk-1-4k.xz", 4096)] {
        let sample = Disk::sample(sample, sector);
        let check = |disk: &Disk| {
            let mut pool = Pool::open(disk.clone()).unwrap();
            assert_eq!(listing(&mut pool), expected);
            assert_eq!(pool.get("kernel"), b"hello, disk");
            let mut data = Vec::new();
            pool.export(bob(), "data", &mut data).unwrap();
            assert!(data == sample.get(2 * MIB, MIB as usize));
        };
        let disk = sample.copy();
        check(&disk);
        let steps = disk.steps.take();
        check(&disk);
        assert!(disk.is_untouched());
        if sector == 512 {
            each_power_cut(std::slice::from_ref(&sample), &steps, |cut| check(&cut[0]));
        }
    }
}

#[test]
fn a_full_disk_is_converted_and_its_volumes_can_be_snapshotted_rewritten_and_deleted() {
    let names = Vec::from_iter((0..127).map(|number| format!("volume-{number}")));
    let size = 130 << 30;
    let disk = Disk { size: 127 * size + 2 * MIB, ..Disk::large(0) };
    let partition = |(index, name)| ("alice", name, MIB + index * size, size, 0);
    write_format_1(
        &disk,
        &Vec::from_iter((0..).zip(names.iter().map(|name| &**name)).map(partition)),
    );
    (0..127).for_each(|index| disk.put(MIB + (index + 1) * size - 512, &[index as u8 + 1; 512]));
    let mut pool = Pool::open(disk.clone()).unwrap();
    pool.policy = Policy { quotas: vec![(alice(), None), (bob(), None)], overcommit: false };
    assert_eq!(pool.space(alice()).unwrap().free, 0);
    for (number, name) in (1..).zip(&names) {
        assert_eq!(pool.write(name, 0, &[number; 512]), Outcome::Done);
        pool.ask(&snapshot(name, &format!("{name}.backup"))).unwrap();
    }
    let mut pool = Pool::open(disk).unwrap();
    for (number, name) in (1..).zip(&names) {
        let volume = pool.key(&format!("{name}.backup"));
        for offset in [0, size - 512] {
            let mut data = [0; 512];
            pool.serve(&mut [Io { volume, write: false, offset, data: &mut data }]);
            assert_eq!(data, [number; 512]);
        }
        assert!(pool.volume(name).reserved && pool.volume(name).origin != Origin::default());
    }
    assert_eq!(pool.write("volume-0", 0, &[9; 512]), Outcome::Full { is_freeing: false });
    pool.delete(alice(), "volume-0.backup").unwrap();
    assert_eq!(pool.write("volume-0", 0, &[9; 512]), Outcome::Done);
    let volume = pool.volume("volume-0").handle();
    pool.ask(&Request::Delete { volume, wait: false }).unwrap();
    let used = pool.used();
    (0..10).for_each(|_| pool.reclaim().unwrap());
    assert!(pool.used() < used - 150 * MIB);
}

#[test]
fn converted_volumes_keep_their_room_and_show_nothing_that_lay_beside_them() {
    let disk = Disk::used(66);
    let scratch = ("bob", "moving", 44 * MIB, MIB, 2);
    write_format_1(
        &disk,
        &[("alice", "big", MIB, 40 * MIB, 0), ("alice", "odd", 42 * MIB, 1024, 0), scratch],
    );
    let mut pool = Pool::open(disk.clone()).unwrap();
    pool.policy = Policy { quotas: vec![(alice(), None), (bob(), None)], overcommit: false };
    let shares = [alice(), bob()].map(|owner| pool.space(owner).unwrap().share);
    assert_eq!(shares, [48 * MIB + BLOCK / 2, 8 * MIB - BLOCK / 2]);
    pool.repeat(&resize("odd", MIB));
    assert!(pool.get("odd")[1024..] == [0; MIB as usize - 1024]);
    assert!(disk.get(44 * MIB, MIB as usize) == [0; MIB as usize]);
    assert_eq!(pool.volumes(bob()), Ok(vec![]));
    pool.empty();
}
