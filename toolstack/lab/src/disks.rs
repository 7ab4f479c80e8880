//! Makes the lab's disk files, and fills them from outside while the host is off.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use volumes::{Error, Image, Medium, Owner, Table};

use crate::machine::Disk;

/// A disk's file, with the sectors that the host will see.
struct DiskFile {
    image: Image<File>,
    sector_bytes: u64,
}

impl Medium for DiskFile {
    fn bytes(&mut self) -> io::Result<u64> {
        self.image.bytes()
    }

    fn sector_size(&self) -> u64 {
        self.sector_bytes
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.image.read_at(offset, buffer)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.image.write_at(offset, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.image.flush()
    }
}

/// Gives each of the disk's Toolstacks the example guest's volumes and the `extra` ones.
/// The kernel and the initrd follow the build; what a guest wrote to its disk stays.
pub fn prepare(
    folder: &Path,
    disk: &Disk,
    guest: &Path,
    extra: &[(String, PathBuf)],
    progress: &dyn Fn(&str),
) -> Result<()> {
    let path = folder.join(disk.file());
    let medium = |file| DiskFile { image: Image(file), sector_bytes: disk.options.sector_bytes };
    let file = open(folder, disk)?;
    // A damaged table is the host's to find, as on a real machine. Here a repair fails to write.
    let is_damaged = |opened| matches!(opened, Err(Error::Io(_) | Error::Damaged(_)));
    if extra.is_empty() && is_damaged(Table::open(medium(File::open(&path)?))) {
        progress(&format!("The table of {} needs repair, and is left to the host", path.display()));
        return Ok(());
    }
    let mut table =
        Table::format(medium(file), false).with_context(|| path.display().to_string())?;
    for part in table.take_repairs() {
        progress(&format!("Repaired {part} of {}", path.display()));
    }
    for owner in disk.toolstacks.iter().map(|name| Owner::named(name)) {
        let mut put = |name: &str, source: &Path, replace: bool| {
            if !replace && table.find_complete(owner, name).is_ok() {
                return Ok(());
            }
            import(&mut table, owner, name, source)
                .with_context(|| format!("cannot put {} on {}", source.display(), path.display()))
        };
        // An installed Xoar has no example guest.
        if guest.exists() {
            for name in ["vmlinuz", "initrd", "demo-disk", "demo-hvm-disk"] {
                put(name, &guest.join(name), !name.ends_with("-disk"))?;
            }
        }
        for (name, source) in extra {
            put(name, source, true)?;
        }
    }
    Ok(())
}

/// Replaces any volume of that name, once `source` is known to have content.
fn import(table: &mut Table<impl Medium>, owner: Owner, name: &str, source: &Path) -> Result<()> {
    let found = fs::metadata(source)?;
    ensure!(found.is_file(), "it is no regular file");
    ensure!(found.len() > 0, Error::Empty);
    let file = File::open(source)?;
    if table.find(owner, name).is_ok() {
        table.delete(owner, name)?;
    }
    Ok(table.import(owner, name, found.len(), file)?)
}

/// Opens the disk's file, which is blank if it is new. So is that of its spare.
pub fn open(folder: &Path, disk: &Disk) -> Result<File> {
    if let Some(spare) = disk.spare_file() {
        open_file(&folder.join(spare), disk.bytes)?;
    }
    open_file(&folder.join(disk.file()), disk.bytes)
}

fn open_file(path: &Path, bytes: u64) -> Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.with_context(|| path.display().to_string())?;
    if file.metadata()?.len() == 0 {
        file.set_len(bytes)?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_that_cannot_be_a_volume_leaves_the_old_one_whole() {
        let (folder, disk) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        disk.set_len(8 << 20).unwrap();
        let (mut table, owner) = (Table::format(Image(disk), false).unwrap(), Owner::named("a"));
        let [full, empty, absent] =
            ["full", "empty", "absent"].map(|name| folder.path().join(name));
        fs::write(&empty, "").unwrap();
        for content in ["old", "new"] {
            fs::write(&full, content).unwrap();
            import(&mut table, owner, "data", &full).unwrap();
        }
        for source in [folder.path(), &empty, &absent] {
            assert!(import(&mut table, owner, "data", source).is_err());
            let mut left = Vec::new();
            table.export(owner, "data", &mut left).unwrap();
            assert_eq!(left, b"new");
        }
    }
}
