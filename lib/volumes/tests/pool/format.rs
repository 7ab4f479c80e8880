//! The pool as it lies on a disk: a sample, which never changes, and what `sfdisk` makes of it.

use std::fs::File;
use std::process::Command;

use volumes::{Image, UPDATES};

use crate::*;

/// Its log has records that are not in their pages yet.
#[test]
fn a_disk_of_format_2_is_read_and_left_as_it_is() {
    let disk = Disk::sample("disk-2.xz", 512);
    let mut pool = Pool::open(disk.clone()).unwrap();
    let volumes = pool.volumes(alice()).unwrap();
    let found = volumes.iter().map(|it| (&*it.name, it.bytes, it.read_only, it.reserved));
    let expected = [
        (UPDATES, 700, false, true),
        ("kernel", 11, false, true),
        ("monday", 1 << 40, true, false),
        ("sparse", 1 << 40, false, false),
    ];
    assert_eq!(Vec::from_iter(found), expected);
    assert_eq!(pool.get("kernel"), b"hello, disk");
    let mut starts =
        |name| Vec::from_iter(pool.content(name).into_iter().map(|(at, data)| (at, data[0])));
    assert_eq!(
        [starts("monday"), starts("sparse")],
        [[(0, 1), (1 << 39, 2)], [(0, 1), (1 << 39, 3)]]
    );
    assert_eq!(pool.volumes(bob()).unwrap().len(), 2);
    assert!(disk.is_untouched());
    pool.empty();
}

#[test]
fn standard_tools_read_the_table_and_their_changes_are_checked() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(32 * MIB).unwrap();
    let image =
        || Image::new(File::options().read(true).write(true).open(file.path()).unwrap(), 512);
    let sfdisk = |option: &str, arguments: &[&str]| {
        let mut command = Command::new("/usr/sbin/sfdisk");
        let output =
            command.env("LC_ALL", "C").arg(option).arg(file.path()).args(arguments).output();
        let output = output.expect("sfdisk is in Debian's package fdisk");
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let partitions = || {
        assert!(sfdisk("--verify", &[]).contains("No errors detected"));
        let dump: serde_json::Value = serde_json::from_str(&sfdisk("--json", &[])).unwrap();
        dump["partitiontable"]["partitions"].as_array().unwrap().clone()
    };
    let mut pool = Pool::format(image(), false).unwrap();
    pool.put("data", MIB);
    assert_eq!(partitions().len(), 1);

    for bytes in [3 * MIB, 1025] {
        pool.put(UPDATES, bytes);
        let updates = partitions().pop().unwrap();
        assert!(updates["name"] == UPDATES && updates["node"].as_str().unwrap().ends_with("128"));
        assert_eq!(updates["size"], bytes.div_ceil(512));
        let start = updates["start"].as_u64().unwrap() as usize * 512;
        assert!(
            std::fs::read(file.path()).unwrap()[start..][..bytes as usize]
                == pattern(bytes as usize)
        );
        for request in
            [snapshot(UPDATES, "copy"), resize(UPDATES, 9 * MIB), revert(UPDATES, "data")]
        {
            assert_eq!(pool.ask(&request), Err(Error::Plain(UPDATES.into())));
        }
        pool.delete(alice(), UPDATES).unwrap();
        assert_eq!(partitions().len(), 1);
    }

    sfdisk("--part-type", &["1", "0FC63DAF-8483-4772-8E79-3D69D8477DE4"]);
    assert!(matches!(Pool::open(image()), Err(Error::Damaged(_))));
    sfdisk("--disk-id", &["72616F78-7476-0003-0000-000000000001"]);
    assert_eq!(Pool::open(image()).err(), Some(Error::Newer(3)));
    sfdisk("--disk-id", &["11111111-2222-4333-8444-555555555555"]);
    assert_eq!(Pool::format(image(), false).err(), Some(Error::Foreign));
}

#[test]
fn the_boot_partition_is_made_in_a_pool_that_was_once_full() {
    let mut pool = new_pool(&Disk::used(34));
    ["a", "b", "c"].into_iter().for_each(|name| pool.put(name, 9 * MIB));
    ["a", "c"].into_iter().for_each(|name| pool.delete(alice(), name).unwrap());
    assert!(matches!(pool.ask(&create(UPDATES, 15 * MIB)), Err(Error::NoSpace { .. })));
    pool.ask(&create(UPDATES, 10 * MIB)).unwrap();
    pool.put("d", 8 * MIB);
    assert!(pool.content(UPDATES).is_empty() && pool.get("b") == pattern(9 * MIB as usize));
    pool.empty();
}
