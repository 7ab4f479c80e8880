//! `xoar backup`: adds a guest as it is at this instant to a folder.

use std::io::BufReader;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xoar_api::{BackUp, DeleteQuery, Guest, GuestBackup, JobKind, Route, StoredGuest};
use xoar_client::Client;

use super::folder::Folder;
use super::recover::Listed;
use crate::session::Session;
use crate::volumes::progress::Transfer;

#[derive(clap::Args)]
pub struct Options {
    /// It runs, or is stored
    guest: String,
    /// The folder for this guest's backups; it is made if need be
    dir: PathBuf,
    /// Afterwards remove all but so many of the newest backups
    #[arg(long, value_name = "COUNT")]
    keep: Option<NonZeroUsize>,
    /// Send every volume whole, also if the folder has an earlier backup
    #[arg(long)]
    full: bool,
    /// Keep no snapshot on the host; the next backup is then a full one
    #[arg(long)]
    no_snapshots: bool,
}

pub fn run(session: &Session, options: Options) -> Result<()> {
    let client = &session.client()?;
    let name = name_of(client, options.guest)?;
    let mut folder = Folder::write(&options.dir)?;
    let newest = folder.backup(None).ok();
    if let Some(other) = newest.map(|backup| &backup.guest.guest) {
        let shown = options.dir.display();
        ensure!(*other == name, "{shown} has the backups of {other}; name another folder");
    }
    let (since, damage) = if options.full { Default::default() } else { folder.bases() };
    for error in damage {
        note!("warning: {error:#}; its volume is sent whole");
    }

    let request = BackUp { series: folder.index().series, keep: !options.no_snapshots, since };
    let answer = client.download_for(&Route::BackUp(name.clone()), &request)?;
    let mut body = BufReader::new(answer);
    let backup = GuestBackup::read_from(&mut body).map_err(Into::into);
    let transfer = Transfer { client, kind: JobKind::Backup, subject: &name };
    let backup = backup.and_then(|guest| folder.add(guest, &mut body));
    drop(body);
    let backup = backup.map_err(|error| transfer.explain(error))?;
    backup.guest.warnings.iter().for_each(|warning| note!("warning: {warning}"));

    // The next backup would free these too, but their blocks take room until then.
    for volume in &backup.guest.volumes {
        let query = DeleteQuery { backend: Some(volume.backend.clone()), force: false };
        if let Some(base) = &volume.since
            && let Err(error) = client.call::<()>(&Route::DeleteVolume(base.clone(), query))
        {
            note!("warning: the snapshot {base} stays until the next backup: {error}");
        }
    }
    if let Some(count) = options.keep {
        let why = || format!("backup {} is stored, but the old ones stay", backup.number);
        folder.keep(count.get()).with_context(why)?;
    }
    session.show(&Listed::of(&backup), |_| ())
}

/// Finds the guest before a folder is made for it. It may be given by its domain id.
fn name_of(client: &Client, guest: String) -> Result<String> {
    match client.call::<Guest>(&Route::Guest(guest.clone())) {
        Err(error) if error.is_not_found() => {}
        running => return Ok(running?.name),
    }
    match client.call::<StoredGuest>(&Route::StoredGuest(guest.clone())) {
        Err(error) if error.is_not_found() => {
            Err(error).with_context(|| format!("no guest `{guest}` runs"))
        }
        stored => Ok(stored?.name),
    }
}
