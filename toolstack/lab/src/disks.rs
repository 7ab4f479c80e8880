//! Makes the lab's disk files, and fills them from outside while the host is off.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use volumes::{BLOCK, Controller, Error, Image, Overlay, Owner, Pool};

use crate::machine::Disk;

/// Gives each of the disk's Toolstacks the example guest's volumes and the `extra` ones.
/// The kernel and the initrd follow the build; what a guest wrote to its disk stays. The guest's
/// disks are only made `with_disks`.
pub fn prepare(
    folder: &Path,
    disk: &Disk,
    guest: &Path,
    with_disks: bool,
    extra: &[(String, PathBuf)],
    progress: &dyn Fn(&str),
) -> Result<()> {
    let path = folder.join(disk.file());
    let image = |file| Image::new(file, disk.options.sector_bytes);
    let mut images = vec![image(open(folder, disk)?)];
    for spare in disk.spare_file().iter() {
        images.push(image(open_file(&folder.join(spare), disk.bytes)?));
    }
    // Damage and an earlier format are the host's to find, as on a real machine.
    let overlays = Vec::from_iter(images.iter().cloned().map(Overlay::new));
    let is_sound = match Controller::of(overlays.clone()).open() {
        Err(Error::Io(_) | Error::Damaged(_) | Error::MissingDisk(_)) => false,
        _ => !overlays.iter().any(Overlay::is_changed),
    };
    if extra.is_empty() && !is_sound {
        let path = path.display();
        progress(&format!("{path} needs repair or conversion, which is left to the host"));
        return Ok(());
    }
    let opened = Controller::of(images).init(false, Some("0"));
    let mut pool = opened.with_context(|| path.display().to_string())?;
    for part in pool.take_repairs() {
        progress(&format!("Repaired {part} of {}", path.display()));
    }
    for owner in disk.toolstacks.iter().map(|name| Owner::named(name)) {
        let mut put = |name: &str, source: &Path, replace: bool| {
            if !replace && pool.find(owner, name).is_ok_and(|(_, it)| it.complete) {
                return Ok(());
            }
            import(&mut pool, owner, name, source)
                .with_context(|| format!("cannot put {} on {}", source.display(), path.display()))
        };
        // An installed Xoar has no example guest.
        if guest.exists() {
            for name in ["vmlinuz", "initrd", "demo-disk", "demo-hvm-disk"] {
                let is_disk = name.ends_with("-disk");
                if with_disks || !is_disk {
                    put(name, &guest.join(name), !is_disk)?;
                }
            }
        }
        for (name, source) in extra {
            put(name, source, true)?;
        }
    }
    Ok(())
}

/// Replaces any volume of that name, once `source` is known to have other content that fits.
fn import(pool: &mut Pool, owner: Owner, name: &str, source: &Path) -> Result<()> {
    let found = fs::metadata(source)?;
    ensure!(found.is_file(), "it is no regular file");
    ensure!(found.len() > 0, Error::Empty);
    let file = File::open(source)?;
    if let Ok((_, old)) = pool.find(owner, name) {
        let available = pool.space(owner)?.available + old.mapped_bytes;
        let wanted = found.len().next_multiple_of(BLOCK) + BLOCK;
        if wanted > available {
            let mut content = Vec::new();
            let is_same = old.bytes == found.len()
                && pool.export(owner, name, &mut content).is_ok()
                && content == fs::read(source)?;
            ensure!(is_same, Error::Full { wanted, available });
            return Ok(());
        }
        pool.delete(owner, name)?;
    }
    Ok(pool.import(owner, name, found.len(), file)?)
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
        let (mut pool, owner) =
            (Pool::format(Image::new(disk, 512), false).unwrap(), Owner::named("a"));
        let [full, empty, absent] =
            ["full", "empty", "absent"].map(|name| folder.path().join(name));
        fs::write(&empty, "").unwrap();
        for content in ["old", "new"] {
            fs::write(&full, content).unwrap();
            import(&mut pool, owner, "data", &full).unwrap();
        }
        for source in [folder.path(), &empty, &absent] {
            assert!(import(&mut pool, owner, "data", source).is_err());
            let mut left = Vec::new();
            pool.export(owner, "data", &mut left).unwrap();
            assert_eq!(left, b"new");
        }
    }
}
