//! Reads volumes off a dead host's disks, on any Linux. It opens the disks read-only, and trusts
//! nothing on them.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;
use volumes::{Controller, Error, Image, Overlay, Owner, Pool};

use crate::output;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the volumes on a host's disks
    List(Disks),
    /// Copy a volume from a host's disks to a new sparse file, or with - to standard output
    Export {
        name: String,
        file: PathBuf,
        #[command(flatten)]
        disks: Disks,
    },
}

#[derive(clap::Args)]
pub struct Disks {
    /// Every disk of the pool, as a device or an image, in any order
    #[arg(required = true, value_name = "DISK")]
    paths: Vec<PathBuf>,
    /// Only the volumes of this Toolstack, by its name or by the id that the list shows
    #[arg(long, value_name = "TOOLSTACK")]
    owner: Option<String>,
}

/// An image does not say how large its disk's sectors were, but its table lies in the second.
fn open_disk(path: &Path) -> Result<Overlay<Image>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let mut signature = [0; 8];
    let is_large = file.read_exact_at(&mut signature, 4096).is_ok() && &signature == b"EFI PART";
    Ok(Overlay::new(Image::new(file, if is_large { 4096 } else { 512 })))
}

impl Disks {
    fn open(&self) -> Result<(Pool, Vec<Owner>)> {
        let disks = self.paths.iter().map(|path| open_disk(path)).collect::<Result<Vec<_>>>()?;
        let mut pool = match Controller::of(disks).open() {
            Err(Error::Blank | Error::Foreign) => {
                bail!("there are no volumes of Xoar's; name whole disks, and not their partitions")
            }
            Err(Error::MissingDisk(number)) => {
                bail!("disk {number} of the pool is missing; name all")
            }
            other => other?,
        };
        let mut owners = pool.owners()?;
        if let Some(name) = &self.owner {
            owners.retain(|owner| *owner == Owner::named(name) || owner.to_string() == *name);
        }
        Ok((pool, owners))
    }
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::List(disks) => list(session, &disks),
        Command::Export { name, file, disks } => export(session, &name, &file, &disks),
    }
}

fn list(session: &Session, disks: &Disks) -> Result<()> {
    let ((mut pool, owners), mut all) = (disks.open()?, Vec::new());
    for owner in owners {
        all.extend(pool.volumes(owner)?.into_iter().filter(|it| it.complete).map(|it| (owner, it)));
    }
    if session.json {
        let describe = |(owner, volume): &(Owner, volumes::Volume)| {
            json!({
                "name": volume.name,
                "owner": owner.to_string(),
                "size_bytes": volume.bytes,
                "used_bytes": volume.mapped_bytes,
                "snapshot": volume.read_only,
            })
        };
        return Ok(output::json(&Vec::from_iter(all.iter().map(describe)))?);
    }
    let row = |(owner, volume): (Owner, volumes::Volume)| {
        let kind = if volume.read_only { "snapshot" } else { "volume" };
        [volume.name, owner.to_string(), volume.bytes.to_string(), kind.into()]
    };
    output::table(["Name", "Owner", "Bytes", "Kind"], all.into_iter().map(row));
    Ok(())
}

fn export(session: &Session, name: &str, path: &Path, disks: &Disks) -> Result<()> {
    let ((mut pool, owners), mut found) = (disks.open()?, Vec::new());
    for owner in owners {
        match pool.find(owner, name) {
            Ok((_, volume)) if volume.complete => found.push((owner, volume.bytes)),
            Ok(_) | Err(Error::NotFound(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let (owner, bytes) = match found[..] {
        [only] => only,
        [] => bail!("there is no volume {name:?}; `xoar rescue list` shows those that exist"),
        _ => bail!("several Toolstacks have a volume {name:?}; choose one with --owner"),
    };
    if path == Path::new("-") {
        let mut sink = io::stdout().lock();
        pool.export(owner, name, &mut sink)?;
        return Ok(sink.flush()?);
    }
    // It never takes an existing file, which could be one of the disks.
    let file =
        File::create_new(path).with_context(|| format!("cannot create {}", path.display()))?;
    let mut copy = || -> Result<()> {
        file.set_len(bytes)?;
        pool.read_mapped(owner, name, |offset, data| file.write_all_at(data, offset))?;
        Ok(file.sync_all()?)
    };
    copy().inspect_err(|_| drop(std::fs::remove_file(path)))?;
    if session.json {
        output::json(&json!({ "name": name, "owner": owner.to_string(), "size_bytes": bytes }))?;
    }
    Ok(())
}
