//! `xoar dump-core`: fetches a capture, and decrypts it with an analyst's key.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use age_stream::{Decryptor, Identity};
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde_json::json;
use sha2::{Digest, Sha256};
use xoar_api::{Guest, JobKind, Route, Service};
use xoar_client::Client;
use xoar_image::MoveKeys;

use crate::session::Session;
use crate::volumes::draft;
use crate::volumes::progress::{Transfer, counter};

#[derive(clap::Args)]
pub struct GuestOptions {
    guest: String,
    #[command(flatten)]
    output: Output,
    /// Fetch the capture that coredump-destroy or coredump-restart has kept, and delete it there
    #[arg(long)]
    crashed: bool,
}

#[derive(clap::Args)]
pub struct Output {
    file: PathBuf,
    /// An analyst's key for age; the default is analyst.key among the context's credentials
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Keep the file encrypted, for an analyst to open with age
    #[arg(long, conflicts_with = "key")]
    encrypted: bool,
}

pub fn of_guest(
    session: &Session,
    GuestOptions { guest, output, crashed }: GuestOptions,
) -> Result<()> {
    let (key, client) = (output.key(session)?, session.client()?);
    if !crashed {
        let name = client.call::<Guest>(&Route::Guest(guest))?.name;
        return output.fetch(session, &client, key, (&name, Route::DumpCore(name.clone())));
    }
    output.fetch(session, &client, key, (&guest, Route::KeptCore(guest.clone())))?;
    Ok(client.call(&Route::DeleteCore(guest))?)
}

pub fn of_service(session: &Session, name: String, output: &Output) -> Result<()> {
    let (key, client) = (output.key(session)?, session.client()?);
    let name = client.call::<Service>(&Route::Service(name))?.name;
    output.fetch(session, &client, key, (&name, Route::DumpServiceCore(name.clone())))
}

impl Output {
    fn key(&self, session: &Session) -> Result<Option<Identity>> {
        if self.encrypted {
            return Ok(None);
        }
        let default = MoveKeys::at(&session.context()?.credentials).analyst_key();
        let (shown, cure) =
            (default.display(), "name an analyst's key with --key, or use --encrypted");
        ensure!(self.key.is_some() || default.exists(), "there is no {shown}; {cure}");
        Ok(Some(MoveKeys::read_identity(self.key.as_ref().unwrap_or(&default))?))
    }

    fn fetch(
        &self,
        session: &Session,
        client: &Client,
        key: Option<Identity>,
        (name, route): (&str, Route),
    ) -> Result<()> {
        let (shown, mut refusal) = (self.file.display(), None);
        let stored = draft::replace(&self.file, |mut file| {
            let answer = client
                .download(&route)
                .map_err(|it| io::Error::other(refusal.insert(it).to_string()))?;
            let mut answer = ProgressBar::wrap_read(&counter("Capturing"), answer);
            match key {
                Some(key) => decrypt(key, answer, file).map(Some),
                None => io::copy(&mut answer, &mut file).map(|_| None),
            }
        });
        refusal.map_or(Ok(()), Err)?;
        let transfer = Transfer { client, kind: JobKind::Capture, subject: name };
        let sha256 = stored.map_err(|error| transfer.explain(error.into()));
        let sha256 = sha256.with_context(|| format!("cannot write the capture {shown}"))?;
        session.show(&json!({ "file": shown.to_string(), "sha256": sha256 }), |_| {
            sha256.iter().for_each(|hash| say!("{hash}  {shown}"));
        })
    }
}

/// Returns the core's SHA-256, which the audit log has too.
fn decrypt(key: Identity, mut from: impl Read, mut to: &File) -> io::Result<String> {
    let (mut decryptor, mut hash) = (Decryptor::new(key), Sha256::new());
    let (mut piece, mut plain) = (vec![0; 1 << 20], Vec::new());
    loop {
        let count = from.read(&mut piece)?;
        let opened = match count {
            0 => decryptor.finish(&mut plain),
            _ => decryptor.write(&piece[..count], &mut plain),
        };
        opened.map_err(io::Error::other)?;
        hash.update(&plain);
        to.write_all(&plain)?;
        plain.clear();
        if count == 0 {
            return Ok(hex::encode(hash.finalize()));
        }
    }
}
