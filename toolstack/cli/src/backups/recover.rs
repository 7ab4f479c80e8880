//! `xoar recover`: makes a stored guest of a backup. It also lists and checks a folder, with no host.

use std::io;
use std::iter::once;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use serde::Serialize;
use xoar_api::stream::encode;
use xoar_api::{JobKind, RecoverQuery, Recovered, Route, utc};

use super::folder::Folder;
use super::index::{Backup, VolumeFile};
use crate::output::table;
use crate::session::Session;
use crate::volumes::progress::{Transfer, bar};

#[derive(clap::Args)]
pub struct Options {
    /// A folder that `xoar backup` has written
    dir: PathBuf,
    /// Settings that override the guest's config, such as a vif for this host's bridges
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Which of the folder's backups; the default is the newest
    #[arg(long, value_name = "NUMBER")]
    backup: Option<u64>,
    /// Make a copy of this name, with disks and MAC addresses of its own
    #[arg(long)]
    name: Option<String>,
    /// The BlkBack for the volumes; the default is the one that each was on, or else the first
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Overwrite the stored guest and its writable disks, if the host has them
    #[arg(long)]
    replace: bool,
    /// Only list the folder's backups
    #[arg(long, conflicts_with_all = ["overrides", "backup", "name", "backend", "replace"])]
    list: bool,
    /// Only read every file of the folder, and name those that are damaged
    #[arg(long, conflicts_with_all = ["overrides", "backup", "name", "backend", "replace", "list"])]
    check: bool,
}

/// What the commands print of a backup.
#[derive(Serialize)]
pub struct Listed<'a> {
    number: u64,
    guest: &'a str,
    time: String,
    was_running: bool,
    /// Some of its files are differences.
    incremental: bool,
    /// The size of its own files.
    bytes: u64,
    volumes: Vec<&'a str>,
}

impl<'a> Listed<'a> {
    pub fn of(Backup { number, guest, files }: &'a Backup) -> Self {
        Self {
            number: *number,
            guest: &guest.guest,
            time: utc(guest.time_s),
            was_running: guest.was_running,
            incremental: files.iter().any(|file| file.base.is_some()),
            bytes: files.iter().map(|file| file.bytes).sum(),
            volumes: guest.volumes.iter().map(|volume| volume.name.as_str()).collect(),
        }
    }
}

pub fn run(session: &Session, options: Options) -> Result<()> {
    let Options { dir, overrides, backup, name, backend, replace, .. } = options;
    let folder = &Folder::read(&dir)?;
    if options.list {
        return list(session, folder);
    } else if options.check {
        return check(session, folder);
    }
    let Backup { mut guest, files, .. } = folder.backup(backup)?.clone();
    guest.overrides.extend(overrides);
    for (volume, file) in guest.volumes.iter_mut().zip(&files) {
        // A file that is missing or cut short is refused before the host is touched.
        folder.content(file)?;
        volume.content = Some(file.content);
    }
    guest.warnings.iter().for_each(|warning| note!("warning: {warning}"));

    let subject = &name.clone().unwrap_or(guest.guest.clone());
    let transfer = Transfer { client: &session.client()?, kind: JobKind::Recover, subject };
    let volumes = guest.volumes.iter().zip(&files);
    let streams = volumes.flat_map(|(volume, file)| stream(folder, &volume.name, file));
    let route = Route::Recover(RecoverQuery { name, backend, replace });
    let recovered: Recovered = transfer.upload(&route, once(guest.to_bytes()).chain(streams))?;
    session.show(&recovered, |Recovered { guest: stored, volumes }| {
        for (was, is) in guest.volumes.iter().zip(volumes).filter(|(was, is)| was.name != is.name) {
            say!("volume {} is called {} here", was.name, is.name);
        }
        say!(
            "{0} is stored as it was at {1}; `xoar start {0}` starts it",
            stored.name,
            utc(guest.time_s)
        );
    })
}

/// Returns the parts of the stream of a whole volume.
fn stream(
    folder: &Folder,
    volume: &str,
    file: &VolumeFile,
) -> Box<dyn Iterator<Item = io::Result<Vec<u8>>>> {
    match folder.content(file) {
        Ok(content) => {
            let (size, bar) = (content.size(), bar(format!("Sending {volume}"), content.size()));
            let show = move |piece: &io::Result<(u64, _)>| {
                piece.iter().for_each(|(offset, _)| bar.set_position(*offset))
            };
            Box::new(encode(size, content.inspect(show)))
        }
        Err(error) => Box::new(once(Err(io::Error::other(format!("{error:#}"))))),
    }
}

fn list(session: &Session, folder: &Folder) -> Result<()> {
    session.show(&Vec::from_iter(folder.index().backups.iter().map(Listed::of)), |backups| {
        let row = |backup: &Listed| {
            let kind = if backup.incremental { "incremental" } else { "full" }.into();
            let (number, size) = (backup.number.to_string(), HumanBytes(backup.bytes).to_string());
            [number, backup.guest.into(), backup.time.clone(), kind, size, backup.volumes.join(",")]
        };
        table(["Backup", "Guest", "Time", "Kind", "Size", "Volumes"], backups.iter().map(row));
    })
}

fn check(session: &Session, folder: &Folder) -> Result<()> {
    folder.backup(None)?;
    let damage = folder.index().files().filter_map(|file| folder.check(file).err());
    let damage = Vec::from_iter(damage.map(|error| format!("{error:#}")));
    ensure!(damage.is_empty(), "{}", damage.join("\n"));
    session.done()
}
