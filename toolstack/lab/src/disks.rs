//! Makes the lab's disk files, and fills them from outside while the host is off.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use volumes::{Image, Owner, Table};

use crate::machine::Disk;

/// Gives each of the disk's Toolstacks the example guest's volumes and the `extra` ones.
/// The kernel and the initrd follow the build; what a guest wrote to its disk stays.
pub fn prepare(
    folder: &Path,
    disk: &Disk,
    guest: &Path,
    extra: &[(String, PathBuf)],
) -> Result<()> {
    let path = folder.join(disk.file());
    let table = Table::format(Image(open(folder, disk)?), false);
    let mut table = table.with_context(|| path.display().to_string())?;
    for owner in disk.toolstacks.iter().map(|name| Owner::named(name)) {
        let mut put = |name: &str, source: &Path, replace: bool| -> Result<()> {
            let cannot = || format!("cannot put {} on {}", source.display(), path.display());
            let exists = table.find(owner, name).map(|extent| extent.is_complete());
            if exists == Ok(true) && !replace {
                return Ok(());
            }
            let file = File::open(source).with_context(cannot)?;
            if exists.is_ok() {
                table.delete(owner, name).with_context(cannot)?;
            }
            table.import(owner, name, file.metadata()?.len(), file).with_context(cannot)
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

/// Opens the disk's file, which is blank if it is new.
pub fn open(folder: &Path, disk: &Disk) -> Result<File> {
    let path = folder.join(disk.file());
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
    let file = file.with_context(|| path.display().to_string())?;
    if file.metadata()?.len() == 0 {
        file.set_len(disk.bytes)?;
    }
    Ok(file)
}
