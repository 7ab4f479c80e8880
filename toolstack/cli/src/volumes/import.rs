//! Sends a file to the host as a volume stream. The host keeps nothing of one that breaks off.

use anyhow::{Result, bail};
use xoar_api::{ImportQuery, JobKind, Route, Volume, VolumeQuery};
use xoar_client::Client;

use super::Source;
use super::progress::Transfer;

pub fn import(
    client: &Client,
    name: String,
    backend: Option<String>,
    source: &Source,
) -> Result<Volume> {
    send(client, name, ImportQuery { backend, ..ImportQuery::default() }, source)
}

pub fn send(client: &Client, name: String, query: ImportQuery, source: &Source) -> Result<Volume> {
    ::volumes::check_name(&name)?;
    if !source.is_difference() {
        // The host would only look at the BlkBack that is to hold the volume.
        let same = Route::Volume(name.clone(), VolumeQuery { backend: query.backend.clone() });
        if client.call::<Volume>(&same).is_ok() {
            bail!(::volumes::Error::Exists(name));
        }
    }
    let route = Route::ImportVolume(name.clone(), ImportQuery { stream: true, ..query });
    Transfer { client, kind: JobKind::Import, subject: &name }.upload(&route, source.stream()?)
}
