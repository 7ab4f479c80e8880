//! Writes files in which zeros take no room.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use xoar_api::extents::{self, MAX_EXTENT};

pub fn write_nonzero(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    extents::nonzero(offset, bytes).try_for_each(|(at, data)| file.write_all_at(data, at))
}

/// A temporary file in which zeros take no room.
pub struct Sparse(File, u64);

impl Sparse {
    /// The file is what `fill` writes.
    pub fn filled(fill: impl FnOnce(&mut BufWriter<Self>) -> io::Result<()>) -> io::Result<File> {
        let empty = Self(tempfile::tempfile().map_err(in_temporary_file)?, 0);
        let mut writer = BufWriter::with_capacity(MAX_EXTENT, empty);
        fill(&mut writer)?;
        let Self(file, length) = writer.into_inner()?;
        file.set_len(length).map(|()| file)
    }
}

fn in_temporary_file(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    io::Error::other(format!("{}: {error}; name another folder in TMPDIR", folder.display()))
}

impl Write for Sparse {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_nonzero(&self.0, self.1, bytes).map_err(in_temporary_file)?;
        self.1 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
