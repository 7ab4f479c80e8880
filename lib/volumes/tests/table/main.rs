//! Requests to the volume table, on a disk in memory.

mod controller;
mod damage;
mod disk;
mod format;
mod power_cuts;

use disk::Disk;
use volumes::protocol::{Answer, Handle, PAGE, Page, Pair, Request};
use volumes::{Error, Extent, Host, MAX_VOLUMES, Medium, Origin, Owner, Progress, Table, Use};

const MIB: u64 = 1 << 20;

/// Pauses as often as it can, with every volume in the given use.
struct Busy(Use);

impl Host for Busy {
    fn use_of(&self, _: &Extent) -> Use {
        self.0
    }

    fn should_pause(&self) -> bool {
        true
    }
}

fn alice() -> Owner {
    Owner::named("alice")
}

fn create(name: &str, bytes: u64, complete: bool) -> Request {
    Request::Create { name: name.into(), bytes, complete, reserved: false }
}

fn copy(source: &str, name: &str) -> Request {
    Request::Copy { pairs: vec![Pair::new(source, name)], read_only: false, complete: true }
}

fn delete(id: u64) -> Request {
    Request::Delete { volume: Handle { name: "".into(), id }, wait: true }
}

fn resize(name: &str, bytes: u64) -> Request {
    Request::Resize { name: name.into(), bytes }
}

fn pattern(bytes: usize) -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(bytes / 251 + 1)[..bytes].to_vec()
}

fn create_zeros(table: &mut Table<impl Medium>, name: &str, bytes: u64) -> Result<(), Error> {
    table.run(alice(), &create(name, bytes, true)).map(drop)
}

fn import(table: &mut Table<impl Medium>, name: &str, bytes: usize) {
    table.import(alice(), name, bytes as u64, &pattern(bytes)[..]).unwrap();
}

fn read(table: &mut Table<impl Medium>, name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.export(alice(), name, &mut bytes).unwrap();
    bytes
}

fn finish(table: &mut Table<Disk>, request: &Request) {
    while table.apply(alice(), 7, request, &Busy(Use::Unused)).unwrap() == Progress::Unfinished {}
}

#[test]
fn a_new_or_grown_volume_never_shows_earlier_bytes() {
    for sector in [512, 4096] {
        let mut table = Table::format(Disk { sector, ..Disk::used(12) }, false).unwrap();
        import(&mut table, "old", 3_000_000);
        table.delete(alice(), "old").unwrap();
        create_zeros(&mut table, "new", 700).unwrap();
        for (bytes, neighbour) in [(700, "a"), (MIB, "b"), (5 * MIB + 1, "c")] {
            finish(&mut table, &resize("new", bytes));
            assert!(read(&mut table, "new") == vec![0; bytes as usize]);
            import(&mut table, neighbour, 1);
        }
    }
}

#[test]
fn a_volume_keeps_its_exact_length_and_its_bytes_when_it_moves() {
    let disk = Disk::used(8);
    let mut table = Table::format(disk.clone(), false).unwrap();
    import(&mut table, "kernel", 600_001);
    import(&mut table, "neighbour", 1);
    assert!(read(&mut Table::open(disk).unwrap(), "kernel") == pattern(600_001));
    finish(&mut table, &resize("kernel", 2 * MIB));
    let mut expected = pattern(600_001);
    expected.resize(2 * MIB as usize, 0);
    assert!(read(&mut table, "kernel") == expected);
    assert_eq!(table.space().free, 3 * MIB);
    let refused = table.run(alice(), &resize("kernel", 5));
    assert!(matches!(refused, Err(Error::WouldShrink { .. })));
}

#[test]
fn an_interrupted_import_is_not_usable_and_can_be_made_again() {
    let disk = Disk::blank(4);
    let mut table = Table::format(disk.clone(), false).unwrap();
    assert!(table.import(alice(), "image", 2 * MIB, &pattern(400_000)[..]).is_err());
    let mut table = Table::open(disk).unwrap();
    assert_eq!(table.find_complete(alice(), "image"), Err(Error::Incomplete("image".into())));
    let clone = crate::copy("image", "copy");
    assert_eq!(table.run(alice(), &clone), Err(Error::Incomplete("image".into())));
    import(&mut table, "image", 2 * MIB as usize);
    assert_eq!(create_zeros(&mut table, "image", 1), Err(Error::Exists("image".into())));
}

#[test]
fn a_deleted_volume_leaves_none_of_its_bytes_on_the_disk() {
    let clone = crate::copy("secret", "copy");
    for sector in [512, 4096] {
        let disk = Disk { sector, ..Disk::blank(24) };
        let mut table = Table::format(disk.clone(), false).unwrap();
        // An import that is replaced, a move, and a copy that is given up all leave a place.
        assert!(table.import(alice(), "secret", MIB, &pattern(600_000)[..]).is_err());
        import(&mut table, "secret", 300_001);
        create_zeros(&mut table, "neighbour", 1).unwrap();
        finish(&mut table, &resize("secret", 2 * MIB));
        assert_eq!(table.apply(alice(), 8, &clone, &Busy(Use::Unused)), Ok(Progress::Unfinished));
        let id = table.find(alice(), "secret").unwrap().id;
        finish(&mut table, &crate::delete(id));
        let room = &disk.bytes.borrow()[MIB as usize..23 * MIB as usize];
        assert!(room == vec![0; room.len()]);
        assert_eq!(table.space().free, 21 * MIB);
    }
}

#[test]
fn a_volume_that_is_half_deleted_is_of_no_use() {
    let disk = Disk::blank(20);
    let mut table = Table::format(disk.clone(), false).unwrap();
    create_zeros(&mut table, "large", 17 * MIB).unwrap();
    let delete = crate::delete(table.find(alice(), "large").unwrap().id);
    assert_eq!(table.apply(alice(), 1, &delete, &Busy(Use::Unused)), Ok(Progress::Unfinished));
    let mut table = Table::open(disk).unwrap();
    assert_eq!(table.find_complete(alice(), "large"), Err(Error::Incomplete("large".into())));
    finish(&mut table, &delete);
    assert_eq!(table.extents().count(), 0);
}

#[test]
fn a_volume_remembers_its_path_and_its_clone_has_none() {
    let (disk, origin) = (Disk::blank(8), Origin::written("/xen/elm/disk"));
    let mut table = Table::format(disk.clone(), false).unwrap();
    import(&mut table, "disk", 700);
    let id = table.find(alice(), "disk").unwrap().id;
    table
        .run(alice(), &Request::SetOrigin { volume: Handle { name: "".into(), id }, origin })
        .unwrap();
    finish(&mut table, &crate::copy("disk", "copy"));
    table.run(alice(), &resize("disk", MIB + 1)).unwrap();
    let table = Table::open(disk).unwrap();
    let found = ["disk", "copy"].map(|name| table.find(alice(), name).unwrap());
    assert_eq!(
        found.map(|it| (it.origin, it.bytes)),
        [(origin, MIB + 1), (Origin::default(), 700)]
    );
}

#[test]
fn a_part_of_a_large_sector_is_written_without_harm_to_the_rest() {
    let mut expected = pattern(16 << 10);
    let mut disk = Disk { sector: 4096, ..Disk::holding(expected.clone()) };
    for (first, count) in (0..16).flat_map(|first| (1..=16).map(move |count| (first, count))) {
        let (offset, new) = (first * 512, vec![(first * 16 + count) as u8; count * 512]);
        let mut old = new.clone();
        disk.read_part(offset as u64, &mut old).unwrap();
        assert!(old == expected[offset..][..new.len()]);
        disk.write_part(offset as u64, &new).unwrap();
        expected[offset..][..new.len()].copy_from_slice(&new);
        assert!(disk.content() == expected);
    }
}

#[test]
fn another_owner_can_neither_see_nor_touch_a_volume() {
    let (mut table, bob) = (Table::format(Disk::blank(6), false).unwrap(), Owner::named("bob"));
    import(&mut table, "secret", 100);
    let (name, id) = (String::from("secret"), table.find(alice(), "secret").unwrap().id);
    assert_eq!(
        table.run(bob, &Request::List { from: 0 }),
        Ok(Answer::List(Page { items: vec![], next: None }))
    );
    for request in
        [Request::Find { name: name.clone() }, crate::copy(&name, "copy"), resize(&name, 200)]
    {
        assert_eq!(table.run(bob, &request), Err(Error::NotFound(name.clone())));
    }
    table.run(bob, &crate::delete(id)).unwrap();
    table.apply(bob, id, &create(&name, 1, true), &Busy(Use::Unused)).unwrap();
    assert_eq!(table.extents().count(), 2);
    assert_eq!(read(&mut table, "secret"), pattern(100));
}

#[test]
fn a_volume_in_use_stays_as_it_is() {
    let mut table = Table::format(Disk::blank(6), false).unwrap();
    import(&mut table, "a", 100);
    let clone = crate::copy("a", "b");
    let delete = crate::delete(table.find(alice(), "a").unwrap().id);
    for (request, used) in
        [(&delete, Use::Read), (&resize("a", 200), Use::Read), (&clone, Use::Write)]
    {
        assert_eq!(table.apply(alice(), 1, request, &Busy(used)), Err(Error::InUse("a".into())));
    }
    assert!(table.apply(alice(), 1, &clone, &Busy(Use::Read)).is_ok());
}

#[test]
fn limits_are_refused() {
    let mut table = Table::format(Disk::blank(MAX_VOLUMES as u64 + 3), false).unwrap();
    for name in ["", "a/b", "-a", "..", "a b", "é", &"x".repeat(37)] {
        assert!(matches!(create_zeros(&mut table, name, 1), Err(Error::BadName(_))), "{name}");
    }
    assert_eq!(create_zeros(&mut table, "a", 0), Err(Error::Empty));
    assert!(matches!(create_zeros(&mut table, "a", u64::MAX), Err(Error::NoSpace { .. })));
    for number in 0..MAX_VOLUMES {
        create_zeros(&mut table, &format!("{number:036}"), 1).unwrap();
    }
    assert_eq!(create_zeros(&mut table, "a", 1), Err(Error::TooMany));
    let refused = table.run(alice(), &resize(&"0".repeat(36), u64::MAX));
    assert!(matches!(refused, Err(Error::NoSpace { .. })));
    for id in Vec::from_iter(table.extents().take(PAGE).map(|extent| extent.id)) {
        table
            .run(
                alice(),
                &Request::SetOrigin {
                    volume: Handle { name: "".into(), id },
                    origin: Origin::written("/a/b"),
                },
            )
            .unwrap();
    }
    let page = table.run(alice(), &Request::List { from: 0 });
    assert!(volumes::protocol::encode(&page).len() < 2048, "a page must fit a XenStore node");
}

#[test]
fn a_disk_is_written_only_on_request_and_other_data_is_refused() {
    let blank = Disk::blank(4);
    assert_eq!(Table::open(blank.clone()).err(), Some(Error::Blank));
    assert!(blank.steps.borrow().is_empty());

    for (offset, disk) in [(1080, Disk::blank(4)), (4 * MIB - 1, Disk::blank(4))] {
        disk.bytes.borrow_mut()[offset as usize] = 0x53;
        assert_eq!(Table::open(disk.clone()).err(), Some(Error::Foreign));
        assert_eq!(Table::format(disk.clone(), false).err(), Some(Error::Foreign));
        assert!(disk.steps.borrow().is_empty());
        import(&mut Table::format(disk.clone(), true).unwrap(), "kept", 1);
        assert!(Table::format(disk, true).unwrap().find(alice(), "kept").is_ok());
    }
}
