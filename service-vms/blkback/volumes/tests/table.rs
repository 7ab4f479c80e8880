//! The volume table on a disk in memory that can lose power, and on a file that `sfdisk` reads.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::process::Command;
use std::rc::Rc;

use volumes::protocol::{Answer, Request};
use volumes::{Error, Extent, Host, Image, MAX_VOLUMES, Medium, Owner, Progress, Table, Use};

const MIB: u64 = 1 << 20;

enum Step {
    Write(u64, Vec<u8>),
    Flush,
}

/// A disk that records what is done to it.
#[derive(Clone)]
struct Disk {
    bytes: Rc<RefCell<Vec<u8>>>,
    steps: Rc<RefCell<Vec<Step>>>,
    sector: u64,
}

impl Disk {
    fn holding(bytes: Vec<u8>) -> Self {
        Self { bytes: Rc::new(bytes.into()), steps: Rc::default(), sector: 512 }
    }

    fn blank(mib: u64) -> Self {
        Self::holding(vec![0; (mib * MIB) as usize])
    }

    /// Blank at both ends, and full of an earlier user's bytes in between.
    fn used(mib: u64) -> Self {
        let disk = Self::blank(mib);
        disk.bytes.borrow_mut()[MIB as usize..((mib - 1) * MIB) as usize].fill(0xee);
        disk
    }

    fn content(&self) -> Vec<u8> {
        self.bytes.borrow().clone()
    }
}

impl Medium for Disk {
    fn bytes(&mut self) -> io::Result<u64> {
        Ok(self.bytes.borrow().len() as u64)
    }

    fn sector_size(&self) -> u64 {
        self.sector
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        assert_eq!((offset | buffer.len() as u64) % self.sector, 0);
        buffer.copy_from_slice(&self.bytes.borrow()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        assert_eq!((offset | bytes.len() as u64) % self.sector, 0);
        self.bytes.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        self.steps.borrow_mut().push(Step::Write(offset, bytes.into()));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.steps.borrow_mut().push(Step::Flush);
        Ok(())
    }
}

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
    Request::Create { name: name.into(), bytes, complete }
}

fn resize(name: &str, bytes: u64, shrink: bool) -> Request {
    Request::Resize { name: name.into(), bytes, shrink }
}

fn pattern(bytes: usize) -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(bytes / 251 + 1)[..bytes].to_vec()
}

fn import(table: &mut Table<impl Medium>, name: &str, bytes: usize) {
    table.import(alice(), name, bytes as u64, &pattern(bytes)[..]).unwrap();
}

fn read(table: &mut Table<impl Medium>, name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.export(alice(), name, &mut bytes).unwrap();
    bytes
}

type Volumes = Vec<(String, Vec<u8>)>;

fn volumes(table: &mut Table<Disk>) -> Volumes {
    let mut names: Vec<_> = table.extents().map(|extent| extent.name.clone()).collect();
    names.sort();
    names.into_iter().map(|name| (name.clone(), read(table, &name))).collect()
}

fn finish(table: &mut Table<Disk>, request: &Request) {
    while table.apply(alice(), 7, request, &Busy(Use::Unused)).unwrap() == Progress::Unfinished {}
}

/// Calls `check` with what a power cut can leave of `steps`: all up to some flush, and of the
/// writes after it any selection, whole or cut after their first sector. A rollback leaves a
/// prefix of the writes, which is among these.
fn each_power_cut(mut flushed: Vec<u8>, steps: &[Step], mut check: impl FnMut(Disk)) {
    for unflushed in steps.split(|step| matches!(step, Step::Flush)) {
        let outcome = |mut selection: usize| {
            let mut bytes = flushed.clone();
            for step in unflushed {
                let Step::Write(offset, data) = step else { unreachable!() };
                let length = [0, 512, data.len()][selection % 3];
                bytes[*offset as usize..][..length].copy_from_slice(&data[..length]);
                selection /= 3;
            }
            bytes
        };
        let selections = 3_usize.pow(unflushed.len() as u32);
        (1..selections).for_each(|selection| check(Disk::holding(outcome(selection))));
        flushed = outcome(selections - 1);
    }
}

#[test]
fn a_power_cut_at_any_point_leaves_the_old_volumes_or_the_new() {
    let disk = Disk::used(6);
    let mut table = Table::format(disk.clone(), false).unwrap();
    import(&mut table, "first", 300_000);
    import(&mut table, "second", 1000);
    let id = table.find(alice(), "second").unwrap().id;
    let prepared = disk.content();
    for request in [
        create("new", 5000, true),
        Request::Clone { source: "first".into(), name: "copy".into() },
        resize("second", 200_000, false),
        resize("first", MIB + 1, false),
        resize("first", 10, true),
        Request::Delete { id },
    ] {
        let disk = Disk::holding(prepared.clone());
        let mut table = Table::open(disk.clone()).unwrap();
        // An update that was acknowledged just before must not be lost either.
        table.run(alice(), &resize("second", 900, true)).unwrap();
        let (start, _) = (disk.content(), disk.steps.take());
        let before = volumes(&mut table);
        finish(&mut table, &request);
        let after = volumes(&mut table);
        assert!(before != after);
        each_power_cut(start, &disk.steps.borrow(), |cut| {
            let left = cut.content();
            let mut table = Table::open(cut.clone()).unwrap();
            let found = volumes(&mut table);
            assert!(found == before || found == after, "{request:?}");
            // Nor does a second cut, during the repair that opening makes.
            each_power_cut(left, &cut.steps.take(), |again| {
                assert!(volumes(&mut Table::open(again).unwrap()) == found, "{request:?}");
            });
            finish(&mut table, &request);
            assert!(volumes(&mut table) == after, "{request:?} repeated");
        });
    }
}

#[test]
fn a_power_cut_leaves_a_disk_that_can_still_be_initialised() {
    let disk = Disk::blank(4);
    Table::format(disk.clone(), false).unwrap();
    each_power_cut(Disk::blank(4).content(), &disk.steps.borrow(), |cut| {
        Table::format(cut, false).unwrap().create(alice(), "a", 1).unwrap();
    });
}

#[test]
fn a_new_or_grown_volume_never_shows_earlier_bytes() {
    for sector in [512, 4096] {
        let mut table = Table::format(Disk { sector, ..Disk::used(12) }, false).unwrap();
        import(&mut table, "old", 3_000_000);
        table.delete(alice(), "old").unwrap();
        table.create(alice(), "new", 700).unwrap();
        for (bytes, neighbour) in [(700, "a"), (MIB, "b"), (5 * MIB + 1, "c")] {
            finish(&mut table, &resize("new", bytes, false));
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
    finish(&mut table, &resize("kernel", 2 * MIB, false));
    let mut expected = pattern(600_001);
    expected.resize(2 * MIB as usize, 0);
    assert!(read(&mut table, "kernel") == expected);
    assert_eq!(table.space().free, 3 * MIB);
    let refused = table.run(alice(), &resize("kernel", 5, false));
    assert!(matches!(refused, Err(Error::WouldShrink { .. })));
}

#[test]
fn an_interrupted_import_is_not_usable_and_can_be_made_again() {
    let disk = Disk::blank(4);
    let mut table = Table::format(disk.clone(), false).unwrap();
    assert!(table.import(alice(), "image", 2 * MIB, &pattern(400_000)[..]).is_err());
    let mut table = Table::open(disk).unwrap();
    assert_eq!(table.find_complete(alice(), "image"), Err(Error::Incomplete("image".into())));
    let clone = Request::Clone { source: "image".into(), name: "copy".into() };
    assert_eq!(table.run(alice(), &clone), Err(Error::Incomplete("image".into())));
    import(&mut table, "image", 2 * MIB as usize);
    assert_eq!(table.create(alice(), "image", 1), Err(Error::Exists("image".into())));
}

#[test]
fn another_owner_can_neither_see_nor_touch_a_volume() {
    let (mut table, bob) = (Table::format(Disk::blank(6), false).unwrap(), Owner::named("bob"));
    import(&mut table, "secret", 100);
    let (name, id) = (String::from("secret"), table.find(alice(), "secret").unwrap().id);
    assert_eq!(table.run(bob, &Request::List { after: "".into() }), Ok(Answer::Volumes(vec![])));
    for request in [
        Request::Find { name: name.clone() },
        Request::Clone { source: name.clone(), name: "copy".into() },
        Request::Finish { name: name.clone(), id },
        resize(&name, 1, true),
    ] {
        assert_eq!(table.run(bob, &request), Err(Error::NotFound(name.clone())));
    }
    table.run(bob, &Request::Delete { id }).unwrap();
    table.apply(bob, id, &create(&name, 1, true), &Busy(Use::Unused)).unwrap();
    assert_eq!(table.extents().count(), 2);
    assert_eq!(read(&mut table, "secret"), pattern(100));
}

#[test]
fn a_volume_in_use_stays_as_it_is() {
    let mut table = Table::format(Disk::blank(6), false).unwrap();
    import(&mut table, "a", 100);
    let clone = Request::Clone { source: "a".into(), name: "b".into() };
    let delete = Request::Delete { id: table.find(alice(), "a").unwrap().id };
    for (request, used) in
        [(&delete, Use::Read), (&resize("a", 200, false), Use::Read), (&clone, Use::Write)]
    {
        assert_eq!(table.apply(alice(), 1, request, &Busy(used)), Err(Error::InUse("a".into())));
    }
    assert!(table.apply(alice(), 1, &clone, &Busy(Use::Read)).is_ok());
}

#[test]
fn limits_are_refused() {
    let mut table = Table::format(Disk::blank(MAX_VOLUMES as u64 + 3), false).unwrap();
    for name in ["", "a/b", "-a", "..", "a b", "é", &"x".repeat(37)] {
        assert!(matches!(table.create(alice(), name, 1), Err(Error::BadName(_))), "{name}");
    }
    assert_eq!(table.create(alice(), "a", 0), Err(Error::Empty));
    assert!(matches!(table.create(alice(), "a", u64::MAX), Err(Error::NoSpace { .. })));
    for number in 0..MAX_VOLUMES {
        table.create(alice(), &format!("{number:036}"), 1).unwrap();
    }
    assert_eq!(table.create(alice(), "a", 1), Err(Error::TooMany));
    let refused = table.run(alice(), &resize(&"0".repeat(36), u64::MAX, false));
    assert!(matches!(refused, Err(Error::NoSpace { .. })));
    let page = table.run(alice(), &Request::List { after: "".into() });
    assert!(serde_json::to_vec(&page).unwrap().len() < 2048, "a page must fit a XenStore node");
}

#[test]
fn a_disk_is_written_only_on_request_and_other_data_is_refused() {
    let blank = Disk::blank(4);
    assert_eq!(Table::open(blank.clone()).err(), Some(Error::Blank));
    assert!(blank.steps.borrow().is_empty());

    // The last has a backup of our table, as after mkfs on the whole disk.
    Table::format(blank.clone(), false).unwrap();
    blank.bytes.borrow_mut()[..1024].fill(0);
    for (offset, disk) in [(1080, Disk::blank(4)), (4 * MIB - 1, Disk::blank(4)), (1080, blank)] {
        disk.steps.take();
        disk.bytes.borrow_mut()[offset as usize] = 0x53;
        assert_eq!(Table::open(disk.clone()).err(), Some(Error::Foreign));
        assert_eq!(Table::format(disk.clone(), false).err(), Some(Error::Foreign));
        assert!(disk.steps.borrow().is_empty());
        import(&mut Table::format(disk.clone(), true).unwrap(), "kept", 1);
        assert!(Table::format(disk, true).unwrap().find(alice(), "kept").is_ok());
    }
}

#[test]
fn standard_tools_read_the_table_and_their_changes_are_checked() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(16 * MIB).unwrap();
    let image = || Image(File::options().read(true).write(true).open(file.path()).unwrap());
    let sfdisk = |option: &str, arguments: &[&str]| {
        let mut command = Command::new("/usr/sbin/sfdisk");
        let output =
            command.env("LC_ALL", "C").arg(option).arg(file.path()).args(arguments).output();
        let output = output.expect("sfdisk is in Debian's package fdisk");
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let name = "a-name-of-all-thirty-six-characters_";
    import(&mut Table::format(image(), false).unwrap(), name, 1025);

    assert!(sfdisk("--verify", &[]).contains("No errors detected"));
    let dump: serde_json::Value = serde_json::from_str(&sfdisk("--json", &[])).unwrap();
    let partition = &dump["partitiontable"]["partitions"][0];
    assert_eq!([&partition["start"], &partition["size"]], [2048, 3]);
    assert_eq!(partition["name"], name);
    assert_eq!(std::fs::read(file.path()).unwrap()[MIB as usize..][..1025], pattern(1025));

    sfdisk("--part-label", &["1", "renamed"]);
    assert_eq!(read(&mut Table::open(image()).unwrap(), "renamed"), pattern(1025));
    sfdisk("--part-type", &["1", "0FC63DAF-8483-4772-8E79-3D69D8477DE4"]);
    assert!(matches!(Table::open(image()), Err(Error::Damaged(_))));
    sfdisk("--disk-id", &["72616F78-7476-0002-0000-000000000001"]);
    assert_eq!(Table::open(image()).err(), Some(Error::Newer(2)));
    sfdisk("--disk-id", &["11111111-2222-4333-8444-555555555555"]);
    assert_eq!(Table::format(image(), false).err(), Some(Error::Foreign));
}
