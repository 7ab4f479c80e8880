//! A file's extended attributes, which include its ACLs and its capabilities.

use alloc::vec::Vec;

use super::{Filesystem, Inode};
use crate::disk::{Error, Result, le};

const MARK: u64 = 0xea02_0000;
const BLOCK_HEADER: usize = 32;
const ENTRY: usize = 16;

/// The number of a name's prefix, the rest of the name, and the value.
pub type Attribute = (u8, Vec<u8>, Vec<u8>);

impl Filesystem<'_> {
    /// Returns those in the inode and those in its block, sorted by their names.
    pub fn attributes(&self, inode: &Inode) -> Result<Vec<Attribute>> {
        let (mut all, block) = (Vec::new(), inode.attribute_block(self.is_wide()));
        if le::<4>(inode.spare(), 0) == MARK {
            add(&inode.spare()[4..], 0, &mut all)?;
        }
        if block != 0 {
            let block = Some(self.read_block(block)?).filter(|block| le::<4>(block, 0) == MARK);
            add(&block.ok_or(BROKEN)?, BLOCK_HEADER, &mut all)?;
        }
        // Of two with one name Linux takes the first, and this sort keeps their order.
        all.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        Ok(all)
    }
}

const BROKEN: Error = Error::Damaged("broken attributes");

/// The entries start at `at`, and the places of their values count from the start of `room`.
fn add(room: &[u8], mut at: usize, all: &mut Vec<Attribute>) -> Result<()> {
    while le::<4>(room, at) != 0 {
        let part =
            |start: usize, length: u64| room.get(start..start + length as usize).ok_or(BROKEN);
        let name = part(at + ENTRY, le::<1>(room, at))?;
        let value = part(le::<2>(room, at + 2) as usize, le::<4>(room, at + 8))?;
        if le::<4>(room, at + 4) != 0 {
            return Err(BROKEN);
        }
        all.push((room[at + 1], name.into(), value.into()));
        at += (ENTRY + name.len()).next_multiple_of(4);
    }
    Ok(())
}
