//! `xoar volume`: the disks and kernels on the host.

pub mod draft;
pub mod export;
mod exported;
mod import;
mod listing;
mod packed;
mod packing;
pub mod progress;
mod source;
mod sparse;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xoar_api::{
    CloneVolume, CreateVolume, DeleteQuery, Drive, DriveContent, ExportQuery, ImportQuery,
    InitDisk, JobKind, RenameVolume, ResizeVolume, RevertVolume, Route, Volume, VolumeQuery,
};
use xoar_client::Client;
use xoar_config::parse_size;

use crate::session::Session;
pub use import::import;
use progress::Transfer;
use source::Format;
pub use source::Source;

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
    /// Show the room in each BlkBack's pool, and this Toolstack's share of it
    Df,
    /// Make a volume of zeros, of a size such as 512M or 10G
    Create {
        name: String,
        #[arg(value_parser = parse_size)]
        size: u64,
        /// Set all of its room aside, where it would take room only as it is written
        #[arg(long)]
        reserved: bool,
    },
    /// Make a volume from a raw or qcow2 file, also a packed one; a failed import leaves nothing
    ///
    /// A file from `export --since` is applied to the volume of that name, which must have the
    /// content of that snapshot.
    #[command(allow_missing_positional = true)]
    Import {
        /// The default is the file's name
        name: Option<String>,
        /// '-' is the standard input
        file: PathBuf,
        /// The default is qcow2 for a file named *.qcow2, and otherwise raw.
        /// With raw given, nothing is unpacked
        #[arg(long)]
        format: Option<Format>,
    },
    /// Copy a volume, also one in use, to a file that appears only when it is whole
    Export {
        name: String,
        /// '-' is the standard output
        file: PathBuf,
        /// Only what differs from this snapshot, in a file that `import` applies
        #[arg(long, value_name = "SNAPSHOT")]
        since: Option<String>,
        /// The default is qcow2 for a file named *.qcow2, and otherwise a sparse raw file
        #[arg(long)]
        format: Option<Format>,
    },
    /// Make a read-only copy that shares the volume's blocks, also of one in use
    Snapshot { name: String, new_name: String },
    /// Make a writable copy that shares the volume's blocks, also of one in use
    Clone { name: String, new_name: String },
    /// Give a volume the content of a snapshot; no running guest may have it
    Revert { name: String, snapshot: String },
    /// Rename a volume, also in the stored guests that need it; no running guest may have it
    Rename {
        name: String,
        new_name: String,
        /// Let the stored guests keep the old name, for another volume that will take it
        #[arg(long)]
        leave_stored: bool,
    },
    /// Give up a volume's reserved room, so that its guest's discards free blocks
    Thin { name: String },
    /// Make a volume larger, also under a running guest
    Resize {
        name: String,
        #[arg(value_parser = parse_size)]
        size: u64,
    },
    /// Delete a volume, and overwrite its data with zeros
    Delete {
        name: String,
        /// Also if a stored guest needs it
        #[arg(long)]
        force: bool,
    },
    /// List the imports, exports, backups and deletions that go on, and the latest that have failed
    Jobs,
    /// Cancel one of those jobs
    Cancel { job: u64 },
    /// List the disks of the BlkBacks' controllers, and what each holds
    Disks,
    /// Give a BlkBack's pool its blank disks, at first or later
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
        Command::List => return listing::volumes(session, &client, query),
        Command::Df => return listing::pools(session, &client, query),
        Command::Disks => return listing::disks(session, &client, query),
        Command::Jobs => return listing::jobs(session, &client),
        Command::Cancel { job } => {
            client.call::<()>(&Route::CancelJob(job.to_string()))?;
            return session.done();
        }
        Command::Create { name, size, reserved } => {
            let request = CreateVolume { name, size_bytes: size, reserved, backend };
            let job = Transfer { client: &client, kind: JobKind::Create, subject: &request.name };
            job.watch(|| client.send(&Route::CreateVolume, &request))?
        }
        Command::Import { name, file, format } => {
            // A name that was chosen says nothing of the file's folder.
            let path = name.is_none().then(|| file.to_string_lossy().into_owned());
            let name = name.or_else(|| default_name(&file)).context("give the volume a name")?;
            let query = ImportQuery { backend, path, ..ImportQuery::default() };
            import::send(&client, name, query, &Source::open(&file, format)?)?
        }
        Command::Export { name, file, since, format } => {
            let query = ExportQuery { backend, since, stream: true, extents: false };
            export(&client, &name, query, (&file, format))?;
            return if file == Path::new("-") { Ok(()) } else { session.done() };
        }
        Command::Snapshot { name, new_name } => {
            client.send(&Route::SnapshotVolume(name, query), &CloneVolume { name: new_name })?
        }
        Command::Clone { name, new_name } => {
            client.send(&Route::CloneVolume(name, query), &CloneVolume { name: new_name })?
        }
        Command::Revert { name, snapshot } => {
            client.send(&Route::RevertVolume(name, query), &RevertVolume { snapshot })?
        }
        Command::Rename { name, new_name, leave_stored } => {
            let request = RenameVolume { name: new_name, leave_stored };
            let volume: Volume = client.send(&Route::RenameVolume(name, query), &request)?;
            for guest in volume.stored_by.iter().flatten() {
                note!("note: the stored guest {guest} uses {}", volume.name);
            }
            volume
        }
        Command::Thin { name } => client.call(&Route::ThinVolume(name, query))?,
        Command::Resize { name, size } => {
            let route = Route::ResizeVolume(name.clone(), query);
            let job = Transfer { client: &client, kind: JobKind::Resize, subject: &name };
            job.watch(|| client.send(&route, &ResizeVolume { size_bytes: size }))?
        }
        Command::Delete { name, force } => {
            let route = Route::DeleteVolume(name.clone(), DeleteQuery { backend, force });
            let job = Transfer { client: &client, kind: JobKind::Delete, subject: &name };
            job.watch(|| client.call::<()>(&route))?;
            return session.done();
        }
        Command::Init { erase, disk } => {
            return init(session, &client, InitDisk { backend, erase, disk });
        }
    };
    session.show(&volume, |_| ())
}

/// The name by which a config's path finds the file.
fn default_name(file: &Path) -> Option<String> {
    ::volumes::names_for(file.file_name()?.to_str().filter(|name| *name != "-")?).pop()
}

fn export(
    client: &Client,
    name: &str,
    query: ExportQuery,
    (file, format): (&Path, Option<Format>),
) -> Result<()> {
    let chosen = format.unwrap_or(Format::named(file));
    let is_difference = query.since.is_some();
    ensure!(
        !is_difference || chosen == Format::Stream || chosen == Format::Raw && format.is_none(),
        "a difference is neither raw nor qcow2; leave out --format, and name it such as {name}.diff"
    );
    let stream = client.download(&Route::ExportVolume(name.into(), query))?;
    let exported =
        export::export(stream, file, if is_difference { Format::Stream } else { chosen });
    exported
        .map_err(|error| Transfer { client, kind: JobKind::Export, subject: name }.explain(error))
}

fn init(session: &Session, client: &Client, request: InitDisk) -> Result<()> {
    client.send::<()>(&Route::InitDisk, &request)?;
    let mut drives: Vec<Drive> =
        client.call(&Route::Drives(VolumeQuery { backend: request.backend }))?;
    drives.retain(|drive| drive.content == DriveContent::Volumes);
    // The first BlkBack is the default, and comes first.
    let first = drives.first().context("the disk has lost its new table")?.clone();
    drives.retain(|drive| drive.backend == first.backend);
    let named = drives.iter().find(|drive| Some(&drive.serial) == request.disk.as_ref());
    let answer =
        serde_json::json!({ "ok": true, "disk": named.unwrap_or(&first), "disks": drives });
    session.show(&answer, |_| {
        drives.iter().for_each(|drive| say!("{} keeps its volumes on {drive}", drive.backend))
    })
}
