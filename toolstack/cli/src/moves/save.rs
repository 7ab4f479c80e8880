//! `xoar save`: the guest ends only once its file is whole on this machine's disk.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xoar_api::{GuestAction, JobKind, Move, MoveState, MoveStep, RoundQuery, Route};

use crate::session::Session;
use crate::volumes::draft;
use crate::volumes::progress::{Transfer, counter};

#[derive(clap::Args)]
pub struct Options {
    guest: String,
    file: PathBuf,
    /// Let the guest go on afterwards
    #[arg(short, long)]
    checkpoint: bool,
    /// Keep the guest afterwards, and pause it
    #[arg(short, long, conflicts_with = "checkpoint")]
    pause: bool,
}

pub fn run(session: &Session, Options { guest, file, checkpoint, pause }: Options) -> Result<()> {
    let (client, shown) = (&session.client()?, file.display());
    let step = |id: &str, step| client.call::<MoveState>(&Route::MoveStep(id.into(), step));
    // The guest is left alone if the file cannot be made.
    let mut begun = None;
    let stored = draft::replace(&file, |mut file| {
        let begun = begun.insert(client.call::<Move>(&Route::Save(guest.clone())));
        let id = begun.as_ref().map_err(|_| io::ErrorKind::Other)?.id.clone();
        let answer = client.download(&Route::SendRound(id, RoundQuery { last: true }));
        io::copy(&mut counter("Saving").wrap_read(answer.map_err(io::Error::other)?), &mut file)
    });
    let Some(Move { id, guest, .. }) = begun.transpose()? else {
        return stored.map(drop).with_context(|| format!("cannot write {shown}"));
    };
    if let Err(error) = stored {
        // The host also cancels the save by itself.
        let _ = step(&id, MoveStep::Cancel);
        let error = Transfer { client, kind: JobKind::Save, subject: &guest }.explain(error.into());
        return Err(error.context(format!("cannot save {guest} to {shown}")));
    }
    let ended = step(&id, if checkpoint || pause { MoveStep::Resume } else { MoveStep::Finish });
    ended
        .with_context(|| format!("{shown} is written, but may lack the snapshots of its disks"))?;
    if pause {
        client.call::<()>(&Route::GuestAction(guest, GuestAction::Pause))?;
    }
    session.done()
}
