//! The file `backup.json`, which says what a folder of backups holds. A backup exists once this
//! file names it. The file is not trusted to be undamaged, or to name only files of its folder.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use xoar_api::GuestBackup;
use xoar_api::stream::Summary;

use crate::volumes::draft;

pub const INDEX: &str = "backup.json";
const FORMAT: u32 = 1;
const WHOLE: &str = ".xoar";
const DIFFERENCE: &str = ".diff.xoar";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    /// The host knows this folder's snapshots by it.
    pub series: u16,
    /// The oldest comes first.
    pub backups: Vec<Backup>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backup {
    pub number: u64,
    #[serde(flatten)]
    pub guest: GuestBackup,
    /// There is one for each of the guest's volumes, in their order.
    pub files: Vec<VolumeFile>,
}

/// A volume stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeFile {
    pub name: String,
    pub bytes: u64,
    /// What the volume held.
    pub content: Summary,
    /// The file of the backup before, if this one is a difference from it.
    pub base: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Sealed {
    format: u32,
    /// It is that of `index` as compact JSON, so the file's spacing does not matter.
    sha256: String,
    index: Index,
}

#[derive(Deserialize)]
struct AnyFormat {
    format: u32,
}

impl VolumeFile {
    /// Names the file of a backup's volume, which is at `position` among its volumes.
    pub fn name_for(number: u64, position: usize, volume: &str, is_whole: bool) -> String {
        format!("{number:06}-{position}-{volume}{}", if is_whole { WHOLE } else { DIFFERENCE })
    }

    /// Says whether [`Self::name_for`] gives names like this one.
    pub fn is_name(name: &str) -> bool {
        let is_number = |text: &str| text.parse::<u64>().is_ok();
        let parts = Vec::from_iter(name.splitn(3, '-'));
        matches!(parts[..], [number, position, rest]
            if number.len() >= 6 && is_number(number) && is_number(position)
                && rest.ends_with(WHOLE) && !rest.contains('/'))
    }
}

impl Index {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(INDEX);
        let (shown, text) = (path.display(), std::fs::read(&path));
        let text = text.with_context(|| format!("cannot read {shown}"))?;
        let json = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let damaged = || format!("{shown} is damaged");
        let AnyFormat { format } = serde_json::from_slice(json).with_context(damaged)?;
        if format != FORMAT {
            bail!("{shown} has format {format}, and this xoar reads {FORMAT}; use a newer release");
        }
        let Sealed { sha256, index, .. } = serde_json::from_slice(json).with_context(damaged)?;
        ensure!(sha256 == index.sha256()?, "{}: it does not have its SHA-256", damaged());
        let is_sound = |backup: &Backup| {
            backup.files.len() == backup.guest.volumes.len()
                && backup.files.iter().all(|file| VolumeFile::is_name(&file.name))
                && backup.guest.volumes.iter().all(|it| ::volumes::check_name(&it.name).is_ok())
        };
        ensure!(index.backups.iter().all(is_sound), "{}: it names the wrong files", damaged());
        Ok(index)
    }

    /// Replaces the file at once.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let sealed = Sealed { format: FORMAT, sha256: self.sha256()?, index: self.clone() };
        let (path, json) = (folder.join(INDEX), serde_json::to_string_pretty(&sealed)? + "\n");
        draft::replace(&path, |mut file| file.write_all(json.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn sha256(&self) -> Result<String> {
        Ok(hex::encode(Sha256::digest(serde_json::to_vec(self)?)))
    }

    pub fn files(&self) -> impl DoubleEndedIterator<Item = &VolumeFile> {
        self.backups.iter().flat_map(|backup| &backup.files)
    }

    /// Returns the files that `last` builds on, and then `last`. The first is a whole volume.
    pub fn chain<'a>(&'a self, last: &'a VolumeFile) -> Result<Vec<&'a VolumeFile>> {
        let (mut chain, mut earlier) = (vec![last], self.files().rev());
        while let Some(base) = &chain[0].base {
            let base = earlier.find(|file| file.name == *base);
            chain.insert(0, base.with_context(|| format!("{INDEX} lacks {}'s base", last.name))?);
        }
        Ok(chain)
    }
}
