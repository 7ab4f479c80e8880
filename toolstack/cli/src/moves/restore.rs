//! `xoar restore`: sends a saved guest to the host's Mover. A file that is not encrypted, such as
//! stock xl's, is encrypted here first, with a key that does not come from the Toolstack.

use std::fs::File;
use std::io::{self, Read};
use std::iter::from_fn;
use std::path::PathBuf;

use age_stream::Encryptor;
use anyhow::{Context, Result, bail};
use xl_stream::{Item, Parser};
use xoar_api::{Created, HostInfo, JobKind, RestoreQuery, Route, SavedGuest};
use xoar_client::Client;
use xoar_config::Source;
use xoar_image::MoveKeys;

use super::stock;
use crate::guests::create::{Launch, follow};
use crate::session::Session;
use crate::volumes::progress::{Transfer, bar};

/// The first piece has room for any header.
const PIECE: u64 = 2 * xl_stream::MAX_CONFIG as u64;

#[derive(clap::Args)]
pub struct Options {
    /// The saved file. A config file before it, and settings after it, override the saved config
    #[arg(value_name = "[CONFIG] FILE [KEY=VALUE]", required = true)]
    words: Vec<String>,
    #[command(flatten)]
    launch: Launch,
    /// Give each disk that has changed since the save its content from then back
    #[arg(long)]
    revert: bool,
    /// Use the disks as they are; this corrupts a file system that has changed since the save
    #[arg(long, conflicts_with = "revert")]
    keep_disks: bool,
}

type Pieces = Box<dyn Iterator<Item = io::Result<Vec<u8>>>>;

pub fn run(
    session: &Session,
    Options { words, launch, revert, keep_disks }: Options,
) -> Result<()> {
    let is_file = |word: &&String| !word.contains('=') || PathBuf::from(word).exists();
    let (files, settings) = words.split_at(words.iter().take_while(is_file).count());
    let (config, file) = match files {
        [file] => (String::new(), file),
        [config, file] => (Source::read(config)?.text().into(), file),
        _ => bail!("name the saved file, and at most one config file before it"),
    };
    let quote = |setting: &String| xoar_config::override_as_line(setting);
    let settings =
        Vec::from_iter([config].into_iter().chain(settings.iter().map(quote))).join("\n");
    let settings = Some(settings).filter(|text| !text.is_empty());
    let query = RestoreQuery { settings, paused: launch.paused, revert, keep_disks };

    let client = &session.client()?;
    let restored = open(session, client, file).and_then(|pieces| {
        let transfer = Transfer { client, kind: JobKind::Restore, subject: "" };
        transfer.upload::<Created>(&Route::Restore(query), pieces)
    });
    follow(session, &launch, restored.with_context(|| format!("cannot restore {file}"))?, &[])
}

fn open(session: &Session, client: &Client, path: &str) -> Result<Pieces> {
    let file = File::open(path)?;
    let mut file = bar("Restoring".into(), file.metadata()?.len()).wrap_read(file);
    let mut rest = from_fn(move || {
        let mut piece = Vec::new();
        let count = file.by_ref().take(PIECE).read_to_end(&mut piece);
        count.map(|count| (count > 0).then_some(piece)).transpose()
    });
    let first = rest.next().transpose()?.unwrap_or_default();
    if first.starts_with(age_stream::MAGIC.as_bytes()) {
        return Ok(Box::new([Ok(first)].into_iter().chain(rest)));
    }
    let Some((Item::Config { bytes, is_json }, length)) = Parser::default().next(&first)? else {
        return Err(xl_stream::Error::CutShort.into());
    };
    let text = str::from_utf8(bytes)?.trim_end_matches('\0');
    let config =
        if SavedGuest::of(text).is_some() { text.into() } else { stock::convert(text, is_json)? };

    let host: HostInfo = client.call(&Route::Host)?;
    let key = MoveKeys::at(&session.context()?.credentials).of_host(&host.host);
    let key =
        key.context("only the credentials that made the host's image can encrypt it for the host")?;
    let mut encryptor = Some(Encryptor::new(&[key.recipient()], &xoar_image::random()?)?);
    let mut head = Vec::new();
    xl_stream::write::config(config.as_bytes(), &mut |bytes| head.extend(bytes));
    let mut plain = [Ok([&head, &first[length..]].concat())].into_iter().chain(rest);
    Ok(Box::new(from_fn(move || {
        let Some(piece) = plain.next() else {
            let mut encryptor = encryptor.take()?;
            encryptor.finish();
            return Some(Ok(encryptor.take(usize::MAX).into()));
        };
        let encryptor = encryptor.as_mut()?;
        Some(piece.map(|piece| encryptor.write(&piece)).map(|()| encryptor.take(usize::MAX).into()))
    })))
}
