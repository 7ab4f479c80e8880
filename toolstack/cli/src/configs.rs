//! `xoar check` and `xoar image`, which need no host.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use xoar_config::{HOST_FILE, Host, Report, Source};
use xoar_image::Parts;

use crate::output::Failure;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Image {
    #[arg(value_name = "HOSTDIR")]
    host: PathBuf,
    #[arg(short, long, value_name = "FILE.iso")]
    output: PathBuf,
    /// Where the Toolstacks' credentials are, or are made; the default is credentials/HOST in the
    /// state folder
    #[arg(long, value_name = "FOLDER")]
    credentials: Option<PathBuf>,
}

pub fn check(session: &Session, path: &Path) -> Result<()> {
    let file = if path.is_dir() { path.join(HOST_FILE) } else { path.into() };
    let report = Source::read(file).map_or_else(Report::from, |source| xoar_config::check(&source));
    session.show(&report.json(), |_| {
        report.diagnostics.iter().for_each(|diagnostic| note!("{diagnostic}"));
        if report.ok() {
            say!("{}: ok", path.display());
        }
    })?;
    if report.ok() { Ok(()) } else { Err(Failure { status: 1, message: None }.into()) }
}

/// Reads a host's folder, and shows its warnings.
pub fn read_host(folder: &Path) -> Result<Host> {
    let checked = Host::read(folder)?;
    checked.warnings.iter().for_each(|warning| note!("{warning}"));
    Ok(checked.value)
}

pub fn image(session: &Session, options: &Image) -> Result<()> {
    let host = read_host(&options.host)?;
    let credentials = match &options.credentials {
        Some(folder) => folder.clone(),
        None => session.home()?.join("credentials").join(&host.name),
    };
    let settings = xoar_image::Options { lab: false, credentials, audit: None };
    xoar_image::build(&host, &Parts::find()?, &settings, &options.output)?;
    let (image, credentials) = (options.output.display(), settings.credentials.display());
    let result = json!({ "host": host.name, "image": image.to_string(), "credentials": credentials.to_string() });
    session
        .show(&result, |_| say!("Wrote {image}. The Toolstacks' credentials are in {credentials}."))
}
