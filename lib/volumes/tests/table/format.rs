//! The table as it lies on a disk: samples, which never change, and what `sfdisk` makes of it.

use std::fs::File;
use std::process::Command;

use volumes::{Error, Image, Owner, Table};

use crate::disk::Disk;
use crate::{MIB, import, pattern, read};

#[test]
fn a_disk_of_format_1_is_read_and_left_as_it_is() {
    for (sample, sector) in [("disk-1.xz", 512), ("disk-1-4k.xz", 4096)] {
        let sample = format!("{}/tests/samples/{sample}", env!("CARGO_MANIFEST_DIR"));
        let bytes = Command::new("xz").args(["--decompress", "--stdout", &sample]).output();
        let disk = Disk { sector, ..Disk::holding(bytes.unwrap().stdout) };
        let mut table = Table::open(disk.clone()).unwrap();

        let found = table.extents().map(|it| (it.owner, &*it.name, it.bytes, it.is_complete()));
        let (alice, bob) = (Owner::named("alice"), Owner::named("bob"));
        let volumes =
            [(alice, "kernel", 11, true), (bob, "data", 1 << 20, true), (bob, "half", 700, false)];
        assert_eq!(Vec::from_iter(found), volumes);
        assert_eq!(read(&mut table, "kernel"), b"hello, disk");
        assert!(disk.is_untouched());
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
