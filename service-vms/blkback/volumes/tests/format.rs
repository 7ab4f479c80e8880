//! A disk that an earlier release wrote. The sample never changes: a new format gets its own.

use std::io::Cursor;
use std::process::Command;

use volumes::{Image, Owner, Table};

#[test]
fn a_disk_of_format_1_is_read_and_left_as_it_is() {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/disk-1.xz");
    let bytes =
        Command::new("xz").args(["--decompress", "--stdout", sample]).output().unwrap().stdout;
    let mut disk = Cursor::new(bytes.clone());
    let mut table = Table::open(Image(&mut disk)).unwrap();

    let found = table.extents().map(|it| (it.owner, &*it.name, it.bytes, it.is_complete()));
    let (alice, bob) = (Owner::named("alice"), Owner::named("bob"));
    let volumes =
        [(alice, "kernel", 11, true), (bob, "data", 1 << 20, true), (bob, "half", 700, false)];
    assert_eq!(Vec::from_iter(found), volumes);
    let mut kernel = Vec::new();
    table.export(alice, "kernel", &mut kernel).unwrap();
    assert_eq!(kernel, b"hello, disk");
    assert!(disk.into_inner() == bytes);
}
