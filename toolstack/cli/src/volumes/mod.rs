//! `xoar volume`: the disks and kernels on the host.

mod exported;
mod packed;
mod packing;
mod source;
mod sparse;
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xoar_api::{
    CloneVolume, CreateVolume, DeleteQuery, Drive, DriveContent, ExportQuery, ImportQuery,
    InitDisk, ResizeVolume, Route, Volume, VolumeQuery,
};
use xoar_client::Client;

use crate::output::{table, word};
use crate::session::Session;
pub use source::Source;
pub use transfer::import;

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

#[derive(clap::Args)]
pub struct Options {
    /// The BlkBack to use, where the Toolstack has several
    #[arg(long, global = true, value_name = "NAME")]
    backend: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the volumes
    List,
    /// Make a volume of zeros, of a size such as 512M or 10G
    Create {
        name: String,
        #[arg(value_parser = size)]
        size: u64,
    },
    /// Make a volume from a raw or qcow2 file, also a packed one; a failed import leaves nothing
    #[command(allow_missing_positional = true)]
    Import {
        /// The default is the file's name
        name: Option<String>,
        /// '-' is the standard input
        file: PathBuf,
        /// The default is qcow2 for a file named *.qcow2, and otherwise raw.
        /// With raw given, nothing is unpacked
        #[arg(long)]
        format: Option<source::Format>,
    },
    /// Copy a volume to a sparse file, which appears only when it is whole
    Export {
        name: String,
        /// '-' is the standard output
        file: PathBuf,
    },
    /// Copy a volume on its disk
    Clone { name: String, new_name: String },
    /// Make a volume larger
    Resize {
        name: String,
        #[arg(value_parser = size)]
        size: u64,
    },
    /// Delete a volume, and overwrite its data with zeros
    Delete {
        name: String,
        /// Also if a stored guest needs it
        #[arg(long)]
        force: bool,
    },
    /// List the disks of the BlkBacks' controllers, and what each holds
    Disks,
    /// Prepare a blank disk for volumes
    Init {
        /// Also if it holds data that is not Xoar's, which is then lost
        #[arg(long)]
        erase: bool,
        /// Which of the controller's disks, as `xoar volume disks` lists them
        #[arg(long, value_name = "SERIAL")]
        disk: Option<String>,
    },
}

pub fn run(session: &Session, Options { backend, command }: Options) -> Result<()> {
    let client = session.client()?;
    let query = VolumeQuery { backend: backend.clone() };
    let volume: Volume = match command {
        Command::List => return list(session, &client, query),
        Command::Disks => return disks(session, &client, query),
        Command::Create { name, size } => {
            client.send(&Route::CreateVolume, &CreateVolume { name, size_bytes: size, backend })?
        }
        Command::Import { name, file, format } => {
            // A name that was chosen says nothing of the file's folder.
            let path = name.is_none().then(|| file.to_string_lossy().into_owned());
            let name = name.or_else(|| default_name(&file)).context("give the volume a name")?;
            let query = ImportQuery { backend, path, ..ImportQuery::default() };
            transfer::check_free(&client, &name, &query)?;
            transfer::send(&client, name, query, &Source::open(&file, format)?)?
        }
        Command::Export { name, file } => {
            let route = Route::ExportVolume(name, ExportQuery { backend, extents: true });
            transfer::export(client.download(&route)?, &file)?;
            return if file == Path::new("-") { Ok(()) } else { session.done() };
        }
        Command::Clone { name, new_name } => {
            client.send(&Route::CloneVolume(name, query), &CloneVolume { name: new_name })?
        }
        Command::Resize { name, size } => {
            client.send(&Route::ResizeVolume(name, query), &ResizeVolume { size_bytes: size })?
        }
        Command::Delete { name, force } => {
            client.call::<()>(&Route::DeleteVolume(name, DeleteQuery { backend, force }))?;
            return session.done();
        }
        Command::Init { erase, disk } => {
            client.send::<()>(&Route::InitDisk, &InitDisk { backend, erase, disk })?;
            let drives: Vec<Drive> = client.call(&Route::Drives(query))?;
            // The first BlkBack is the default, and comes first.
            let drive = drives.iter().find(|drive| drive.content == DriveContent::Volumes);
            let drive = drive.context("the disk has lost its new table")?;
            let answer = serde_json::json!({ "ok": true, "disk": drive });
            return session
                .show(&answer, |_| say!("{} keeps its volumes on {drive}", drive.backend));
        }
    };
    session.show(&volume, |_| ())
}

/// The name by which a config's path finds the file.
fn default_name(file: &Path) -> Option<String> {
    ::volumes::names_for(file.file_name()?.to_str().filter(|name| *name != "-")?).pop()
}

fn list(session: &Session, client: &Client, query: VolumeQuery) -> Result<()> {
    let volumes: Vec<Volume> = client.call(&Route::Volumes(query))?;
    session.show(&volumes, |volumes| {
        let row = |volume: &Volume| {
            let Volume { name, backend, size_bytes, .. } = volume;
            [name.clone(), show_size(*size_bytes), backend.clone(), guests(volume)]
        };
        table(["Name", "Size", "Backend", "Guests"], volumes.iter().map(row));
        if volumes.iter().any(|volume| volume.stored_by.is_none()) {
            note!("warning: the stored guests cannot be read; `xoar list --stored` says why");
        }
    })
}

/// Those that have a volume attached, and then the other stored guests that need it.
fn guests(Volume { used_by, stored_by, .. }: &Volume) -> String {
    let stored = stored_by.iter().flatten().filter(|guest| !used_by.contains(guest));
    let all = used_by.iter().cloned().chain(stored.map(|guest| format!("{guest}(stored)")));
    Vec::from_iter(all.chain(stored_by.is_none().then(|| "?".into()))).join(",")
}

fn disks(session: &Session, client: &Client, query: VolumeQuery) -> Result<()> {
    let drives: Vec<Drive> = client.call(&Route::Drives(query))?;
    session.show(&drives, |drives| {
        let row = |drive: &Drive| {
            let Drive { backend, model, serial, size_bytes, content } = drive.clone();
            [backend, model, serial, show_size(size_bytes), word(content)]
        };
        table(["Backend", "Model", "Serial", "Size", "Holds"], drives.iter().map(row));
    })
}

/// Reads a size. Units are powers of 1024, however they are spelt.
fn size(text: &str) -> Result<u64, &'static str> {
    const HELP: &str = "write a whole number of bytes, or of K, M, G or T, such as 512M";
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit);
    let power = UNITS.iter().position(|known| *known == unit).ok_or(HELP)?;
    number.parse::<u64>().ok().and_then(|number| number.checked_mul(1 << (10 * power))).ok_or(HELP)
}

/// The exact size, in the largest unit that divides it.
fn show_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() as usize % 64 / 10).min(UNITS.len() - 1);
    format!("{}{}", bytes >> (10 * power), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["16M", "16m", " 16 MiB", "16MB", "16384k", "16777216"] {
            assert_eq!(size(text).map(show_size), Ok("16M".into()), "{text}");
        }
        for text in ["", "M", "-1", "1.5G", "16X", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
        assert_eq!([0, 1025].map(show_size), ["0", "1025"]);
    }
}
