//! Damage to the table. These tests know only that it lies in the first and last MiB of the disk.

use std::ops::Range;

use volumes::{Error, Table};

use crate::disk::Disk;
use crate::{MIB, import, pattern, read};

const END: usize = 5 * MIB as usize;

fn with_a_volume(sector: u64) -> Disk {
    let disk = Disk { sector, ..Disk::blank(5) };
    import(&mut Table::format(disk.clone(), false).unwrap(), "data", 700);
    disk.steps.take();
    disk
}

/// Zeros, and bytes that mean nothing.
fn overwritten(disk: &Disk, ranges: &[Range<usize>]) -> [Disk; 2] {
    [vec![0; MIB as usize], pattern(MIB as usize)].map(|filler| {
        let mut bytes = disk.content();
        ranges.iter().for_each(|at| bytes[at.clone()].copy_from_slice(&filler[..at.len()]));
        Disk { sector: disk.sector, ..Disk::holding(bytes) }
    })
}

#[test]
fn a_flipped_bit_in_either_copy_is_repaired_and_reported() {
    for sector in [512, 4096] {
        let disk = with_a_volume(sector);
        let (sound, size) = (disk.content(), sector as usize);
        let starts = [size, 2 * size, END - size - (16 << 10), END - size];
        for at in (446..512).chain(starts.into_iter().flat_map(|start| start..start + 130)) {
            disk.bytes.borrow_mut()[at] ^= 1 << (at % 8);
            let mut table =
                Table::open(disk.clone()).unwrap_or_else(|error| panic!("{at}: {error}"));
            assert_eq!(read(&mut table, "data"), pattern(700));
            assert!(*disk.bytes.borrow() == sound, "{at}");
            assert_eq!(table.take_repairs().len(), 1, "{at}");
        }
        assert!(Table::open(disk).unwrap().take_repairs().is_empty());
    }
}

#[test]
fn either_end_of_the_disk_can_be_lost_and_an_erase_then_keeps_the_volumes() {
    for length in [1024, 4096, 34 * 512, MIB as usize] {
        let [start, end] = [0..length, END - length..END];
        for (first, second) in [(start.clone(), end.clone()), (end, start)] {
            for disk in overwritten(&with_a_volume(512), &[first]) {
                assert_eq!(
                    read(&mut Table::format(disk.clone(), true).unwrap(), "data"),
                    pattern(700)
                );
                // The repair has made that end whole again.
                for disk in overwritten(&disk, std::slice::from_ref(&second)) {
                    assert_eq!(read(&mut Table::open(disk).unwrap(), "data"), pattern(700));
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
                let error = Table::format(disk.clone(), false).err();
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
    disk.bytes.borrow_mut()[1080..1082].copy_from_slice(b"\x53\xef");
    let error = Table::format(disk.clone(), false).err().unwrap().to_string();
    assert!(error.contains("an ext filesystem lies over"), "{error}");
    assert!(disk.is_untouched());
}

#[test]
fn a_sector_that_cannot_be_read_gives_way_to_the_other_copy() {
    for at in [0, 512, 1024, 5 * MIB - 512] {
        let disk = Disk { unreadable: Some(at), ..with_a_volume(512) };
        assert_eq!(read(&mut Table::open(disk).unwrap(), "data"), pattern(700));
    }
}
