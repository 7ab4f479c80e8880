//! `xoar image`: makes a boot image of a host's folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use xoar_config::{Class, Host};
use xoar_image::{Authority, MoveKeys, Parts};

use crate::session::Session;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "HOSTDIR")]
    host: PathBuf,
    #[arg(short, long, value_name = "FILE.iso")]
    output: PathBuf,
    /// Where the Toolstacks' credentials are, or are made; the default is credentials/HOST in the
    /// state folder
    #[arg(long, value_name = "FOLDER")]
    credentials: Option<PathBuf>,
}

/// Reads a host's folder, and shows its warnings.
pub fn read_host(folder: &Path) -> Result<Host> {
    let checked = Host::read(folder)?;
    checked.warnings.iter().for_each(|warning| note!("{warning}"));
    Ok(checked.value)
}

/// The folder of a host's credentials, unless the user has `chosen` one.
pub fn credentials(session: &Session, host: &Host, chosen: Option<PathBuf>) -> Result<PathBuf> {
    chosen.map_or_else(|| Ok(session.home()?.join("credentials").join(&host.name)), Ok)
}

/// Makes each Toolstack a peer of its namesakes on the other hosts whose credentials are beside
/// this one's, unless it has a secret for moves already.
pub fn join_peers(host: &Host, credentials: &Path) -> Result<()> {
    let listed = credentials.parent().and_then(|all| all.read_dir().ok()).into_iter().flatten();
    let hosts = BTreeSet::from_iter(listed.flatten().map(|entry| entry.path()));
    for toolstack in host.of_class(Class::Toolstack) {
        let name = toolstack.name.as_str();
        Authority::create(credentials, &host.name, name)?;
        MoveKeys::at(&credentials.join(name)).join(hosts.iter().map(|other| other.join(name)))?;
    }
    Ok(())
}

pub fn warn_of_missing(parts: &Parts) {
    if !parts.has_server_drivers() {
        note!("warning: the image has only the lab's drivers; `make drivers` builds the others");
    }
    if !parts.has_microcode() {
        note!("warning: the image has no microcode; `make microcode` fetches Debian's");
    }
}

pub fn run(session: &Session, options: &Options) -> Result<()> {
    let (host, parts) = (read_host(&options.host)?, Parts::find()?);
    xoar_image::try_audit(&host)?.iter().for_each(|warning| note!("{warning}"));
    let credentials = credentials(session, &host, options.credentials.clone())?;
    if options.credentials.is_none() {
        join_peers(&host, &credentials)?;
    }
    let settings = xoar_image::Options { lab: false, credentials, audit: None };
    xoar_image::build(&host, &parts, &settings, &options.output)?;
    warn_of_missing(&parts);
    let (image, credentials) = (options.output.display(), settings.credentials.display());
    let result = json!({ "host": host.name, "image": image.to_string(), "credentials": credentials.to_string() });
    session
        .show(&result, |_| say!("Wrote {image}. The Toolstacks' credentials are in {credentials}."))
}
