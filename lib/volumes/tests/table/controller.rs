//! Which of a controller's disks BlkBack serves, and which it may erase.

use volumes::protocol::Identity;
use volumes::{Controller, Error, Table};

use crate::disk::Disk;
use crate::{MIB, alice, import};

/// The disks' serial numbers are `0`, `1` and so on.
fn controller<const N: usize>(disks: [&Disk; N]) -> Controller<Disk> {
    let identify = |(index, disk): (usize, &Disk)| {
        disk.steps.take();
        (
            Identity { model: "model".into(), serial: index.to_string(), bytes: 4 * MIB },
            disk.clone(),
        )
    };
    Controller(disks.into_iter().enumerate().map(identify).collect())
}

fn foreign() -> Disk {
    Disk::holding(vec![7; 4 * MIB as usize])
}

fn ours() -> Disk {
    let disk = Disk::blank(4);
    import(&mut Table::format(disk.clone(), false).unwrap(), "data", 1);
    disk
}

#[test]
fn the_disk_with_the_volumes_is_found_wherever_it_is() {
    let (ours, foreign, blank) = (ours(), foreign(), Disk::blank(4));
    for disks in [[&ours, &foreign, &blank], [&foreign, &blank, &ours], [&blank, &ours, &foreign]] {
        let controller = controller(disks);
        for table in [controller.open(), controller.init(true, None)] {
            assert!(table.unwrap().find(alice(), "data").is_ok());
        }
        assert!(foreign.is_untouched() && blank.is_untouched());
    }
    assert_eq!(controller([&foreign, &ours]).init(true, Some("0")).err(), Some(Error::OtherDisk));
    assert_eq!(controller([&ours, &self::ours()]).open().err(), Some(Error::TwoTables));
}

#[test]
fn one_of_several_disks_is_erased_only_by_its_serial_number() {
    let (first, second) = (foreign(), foreign());
    let both = controller([&first, &second]);
    assert_eq!(both.init(true, None).err(), Some(Error::WhichDisk));
    assert_eq!(both.init(true, Some("2")).err(), Some(Error::NoSuchDisk));
    assert_eq!(both.init(false, Some("1")).err(), Some(Error::Foreign));
    assert!(second.is_untouched());
    both.init(true, Some("1")).unwrap();
    assert!(first.is_untouched() && Table::open(second).is_ok());
    controller([&first, &Disk::blank(4)]).init(false, None).unwrap();
    assert!(first.is_untouched());
}

#[test]
fn a_damaged_disk_of_ours_is_erased_only_by_its_serial_number() {
    let (damaged, blank) = (ours(), Disk::blank(4));
    for at in [536, 4 * MIB as usize - 488] {
        damaged.bytes.borrow_mut()[at] ^= 1;
    }
    let both = controller([&blank, &damaged]);
    for refused in [both.open(), both.init(true, None), controller([&damaged]).init(true, None)] {
        assert!(matches!(refused, Err(Error::Damaged(_))));
    }
    assert!(damaged.is_untouched() && blank.is_untouched());
    assert_eq!(both.init(true, Some("1")).unwrap().extents().count(), 0);
}
