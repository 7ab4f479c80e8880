//! A folder with the backups of one guest. Its files are not trusted to be there or to be whole.
//!
//! Each change first writes new files, then replaces the index, and only then removes what the
//! index does not name. So an interruption at any point leaves every listed backup whole.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xoar_api::stream::{Decoder, Merge, PieceReader, encode, expect_end};
use xoar_api::{BackupBase, GuestBackup};

use super::index::{Backup, INDEX, Index, VolumeFile};
use crate::volumes::{draft, export};

const LOCK: &str = "backup.lock";
/// A volume is sent whole again when it rests on so many files, since a recovery opens them all at
/// once, and damage to one spoils those after it.
const MAX_CHAIN: usize = 100;

pub struct Folder {
    path: PathBuf,
    index: Index,
    lock: Option<File>,
}

/// Closing the file is not enough while a child that another thread is starting has a copy of it.
impl Drop for Folder {
    fn drop(&mut self) {
        let _ = self.lock.as_ref().map(File::unlock);
    }
}

fn hold(path: &Path, locked: Result<(), TryLockError>) -> Result<()> {
    match locked {
        Err(TryLockError::WouldBlock) => {
            bail!("another backup or recovery is using {}; wait for it", path.display())
        }
        other => other.with_context(|| format!("cannot lock {}", path.join(LOCK).display())),
    }
}

/// Opening.
impl Folder {
    /// Opens a folder to read it, which may be on a medium that cannot be written.
    pub fn read(path: &Path) -> Result<Self> {
        let lock = File::open(path.join(LOCK)).ok();
        lock.iter().try_for_each(|lock| hold(path, lock.try_lock_shared()))?;
        Ok(Self { path: path.into(), index: Index::read(path)?, lock })
    }

    /// Opens a folder to add to it, and first makes it if need be.
    pub fn write(path: &Path) -> Result<Self> {
        let lock = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let lock = lock.and_then(|()| File::create(path.join(LOCK)));
        let lock = lock.with_context(|| format!("cannot write to {}", path.display()))?;
        hold(path, lock.try_lock())?;
        let index = Index { series: fastrand::u16(..), backups: Vec::new() };
        let mut folder = Self { path: path.into(), index, lock: Some(lock) };
        // Files of backups without their index are a damaged folder, and not a new one.
        if path.join(INDEX).exists() || folder.names()?.iter().any(|it| VolumeFile::is_name(it)) {
            folder.index = Index::read(path)?;
        }
        folder.sweep().map(|()| folder)
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    fn names(&self) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
        let names = fs::read_dir(&self.path).and_then(|entries| entries.map(name).collect());
        names.with_context(|| format!("cannot read {}", self.path.display()))
    }
}

/// Reading backups.
impl Folder {
    /// Returns the backup with that number, or the newest.
    pub fn backup(&self, number: Option<u64>) -> Result<&Backup> {
        let (backups, shown) = (&self.index.backups, self.path.display());
        let found = backups.iter().rfind(|it| number.is_none_or(|number| it.number == number));
        found.with_context(|| match number {
            Some(number) => format!("{shown} has no backup {number}; --list shows which it has"),
            None => format!("{shown} has no backup that was finished"),
        })
    }

    /// Opens the files that hold a volume. Their bytes are checked as they are read.
    pub fn content(&self, last: &VolumeFile) -> Result<Merge<BufReader<File>>> {
        let open = |file: &VolumeFile| Ok((self.shown(file), self.open(file)?));
        let streams: Result<Vec<_>> = self.index.chain(last)?.into_iter().map(open).collect();
        Ok(Merge::new(streams?)?.expecting(last.content))
    }

    /// Reads all of one file.
    pub fn check(&self, file: &VolumeFile) -> Result<()> {
        let mut stream = self.open(file)?;
        let content = Decoder::new(&mut stream).and_then(|mut decoder| decoder.finish());
        let content = content.and_then(|content| expect_end(stream).map(|()| content));
        let shown = self.shown(file);
        ensure!(content.context(shown.clone())? == file.content, "{shown} is another backup's");
        Ok(())
    }

    fn open(&self, file: &VolumeFile) -> Result<BufReader<File>> {
        let shown = self.shown(file);
        let opened = File::open(self.path.join(&file.name));
        let opened = opened.with_context(|| format!("cannot read {shown}"))?;
        let (found, stated) = (opened.metadata()?.len(), file.bytes);
        ensure!(found == stated, "{shown} is damaged: it has {found} bytes, and had {stated}");
        Ok(BufReader::new(opened))
    }

    fn shown(&self, file: &VolumeFile) -> String {
        self.path.join(&file.name).display().to_string()
    }
}

/// Adding and removing backups.
impl Folder {
    /// Returns the newest backup's volumes that the next can build on, and why others are damaged.
    pub fn bases(&self) -> (Vec<BackupBase>, Vec<anyhow::Error>) {
        let (mut bases, mut damage) = (Vec::new(), Vec::new());
        let newest = self.index.backups.last();
        for (volume, file) in newest.iter().flat_map(|it| it.guest.volumes.iter().zip(&it.files)) {
            let (volume, snapshot) = (volume.name.clone(), volume.snapshot.clone());
            match self.glance_at_chain(file) {
                Ok(MAX_CHAIN..) => {}
                Ok(_) => bases.push(BackupBase { volume, snapshot, content: file.content }),
                Err(error) => damage.push(error),
            }
        }
        (bases, damage)
    }

    /// Returns the chain's length. It reads only the files that were touched after the index.
    fn glance_at_chain(&self, last: &VolumeFile) -> Result<usize> {
        let (chain, listed) = (self.index.chain(last)?, self.path.join(INDEX).metadata()?);
        for file in &chain {
            if self.open(file)?.get_ref().metadata()?.modified()? > listed.modified()? {
                self.check(file)?;
            }
        }
        Ok(chain.len())
    }

    /// Stores the backup that `body` holds after its description, wholly or not at all.
    pub fn add(&mut self, guest: GuestBackup, mut body: impl Read) -> Result<Backup> {
        let newest = self.index.backups.last();
        if newest.is_none() {
            self.index.write(&self.path)?;
        }
        let number = newest.map_or(1, |backup| backup.number + 1);
        let receive = |(position, volume): (usize, &xoar_api::BackupVolume)| {
            ::volumes::check_name(&volume.name)?;
            let name = VolumeFile::name_for(number, position, &volume.name, !volume.is_difference);
            let mut earlier = newest.iter().flat_map(|it| it.guest.volumes.iter().zip(&it.files));
            let base =
                earlier.find(|(it, _)| it.name == volume.name && it.backend == volume.backend);
            let base = base.filter(|_| volume.is_difference).map(|(_, file)| file.name.clone());
            ensure!(base.is_some() == volume.is_difference, "the host sends a stray difference");
            self.store(name, base, &mut body)
        };
        let files: Result<_> = guest.volumes.iter().enumerate().map(receive).collect();
        let files = files.and_then(|files| Ok(expect_end(body).map(|()| files)?));
        let backup = Backup { number, guest, files: files.inspect_err(|_| drop(self.sweep()))? };
        let mut index = self.index.clone();
        index.backups.push(backup.clone());
        self.commit(index).map(|()| backup)
    }

    /// Removes all but the newest backups. The oldest that stays gets whole files.
    pub fn keep(&mut self, count: usize) -> Result<()> {
        let mut index = self.index.clone();
        if index.backups.drain(..index.backups.len().saturating_sub(count)).count() == 0 {
            return Ok(());
        }
        let Some((oldest, later)) = index.backups.split_first_mut() else { return Ok(()) };
        for (position, file) in oldest.files.iter_mut().enumerate() {
            if file.base.is_some() {
                let volume = &oldest.guest.volumes[position].name;
                let name = VolumeFile::name_for(oldest.number, position, volume, true);
                let content = self.content(file)?;
                let whole = PieceReader::new(encode(content.size(), content));
                let former = std::mem::replace(file, self.store(name, None, whole)?).name;
                let bases =
                    later.iter_mut().flat_map(|it| &mut it.files).flat_map(|it| &mut it.base);
                bases.filter(|base| **base == former).for_each(|base| base.clone_from(&file.name));
            }
        }
        self.commit(index)
    }

    fn store(&self, name: String, base: Option<String>, stream: impl Read) -> Result<VolumeFile> {
        let path = self.path.join(&name);
        let stored = draft::replace(&path, |file| {
            let content = export::save(stream, file, name.clone())?;
            Ok(VolumeFile { name, bytes: file.metadata()?.len(), content, base })
        });
        stored.with_context(|| format!("cannot store {}", path.display()))
    }

    fn commit(&mut self, index: Index) -> Result<()> {
        index.write(&self.path)?;
        self.index = index;
        self.sweep()
    }

    /// Removes the files of backups that were interrupted or removed, and no other.
    fn sweep(&self) -> Result<()> {
        let is_listed = |name: &str| self.index.files().any(|file| file.name == name);
        for name in self.names()? {
            if name.starts_with(draft::DRAFT_PREFIX)
                || VolumeFile::is_name(&name) && !is_listed(&name)
            {
                let path = self.path.join(name);
                fs::remove_file(&path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(())
    }
}
