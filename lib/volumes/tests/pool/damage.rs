//! Damage to the partition table, which lies at the disk's ends, and to the pool's records.

use std::ops::Range;

use crate::*;

const END: usize = 8 * MIB as usize;

fn with_a_volume(sector: u64) -> Disk {
    let disk = Disk { sector, ..Disk::blank(8) };
    new_pool(&disk).put("data", 700);
    disk.steps.take();
    disk
}

/// Zeros, and bytes that mean nothing.
fn overwritten(disk: &Disk, ranges: &[Range<usize>]) -> [Disk; 2] {
    [vec![0; MIB as usize], pattern(MIB as usize)].map(|filler| {
        let copy = disk.copy();
        ranges.iter().for_each(|at| copy.put(at.start as u64, &filler[..at.len()]));
        copy
    })
}

#[test]
fn a_flipped_bit_in_either_copy_is_repaired_and_reported() {
    for sector in [512, 4096] {
        let disk = with_a_volume(sector);
        let ends = || [0, END as u64 - (32 << 10)].map(|at| disk.get(at, 32 << 10));
        let (sound, size) = (ends(), sector as usize);
        let starts = [size, 2 * size, END - size - (16 << 10), END - size];
        for at in (446..512).chain(starts.into_iter().flat_map(|start| start..start + 130)) {
            disk.flip(at as u64);
            let mut pool = Pool::open(disk.clone()).unwrap_or_else(|error| panic!("{at}: {error}"));
            assert_eq!(pool.get("data"), pattern(700));
            assert!(ends() == sound, "{at}");
            assert_eq!(pool.take_repairs().len(), 1, "{at}");
        }
        assert!(Pool::open(disk).unwrap().take_repairs().is_empty());
    }
}

#[test]
fn either_end_of_the_disk_can_be_lost_and_an_erase_then_keeps_the_volumes() {
    for length in [1024, 4096, 34 * 512, MIB as usize] {
        let [start, end] = [0..length, END - length..END];
        for (first, second) in [(start.clone(), end.clone()), (end, start)] {
            for disk in overwritten(&with_a_volume(512), &[first]) {
                assert_eq!(Pool::format(disk.clone(), true).unwrap().get("data"), pattern(700));
                // The repair has made that end whole again.
                for disk in overwritten(&disk, std::slice::from_ref(&second)) {
                    assert_eq!(Pool::open(disk).unwrap().get("data"), pattern(700));
                }
            }
        }
    }
}

#[test]
fn with_both_copies_lost_a_disk_is_damaged_and_never_foreign_or_blank() {
    for sector in [512, 4096] {
        let size = sector as usize;
        let starts = [size + 24..size + 32, 2 * size..2 * size + 8, 0..32 << 10, 0..MIB as usize];
        let ends = [END - size..END, END - size - (16 << 10)..END - size, END - (32 << 10)..END];
        for (start, end) in starts.iter().flat_map(|start| ends.iter().map(move |end| (start, end)))
        {
            for disk in overwritten(&with_a_volume(sector), &[start.clone(), end.clone()]) {
                let error = Pool::format(disk.clone(), false).err();
                assert!(matches!(error, Some(Error::Damaged(_))), "{start:?} {end:?}: {error:?}");
                assert!(!error.unwrap().to_string().contains("erase"));
                assert!(disk.is_untouched());
            }
        }
    }
}

#[test]
fn a_filesystem_that_was_made_over_the_table_is_not_harmed_by_a_repair() {
    let [disk, _] = overwritten(&with_a_volume(512), &[0..512, 512..4096]);
    disk.put(1080, b"\x53\xef");
    let error = Pool::format(disk.clone(), false).err().unwrap().to_string();
    assert!(error.contains("an ext filesystem lies over"), "{error}");
    assert!(disk.is_untouched());
}

#[test]
fn a_sector_that_cannot_be_read_gives_way_to_the_other_copy() {
    for at in [0, 512, 1024, 8 * MIB - 512] {
        let disk = Disk { unreadable: Some(at), ..with_a_volume(512) };
        assert_eq!(Pool::open(disk).unwrap().get("data"), pattern(700));
    }
}

/// Returns a disk with records both in their pages and in the log, and the offsets of all pages.
fn with_records() -> (Disk, Vec<u64>) {
    let disk = Disk::blank(8);
    let mut pool = new_pool(&disk);
    pool.put("data", 3 * BLOCK);
    pool.ask(&snapshot("data", "then")).unwrap();
    (0..60).for_each(|number| drop(pool.ask(&create(&number.to_string(), 1)).unwrap()));
    pool.write("data", 0, &pattern(512));
    let mut pages = disk.find(|piece| piece != [0; 4096]);
    pages.retain(|at| (2 * MIB..7 * MIB).contains(at) && at % 8192 == 0);
    (disk.copy(), pages)
}

/// Returns the parts that were repaired, unless the pool finds that it is damaged.
fn read_all(disk: &Disk) -> Result<Vec<&'static str>, Error> {
    let mut pool = Pool::open(disk.clone())?;
    assert_eq!(pool.volumes(alice())?.len(), 62);
    for name in ["data", "then"] {
        let mut bytes = Vec::new();
        pool.export(alice(), name, &mut bytes)?;
        assert!(bytes == pattern(3 * BLOCK as usize));
    }
    assert_eq!(pool.all_ranges(alice(), "data", Some("then"))?.len(), 1);
    Ok(pool.take_repairs())
}

#[test]
fn damage_to_one_copy_of_any_page_is_repaired_and_to_both_never_reads_as_blank() {
    let ((sound, pages), mut repaired, mut refused) = (with_records(), 0, 0);
    for page in pages {
        let disk = sound.copy();
        disk.flip(page + page / 8192 * 1237 % 8192);
        if !read_all(&disk).unwrap().is_empty() {
            assert!(disk.get(page, 4096) == disk.get(page + 4096, 4096));
            repaired += 1;
        }
        read_all(&Disk { unreadable: Some(page), ..sound.copy() }).unwrap();

        let disk = sound.copy();
        disk.put(page, &[0; 8192]);
        // A page that nothing needs may be lost, but what is read is never wrong.
        match read_all(&disk) {
            Err(Error::Damaged(_)) => refused += 1,
            other => drop(other.unwrap()),
        }
    }
    assert!(repaired >= 20 && refused == repaired, "{repaired} {refused}");
}

#[test]
fn a_record_of_the_log_that_the_drive_has_lost_is_noticed() {
    let (disk, _) = with_records();
    let (before, mut pool) = (disk.copy(), Pool::open(disk.clone()).unwrap());
    ["one", "two"].into_iter().for_each(|name| drop(pool.ask(&create(name, 1)).unwrap()));
    let mut writes = disk.steps.take().into_iter().filter_map(|step| match step {
        crate::disk::Step::Write(_, offset, bytes) => Some((offset, bytes)),
        _ => None,
    });
    let (offset, second) = writes.next_back().unwrap();
    before.put(offset, &second);
    assert!(matches!(Pool::open(before), Err(Error::Damaged(_))));
}
