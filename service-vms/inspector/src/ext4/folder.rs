//! A folder's entries. The nodes of a folder's index look like unused entries, so all of its
//! blocks are read in the same way.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::{Filesystem, Inode};
use crate::disk::{Error, Result, le};

const HEADER: usize = 8;

/// Each name leads to an inode.
pub type Entries = BTreeMap<Vec<u8>, u32>;

impl Filesystem<'_> {
    /// Leaves out `.` and `..`. What is no folder has no entries.
    pub fn entries(&self, folder: &Inode) -> Result<Entries> {
        let mut entries = Entries::new();
        if !folder.is_folder() {
            return Ok(entries);
        }
        for run in self.runs(folder)? {
            let bytes = run.bytes.min(folder.size().saturating_sub(run.position));
            for offset in (0..bytes).step_by(self.block as usize) {
                add_block(&self.read(run.place + offset, self.block as usize)?, &mut entries)?;
            }
        }
        entries.retain(|name, _| !matches!(&name[..], b"." | b".."));
        Ok(entries)
    }
}

fn add_block(mut block: &[u8], entries: &mut Entries) -> Result<()> {
    while !block.is_empty() {
        let broken = Error::Damaged("a broken folder");
        let (inode, length) = (le::<4>(block, 0) as u32, le::<2>(block, 4) as usize);
        let (entry, rest) = block.split_at_checked(length).ok_or(broken)?;
        let name = entry.get(HEADER..HEADER + le::<1>(entry, 6) as usize).ok_or(broken)?;
        if inode != 0 {
            if name.is_empty() || name.iter().any(|byte| matches!(byte, 0 | b'/')) {
                return Err(broken);
            } else if entries.insert(name.into(), inode).is_some() {
                return Err(Error::Damaged("two files of one name"));
            }
        }
        block = rest;
    }
    Ok(())
}
