//! Which of a controller's disks make up the pool, and which may be erased.

use volumes::Controller;
use volumes::protocol::Content;

use crate::disk::Disk;
use crate::{Alice, Error, MIB, alice, new_pool, pattern};

/// The disks' serial numbers are `0`, `1` and so on.
fn controller<const N: usize>(disks: [&Disk; N]) -> Controller<Disk> {
    disks.iter().for_each(|disk| drop(disk.steps.take()));
    Controller::of(disks.map(Disk::clone))
}

fn contents(controller: &Controller<Disk>) -> Vec<Content> {
    controller.drives(controller.open().as_ref()).iter().map(|drive| drive.content).collect()
}

fn foreign() -> Disk {
    let disk = Disk::blank(8);
    disk.put(0, &[7; 4096]);
    disk
}

fn ours() -> Disk {
    let disk = Disk::blank(8);
    new_pool(&disk).put("data", 1);
    disk
}

#[test]
fn the_disk_with_the_volumes_is_found_wherever_it_is() {
    let (ours, foreign, blank) = (ours(), foreign(), Disk::blank(4));
    for disks in [[&ours, &foreign, &blank], [&foreign, &blank, &ours], [&blank, &ours, &foreign]] {
        assert_eq!(controller(disks).open().unwrap().get("data"), [1]);
        assert!(foreign.is_untouched() && blank.is_untouched());
    }
    assert_eq!(controller([&foreign, &ours]).init(true, None).unwrap().get("data"), [1]);
    assert!(foreign.is_untouched());
    let other = self::ours();
    assert_eq!(controller([&ours, &other]).init(true, Some("1")).err(), Some(Error::TwoTables));
    assert!(other.is_untouched());
}

#[test]
fn a_pool_spans_the_disks_that_it_is_given_and_needs_them_all() {
    let (first, second, third) = (ours(), Disk { sector: 4096, ..Disk::used(10) }, foreign());
    let mut pool = controller([&second, &third, &first]).init(false, None).unwrap();
    assert!(third.is_untouched() && pool.space(alice()).unwrap().size > 12 * MIB);
    let mut pool = controller([&second, &third, &first]).init(true, Some("1")).unwrap();
    pool.put("wide", 16 * MIB);
    let all = controller([&third, &second, &first]);
    assert!(all.open().unwrap().get("wide") == pattern(16 * MIB as usize));
    assert_eq!(contents(&all), [Content::Volumes; 3]);

    let blank = Disk::blank(8);
    for (number, [one, other]) in
        (1..).zip([[&second, &third], [&first, &third], [&first, &second]])
    {
        let rest = controller([one, other, &blank]);
        for refused in [rest.open(), rest.init(true, None), rest.init(true, Some("2"))] {
            assert_eq!(refused.err(), Some(Error::MissingDisk(number)));
        }
        assert!([one, other, &blank].iter().all(|disk| disk.is_untouched()));
    }
    // Erasing one disk of a broken pool gives up all of it, and a disk that comes back is no harm.
    controller([&first, &second]).init(true, Some("1")).unwrap();
    assert_eq!(contents(&all), [Content::Damaged, Content::Volumes, Content::Blank]);
    assert_eq!(all.init(false, Some("0")).err(), Some(Error::OtherDisk));
}

#[test]
fn a_disk_that_has_grown_gives_the_pool_its_new_room() {
    let grown = Disk { size: 40 * MIB, ..ours() };
    controller([&grown]).open().unwrap().put("more", 25 * MIB);
    assert_eq!(controller([&grown]).open().unwrap().get("data"), [1]);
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
    assert!(first.is_untouched() && controller([&second]).open().is_ok());
    controller([&first, &Disk::blank(4)]).init(false, None).unwrap();
    assert!(first.is_untouched());
}

#[test]
fn a_damaged_disk_of_ours_is_erased_only_by_its_serial_number() {
    let (damaged, blank) = (ours(), Disk::blank(4));
    for at in [536, 8 * MIB - 488] {
        damaged.flip(at);
    }
    let both = controller([&blank, &damaged]);
    for refused in [both.open(), both.init(true, None), controller([&damaged]).init(true, None)] {
        assert!(matches!(refused, Err(Error::Damaged(_))));
    }
    assert!(damaged.is_untouched() && blank.is_untouched());
    assert_eq!(both.init(true, Some("1")).unwrap().volumes(alice()), Ok(vec![]));
}
