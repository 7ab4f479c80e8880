//! `xoar volume`: the disks and kernels on the host.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};
use xoar_api::{
    CloneVolume, CreateVolume, ImportQuery, InitDisk, ResizeVolume, Route, Volume, VolumeQuery,
};
use xoar_client::Client;

use crate::output::table;
use crate::session::Session;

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
    /// Make a volume from a file; an import that is cut short leaves nothing
    #[command(allow_missing_positional = true)]
    Import {
        /// The default is the file's name
        name: Option<String>,
        /// '-' is the standard input
        file: PathBuf,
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
    /// Delete a volume and its data
    Delete { name: String },
    /// Prepare a blank disk for volumes
    Init {
        /// Also if it holds data that is not Xoar's, which is then lost
        #[arg(long)]
        erase: bool,
    },
}

pub fn run(session: &Session, Options { backend, command }: Options) -> Result<()> {
    let client = session.client()?;
    let query = VolumeQuery { backend: backend.clone() };
    let volume: Volume = match command {
        Command::List => return list(session, &client, backend),
        Command::Create { name, size } => {
            client.send(&Route::CreateVolume, &CreateVolume { name, size_bytes: size, backend })?
        }
        Command::Import { name, file } => {
            let name = name.or_else(|| Some(file.file_name()?.to_str()?.to_owned()));
            import(&client, name.context("give the volume a name")?, backend, open(&file)?)?
        }
        Command::Export { name, file } => {
            let mut content = client.download(&Route::ExportVolume(name, query))?;
            if file == Path::new("-") {
                io::copy(&mut content, &mut io::stdout()).context("the export was cut short")?;
                return Ok(());
            }
            export(content, &file)
                .with_context(|| format!("cannot export to {}", file.display()))?;
            return session.done();
        }
        Command::Clone { name, new_name } => {
            client.send(&Route::CloneVolume(name, query), &CloneVolume { name: new_name })?
        }
        Command::Resize { name, size } => {
            client.send(&Route::ResizeVolume(name, query), &ResizeVolume { size_bytes: size })?
        }
        Command::Delete { name } => {
            client.call::<()>(&Route::DeleteVolume(name, query))?;
            return session.done();
        }
        Command::Init { erase } => {
            client.send::<()>(&Route::InitDisk, &InitDisk { backend, erase })?;
            return session.done();
        }
    };
    session.show(&volume, |_| ())
}

fn list(session: &Session, client: &Client, backend: Option<String>) -> Result<()> {
    let mut volumes: Vec<Volume> = client.call(&Route::Volumes)?;
    volumes.retain(|volume| backend.as_ref().is_none_or(|name| *name == volume.backend));
    session.show(&volumes, |volumes| {
        let row = |volume: &Volume| {
            let Volume { name, backend, size_bytes, used_by } = volume;
            [name.clone(), show_size(*size_bytes), backend.clone(), used_by.join(",")]
        };
        table(["Name", "Size", "Backend", "Guests"], volumes.iter().map(row));
    })
}

/// Opens a file for [`import`], which reads it twice. A pipe is copied first.
fn open(path: &Path) -> Result<File> {
    let cannot = || format!("cannot read {}", path.display());
    let source = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let mut file = File::open(source).with_context(cannot)?;
    if file.metadata()?.is_dir() || file.is_terminal() {
        bail!("{} is neither a file nor a pipe", path.display());
    }
    if file.rewind().is_ok() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    copy_sparse(file, &mut copy).with_context(cannot)?;
    Ok(copy)
}

/// Sends a file with its checksum, which the Toolstack compares before it keeps the volume.
pub fn import(
    client: &Client,
    name: String,
    backend: Option<String>,
    mut file: File,
) -> Result<Volume> {
    // A refusal that comes in mid-upload may be lost with the connection, so ask first.
    ::volumes::check_name(&name)?;
    let existing: Vec<Volume> = client.call(&Route::Volumes)?;
    let same_disk = |volume: &&Volume| backend.as_ref().is_none_or(|name| *name == volume.backend);
    if existing.iter().filter(same_disk).any(|volume| volume.name == name) {
        bail!(::volumes::Error::Exists(name));
    }
    let length = file.seek(SeekFrom::End(0))?;
    let mut checksum = Sha256::new();
    file.rewind()?;
    io::copy(&mut BufReader::with_capacity(1 << 20, (&file).take(length)), &mut checksum)?;
    file.rewind()?;
    let query = ImportQuery { backend, sha256: Some(format!("{:x}", checksum.finalize())) };
    Ok(client.upload(&Route::ImportVolume(name, query), &mut file, length)?)
}

fn export(mut content: impl Read, path: &Path) -> Result<()> {
    // A device or a pipe is written, never replaced.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        io::copy(&mut content, &mut File::options().write(true).open(path)?)?;
        return Ok(());
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    copy_sparse(content, file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// Fills an empty file, with holes where the source has zeros.
fn copy_sparse(mut source: impl Read, file: &mut File) -> io::Result<()> {
    let mut block = Vec::new();
    while source.by_ref().take(64 << 10).read_to_end(&mut block)? > 0 {
        if block.iter().all(|&byte| byte == 0) {
            file.seek_relative(block.len() as i64)?;
        } else {
            file.write_all(&block)?;
        }
        block.clear();
    }
    let length = file.stream_position()?;
    file.set_len(length)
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
    use std::os::unix::fs::MetadataExt;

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

    #[test]
    fn an_export_is_sparse_and_keeps_its_length() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        let content = [vec![7; 10], vec![0; 8 << 20]].concat();
        export(content.as_slice(), &path).unwrap();
        assert!(std::fs::read(&path).unwrap() == content);
        assert!(path.metadata().unwrap().blocks() * 512 < 1 << 20);
    }

    #[test]
    fn an_export_that_fails_leaves_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        std::fs::write(&path, "old").unwrap();
        let unreadable = File::open(folder.path()).unwrap();
        assert!(export(b"new".chain(unreadable), &path).is_err());
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
