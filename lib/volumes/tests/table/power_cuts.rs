//! What is left of a table when the power fails in the middle of an update.

use volumes::Table;

use crate::disk::{Disk, Step};
use crate::{MIB, alice, create, create_zeros, finish, import, read, resize};

type Volumes = Vec<(String, Vec<u8>)>;

fn volumes(table: &mut Table<Disk>) -> Volumes {
    let mut names: Vec<_> =
        table.extents().filter(|it| it.is_complete()).map(|extent| extent.name.clone()).collect();
    names.sort();
    names.into_iter().map(|name| (name.clone(), read(table, &name))).collect()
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
        crate::copy("first", "copy"),
        resize("second", 200_000),
        resize("first", MIB + 1),
        crate::delete(id),
    ] {
        let disk = Disk::holding(prepared.clone());
        let mut table = Table::open(disk.clone()).unwrap();
        // An update that was acknowledged just before must not be lost either.
        table.run(alice(), &resize("second", 1010)).unwrap();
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

/// A rollback may leave an update in the drive's cache, where the next life finds it.
#[test]
fn what_opening_a_table_has_read_is_flushed() {
    let disk = Disk::blank(4);
    Table::format(disk.clone(), false).unwrap();
    disk.steps.take();
    Table::open(disk.clone()).unwrap();
    assert!(matches!(disk.steps.take()[..], [Step::Flush]));
}

#[test]
fn a_power_cut_leaves_a_disk_that_can_still_be_initialised() {
    let disk = Disk::blank(4);
    Table::format(disk.clone(), false).unwrap();
    each_power_cut(Disk::blank(4).content(), &disk.steps.borrow(), |cut| {
        create_zeros(&mut Table::format(cut, false).unwrap(), "a", 1).unwrap();
    });
}
