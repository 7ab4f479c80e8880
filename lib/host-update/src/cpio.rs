//! Writes the cpio archives that GRUB opens as file systems.

use std::io::Write;

use cpio::NewcBuilder;

const FILE: u32 = 0o100_400;

/// Appends one file, which has less than 4 GiB.
pub fn append(archive: &mut Vec<u8>, name: &str, content: &[u8]) {
    let mut writer = NewcBuilder::new(name).mode(FILE).write(archive, content.len() as u32);
    writer.write_all(content).and_then(|()| writer.finish()).expect("a Vec takes any bytes");
}

pub fn archive<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut archive = Vec::new();
    files.into_iter().for_each(|(name, content)| append(&mut archive, name, content));
    cpio::newc::trailer(archive).expect("a Vec takes any bytes")
}

/// Returns the size of the header that comes before a file's content.
pub const fn header_bytes(name: &str) -> usize {
    const FIELDS: usize = 110;
    (FIELDS + name.len() + 1).next_multiple_of(4)
}
