//! The file that an import reads. Its format is stated or named, and never guessed from its
//! content: a guest can write any header to its own raw disk. Only a difference is known by its
//! start, since the host applies it to nothing but the very content that it names.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use tempfile::NamedTempFile;
use xoar_api::extents::{self, MAX_EXTENT, Piece};
use xoar_api::stream::{self, Decoder, Merge};

use super::packed::{self, ending};
use super::packing::Packing;
use super::sparse::{Sparse, write_nonzero};
use super::{exported, progress};

/// The endings and marks of archives, and of packers that are not unpacked.
const ARCHIVES: [(&str, &[u8]); 4] =
    [("zip", b"PK\x03\x04"), ("7z", b"7z\xbc\xaf"), ("rar", b"Rar!"), ("lzo", b"\x89LZO")];
/// Where each has its mark.
const OTHER_FORMATS: [(&str, usize, &[u8]); 5] = [
    ("VMDK", 0, b"KDMV"),
    ("VHD", 0, b"conectix"),
    ("VHDX", 0, b"vhdxfile"),
    ("QED", 0, b"QED\0"),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Raw,
    Qcow2,
    /// Xoar's own, for a difference or a file of a backup
    Stream,
}

impl Format {
    /// Returns the format that a file's name says.
    pub fn named(path: &Path) -> Self {
        match ending(path).as_str() {
            "qcow2" => Self::Qcow2,
            "xoar" => Self::Stream,
            _ => Self::Raw,
        }
    }
}

type Parts<'a> = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + 'a>;
pub type Pieces<'a> = Box<dyn Iterator<Item = io::Result<Piece>> + 'a>;

/// It can be read any number of times.
pub struct Source {
    file: File,
    format: Format,
    /// It was unpacked, or read from a pipe.
    is_copy: bool,
}

impl Source {
    pub fn raw(file: File) -> Self {
        Self { file, format: Format::Raw, is_copy: false }
    }

    pub fn open(path: &Path, format: Option<Format>) -> Result<Self> {
        let shown = path.display();
        let (file, is_pipe) = seekable(path).with_context(|| format!("cannot read {shown}"))?;
        if format.map_or_else(|| exported::is_marked(&file), |format| format == Format::Raw) {
            return Ok(Self { is_copy: is_pipe, ..Self::raw(file) });
        }
        let is_named_packed = Packing::is_ending(&ending(path));
        let name = (is_named_packed || !is_pipe && path != Path::new("-")).then_some(path);
        let disk =
            packed::unpacked(&file, name).with_context(|| format!("cannot import {shown}"))?;
        let format = match (format, &disk) {
            (Some(format), _) => format,
            (None, None) => named_format(path, &file)?,
            (None, Some(disk)) => named_format(&path.with_extension(""), disk).context(
                "--format raw unpacks nothing, so unpack the file yourself before you give it",
            )?,
        };
        Ok(Self { is_copy: is_pipe || disk.is_some(), file: disk.unwrap_or(file), format })
    }

    /// The disk as a raw file, unless the file that was opened is one.
    pub fn converted(&self) -> Result<Option<NamedTempFile>> {
        if self.format == Format::Raw && !self.is_copy {
            return Ok(None);
        }
        let (raw, (size, pieces)) = (NamedTempFile::new()?, self.read()?);
        raw.as_file().set_len(size)?;
        for piece in pieces {
            let (offset, bytes) = piece?;
            write_nonzero(raw.as_file(), offset, &bytes)?;
        }
        Ok(Some(raw))
    }

    pub fn is_difference(&self) -> bool {
        self.format == Format::Stream && is_difference(&self.file)
    }

    /// Returns the parts of its volume stream. The last comes only if the file has not changed.
    pub fn stream(&self) -> io::Result<Parts<'_>> {
        if self.is_difference() {
            let bar = progress::bar("Sending".into(), self.file.metadata()?.len());
            let pieces = extents::pieces(bar.wrap_read(from_start(&self.file)?));
            return Ok(Box::new(pieces.map(|piece| piece.map(|(_, bytes)| bytes))));
        }
        let version = || self.file.metadata().map(|it| (it.len(), it.mtime(), it.mtime_nsec()));
        let (before, (size, pieces)) = (version()?, self.read()?);
        let bar = progress::bar("Sending".into(), size);
        let pieces = pieces.inspect(move |it| it.iter().for_each(|(at, _)| bar.set_position(*at)));
        let check = std::iter::once_with(move || match version()? == before {
            true => Ok((size, Vec::new())),
            false => Err(io::Error::other("the file has changed while it was read")),
        });
        Ok(Box::new(stream::encode(size, pieces.chain(check))))
    }

    /// The disk's size, and all of it that may be other than zeros.
    pub fn read(&self) -> io::Result<(u64, Pieces<'_>)> {
        let length = (&self.file).seek(SeekFrom::End(0))?;
        if self.format == Format::Qcow2 {
            let clusters = qcow2::Clusters::open(&self.file, length)?;
            return Ok((clusters.size, Box::new(clusters)));
        } else if self.format == Format::Stream {
            let stream = io::BufReader::new(from_start(&self.file)?);
            let content = Merge::new([("the file".into(), stream)])?;
            return Ok((content.size(), Box::new(content)));
        }
        let mut end = 0;
        let next = move || {
            let start = match rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(end)) {
                Ok(data) => data,
                Err(Errno::NXIO) => length,
                // A device tells of no holes.
                Err(_) => end,
            };
            let mut bytes = vec![0; length.saturating_sub(start).min(MAX_EXTENT as u64) as usize];
            end = start + bytes.len() as u64;
            (start < length)
                .then(|| self.file.read_exact_at(&mut bytes, start).map(|()| (start, bytes)))
        };
        Ok((length, Box::new(std::iter::from_fn(next))))
    }
}

fn from_start(mut file: &File) -> io::Result<impl Read> {
    file.rewind().map(|()| file)
}

fn is_difference(file: &File) -> bool {
    from_start(file).and_then(Decoder::new).is_ok_and(|stream| stream.header().base.is_some())
}

/// Also says whether it was a pipe, which is copied to a sparse file.
fn seekable(path: &Path) -> Result<(File, bool)> {
    let mut file = File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
    if file.metadata()?.is_dir() || file.is_terminal() {
        bail!("it is neither a file nor a pipe");
    }
    if file.rewind().is_ok() {
        return Ok((file, false));
    }
    Ok((Sparse::filled(|copy| io::copy(&mut file, copy).map(drop))?, true))
}

/// The format that the file's name says, unless its content says another.
fn named_format(path: &Path, file: &File) -> Result<Format> {
    let mut start = [0; 128];
    let count = file.read_at(&mut start, 0)?;
    let has = |at: usize, mark| start[..count].get(at..).is_some_and(|rest| rest.starts_with(mark));
    let (format, ending, path) = (Format::named(path), ending(path), path.display());
    if format == Format::Stream || is_difference(file) {
        return Ok(Format::Stream);
    } else if has(0, &stream::MAGIC) {
        bail!(
            "{path} looks like a volume stream, or like a damaged difference; give --format stream, \
             or --format raw"
        );
    }
    let named = format == Format::Qcow2;
    if ARCHIVES.iter().any(|(known, mark)| ending == *known && has(0, mark)) {
        bail!(
            "{path} is a {ending} file; unpack it first, or give --format raw to import its bytes"
        );
    }
    if let Some((name, ..)) = OTHER_FORMATS.iter().find(|(_, at, mark)| has(*at, mark)) {
        bail!(
            "{path} looks like a {name} image; convert it with `qemu-img convert`, \
             or give --format raw to import its bytes"
        );
    }
    match (named, has(0, qcow2::MAGIC)) {
        (true, true) => Ok(Format::Qcow2),
        (false, false) => Ok(Format::Raw),
        (true, false) => bail!("{path} is no qcow2 image; give --format raw to import its bytes"),
        (false, true) => {
            bail!("{path} looks like a qcow2 image; give --format qcow2, or --format raw")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_is_never_guessed() {
        let folder = tempfile::tempdir().unwrap();
        let open = |name: &str, content: &[u8], format| {
            std::fs::write(folder.path().join(name), content).unwrap();
            Source::open(&folder.path().join(name), format).map(|source| source.format).ok()
        };
        assert_eq!(open("a.img", b"x", None), Some(Format::Raw));
        assert_eq!(open("a.QCOW2", qcow2::MAGIC, None), Some(Format::Qcow2));
        assert_eq!(open("a.img", qcow2::MAGIC, Some(Format::Raw)), Some(Format::Raw));
        for (name, content) in [("a.img", qcow2::MAGIC), ("a.qcow2", b"x"), ("a.vmdk", b"KDMV")] {
            assert_eq!(open(name, content, None), None, "{name}");
        }
    }

    #[test]
    fn the_holes_of_a_raw_file_are_not_read() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"data", 1 << 36).unwrap();
        file.set_len(1 << 37).unwrap();
        let source = Source::raw(file);
        let (size, pieces) = source.read().unwrap();
        let pieces: Vec<Piece> = pieces.take(20).map(Result::unwrap).collect();
        assert!(size == 1 << 37 && pieces.len() < 20);
        assert!(pieces[0].0 == 1 << 36 && pieces[0].1.starts_with(b"data"));
    }
}
