//! Imports and exports. Both carry a checksummed stream of extents, and leave nothing if it breaks.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};
use xoar_api::extents::{CHECKSUM_BYTES, Decoder, Encoder, MAX_EXTENT};
use xoar_api::{ImportQuery, Route, Volume, VolumeQuery};
use xoar_client::Client;

use super::Source;

/// It shows only if the standard error is a terminal.
fn progress(doing: &'static str, bytes: u64) -> ProgressBar {
    let template = "{prefix} {wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is well-formed");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_prefix(doing)
        .with_finish(ProgressFinish::AndClear)
}

pub fn import(
    client: &Client,
    name: String,
    backend: Option<String>,
    source: &Source,
) -> Result<Volume> {
    let query = ImportQuery { backend, ..ImportQuery::default() };
    check_free(client, &name, &query)?;
    send(client, name, query, source)
}

/// A refusal that comes in mid-upload may be lost with the connection, so ask this first.
pub fn check_free(client: &Client, name: &str, query: &ImportQuery) -> Result<()> {
    ::volumes::check_name(name)?;
    let list = Route::Volumes(VolumeQuery { backend: query.backend.clone() });
    if client.call::<Vec<Volume>>(&list)?.iter().any(|volume| volume.name == name) {
        bail!(::volumes::Error::Exists(name.into()));
    }
    Ok(())
}

/// Reads the source twice: for the stream's length and checksum, and to send it. So a damaged image
/// is refused before the host is touched, and so is one that changes meanwhile.
pub fn send(client: &Client, name: String, query: ImportQuery, source: &Source) -> Result<Volume> {
    let (length, checksum) = measure(source)?;
    let (size, pieces) = source.read()?;
    let stream = Encoder::new(size, pieces).chain(io::repeat(0));
    let stream = stream.take(length - CHECKSUM_BYTES as u64).chain(checksum.as_slice());
    let route = Route::ImportVolume(name, ImportQuery { extents: true, ..query });
    Ok(client.upload(&route, &mut progress("Sending", length).wrap_read(stream), length)?)
}

fn measure(source: &Source) -> Result<(u64, Vec<u8>)> {
    let (size, pieces) = source.read()?;
    let bar = progress("Reading", size);
    let pieces = pieces.inspect(|piece| piece.iter().for_each(|(at, _)| bar.set_position(*at)));
    let (mut stream, mut buffer) = (Encoder::new(size, pieces), vec![0; MAX_EXTENT]);
    let (mut length, mut end) = (0, Vec::new());
    while let count @ 1.. = stream.read(&mut buffer)? {
        length += count as u64;
        end.extend(&buffer[count.saturating_sub(CHECKSUM_BYTES)..count]);
        end.drain(..end.len().saturating_sub(CHECKSUM_BYTES));
    }
    Ok((length, end))
}

/// Writes a stream's volume to `path`, where `-` is the standard output.
pub fn export(stream: impl Read, path: &Path) -> Result<()> {
    let decoder = Decoder::new(BufReader::new(stream))?;
    if path == Path::new("-") {
        return pour(decoder, io::stdout().lock()).context("the export was cut short");
    }
    // A device or a pipe is written, never replaced.
    let written = if path.metadata().is_ok_and(|found| !found.is_file()) {
        File::options().write(true).open(path).and_then(|file| pour(decoder, file))
    } else {
        replace(decoder, path)
    };
    written.with_context(|| format!("cannot export to {}", path.display()))
}

fn each_extent(
    mut decoder: Decoder<impl Read>,
    mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let bar = progress("Receiving", decoder.size());
    while let Some((offset, bytes)) = decoder.extent()? {
        write(offset, &bytes)?;
        bar.set_position(offset);
    }
    write(decoder.size(), &[])
}

/// Writes the zeros too.
fn pour(decoder: Decoder<impl Read>, mut sink: impl Write) -> io::Result<()> {
    let mut position = 0;
    each_extent(decoder, |offset, bytes| {
        io::copy(&mut io::repeat(0).take(offset - position), &mut sink)?;
        position = offset + bytes.len() as u64;
        sink.write_all(bytes)
    })?;
    sink.flush()
}

/// Until it is whole the file has no name, so that no interruption leaves a part of it.
fn replace(decoder: Decoder<impl Read>, path: &Path) -> io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    let fill = |file: &File| {
        file.set_len(decoder.size())?;
        each_extent(decoder, |offset, bytes| file.write_all_at(bytes, offset))?;
        super::exported::mark(file);
        file.sync_all()
    };
    let draft = match open(folder, OFlags::TMPFILE | OFlags::WRONLY, Mode::RUSR | Mode::WUSR) {
        Ok(nameless) => {
            let file = File::from(nameless);
            fill(&file)?;
            let own = format!("/proc/self/fd/{}", file.as_raw_fd());
            let link = |name: &Path| Ok(linkat(CWD, &own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
            tempfile::Builder::new().make_in(folder, link)?.into_temp_path()
        }
        // Some filesystems, such as NFS, have no such files.
        Err(_) => {
            let named = tempfile::NamedTempFile::new_in(folder)?;
            fill(named.as_file())?;
            named.into_temp_path()
        }
    };
    Ok(draft.persist(path)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use xoar_api::extents::pieces;

    use super::*;

    fn stream(content: &[u8]) -> impl Read {
        Encoder::new(content.len() as u64, pieces(content))
    }

    #[test]
    fn an_export_is_sparse_in_a_file_and_whole_in_a_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        let content = [vec![0; 1 << 20], vec![7; 10], vec![0; 8 << 20]].concat();
        export(stream(&content), &path).unwrap();
        assert!(std::fs::read(&path).unwrap() == content);
        assert!(path.metadata().unwrap().blocks() * 512 < 1 << 20);
        let mut poured = Vec::new();
        pour(Decoder::new(stream(&content)).unwrap(), &mut poured).unwrap();
        assert!(poured == content);
    }

    #[test]
    fn an_export_is_imported_as_it_is_until_its_file_is_changed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk.gz");
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        packer.write_all(&[7; 4096]).unwrap();
        let packed = packer.finish().unwrap();
        let size = || Source::open(&path, None).unwrap().read().unwrap().0;
        export(stream(&packed), &path).unwrap();
        let has_attributes =
            rustix::fs::setxattr(folder.path(), "user.a", b"", rustix::fs::XattrFlags::empty());
        assert_eq!(size(), if has_attributes.is_ok() { packed.len() as u64 } else { 4096 });
        std::fs::write(&path, packed.repeat(2)).unwrap();
        assert_eq!(size(), 8192);
    }

    #[test]
    fn an_export_that_fails_leaves_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        std::fs::write(&path, "old").unwrap();
        assert!(export(stream(b"new").take(40), &path).is_err());
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
