//! The private files, which are read-only and lie in the bundle.

use private_protocol::call::{Seek, Status};

use crate::{Error, Result};

const READ_ONLY_FILE: u32 = 0o100_400;
const READ_ONLY_FOLDER: u32 = 0o040_500;

pub struct File<'a> {
    content: &'a [u8],
    offset: u64,
}

pub fn open<'a>(files: &[(&str, &'a [u8])], path: &str) -> Result<File<'a>> {
    let (_, content) = files.iter().find(|(own, _)| *own == path).ok_or(Error::NotFound)?;
    Ok(File { content, offset: 0 })
}

/// A folder exists if a file is in it.
pub fn status(files: &[(&str, &[u8])], path: &str) -> Result<Status> {
    let folder = path.trim_end_matches('/');
    let is_within = |own: &str| own.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'));
    match files.iter().any(|(own, _)| is_within(own)) {
        true => Ok(Status { size: 0, mode: READ_ONLY_FOLDER }),
        false => open(files, path).map(|file| file.status()),
    }
}

impl File<'_> {
    pub fn read(&mut self, to: &mut [u8]) -> usize {
        let rest = self.content.get(self.offset as usize..).unwrap_or_default();
        let count = rest.len().min(to.len());
        to[..count].copy_from_slice(&rest[..count]);
        self.offset += count as u64;
        count
    }

    pub fn seek(&mut self, to: Seek) -> Result<u64> {
        let offset = match to {
            Seek::Start(offset) => Some(offset),
            Seek::Current(by) => self.offset.checked_add_signed(by),
            Seek::End(by) => self.status().size.checked_add_signed(by),
        };
        self.offset = offset.ok_or(Error::Unsupported)?;
        Ok(self.offset)
    }

    pub fn status(&self) -> Status {
        Status { size: self.content.len() as u64, mode: READ_ONLY_FILE }
    }
}
