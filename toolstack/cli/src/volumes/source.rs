//! The file that an import reads. Its format is stated or named, and never guessed from its
//! content: a guest can write any header to its own raw disk.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use xoar_api::extents::{self, MAX_EXTENT, Piece};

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
}

pub type Pieces<'a> = Box<dyn Iterator<Item = io::Result<Piece>> + 'a>;

/// It can be read any number of times.
pub struct Source {
    file: File,
    format: Format,
}

impl Source {
    pub fn raw(file: File) -> Self {
        Self { file, format: Format::Raw }
    }

    pub fn open(path: &Path, format: Option<Format>) -> Result<Self> {
        let file = seekable(path).with_context(|| format!("cannot read {}", path.display()))?;
        let format = format.map_or_else(|| named_format(path, &file), Ok)?;
        Ok(Self { file, format })
    }

    /// The disk's size, and all of it that may be other than zeros.
    pub fn read(&self) -> io::Result<(u64, Pieces<'_>)> {
        let length = (&self.file).seek(SeekFrom::End(0))?;
        if self.format == Format::Qcow2 {
            let clusters = qcow2::Clusters::open(&self.file, length)?;
            return Ok((clusters.size, Box::new(clusters)));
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

/// A pipe is copied to a sparse file.
fn seekable(path: &Path) -> Result<File> {
    let mut file = File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
    if file.metadata()?.is_dir() || file.is_terminal() {
        bail!("it is neither a file nor a pipe");
    }
    if file.rewind().is_ok() {
        return Ok(file);
    }
    let copy = tempfile::tempfile()?;
    for piece in extents::pieces(file) {
        let (offset, bytes) = piece?;
        copy.set_len(offset + bytes.len() as u64)?;
        extents::nonzero(offset, &bytes).try_for_each(|(at, data)| copy.write_all_at(data, at))?;
    }
    Ok(copy)
}

/// The format that the file's name says, unless its content says another.
fn named_format(path: &Path, file: &File) -> Result<Format> {
    let mut start = [0; 128];
    let count = file.read_at(&mut start, 0)?;
    let has = |at: usize, mark| start[..count].get(at..).is_some_and(|rest| rest.starts_with(mark));
    let named = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("qcow2"));
    let path = path.display();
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
