//! Counts the references to each block and each node of a map, beyond the first.
//!
//! So only what is shared has a count. A count has four bits, which lets a page cover 500 MiB of
//! blocks. The few counts that need more have the rest in a word of a second array.

use super::map::Entry;
use super::roots::{Array, number};
use super::{Pool, damaged};
use crate::Error;

const BITS: u64 = 4;
const PER_WORD: u64 = 64 / BITS;
const FULL: u64 = (1 << BITS) - 1;

/// Returns the kind of an entry, and its number among those of that kind.
fn place(entry: Entry) -> Option<(usize, u64)> {
    match entry {
        Entry::Empty => None,
        Entry::Block(block) => Some((0, block)),
        Entry::Node { page, .. } => Some((1, page)),
        Entry::Run { extent, index, height } => Some((1 + height, index << 8 | u64::from(extent))),
    }
}

impl Pool {
    pub(super) fn is_shared(&mut self, entry: Entry) -> Result<bool, Error> {
        let Some((kind, index)) = place(entry) else { return Ok(false) };
        let word = self.read_one(Array::FewReferences(kind), index / PER_WORD)?;
        Ok(word >> (index % PER_WORD * BITS) & FULL != 0)
    }

    pub(super) fn add_reference(&mut self, entry: Entry) -> Result<(), Error> {
        let Some((kind, index)) = place(entry) else { return Ok(()) };
        self.restock()?;
        let (few, shift) = (Array::FewReferences(kind), index % PER_WORD * BITS);
        let word = self.read_one(few, index / PER_WORD)?;
        if word >> shift & FULL < FULL {
            return self.write(few, index / PER_WORD, &[word + (1 << shift)]);
        }
        let more = number(self.read_one(Array::ManyReferences(kind), index)?)?;
        self.write(Array::ManyReferences(kind), index, &[more + 1])
    }

    /// Drops one of the references to something that is shared. It needs no page.
    pub(super) fn drop_reference(&mut self, entry: Entry) -> Result<(), Error> {
        let Some((kind, index)) = place(entry) else { return Ok(()) };
        let (few, shift) = (Array::FewReferences(kind), index % PER_WORD * BITS);
        let word = self.read_one(few, index / PER_WORD)?;
        let more = match word >> shift & FULL {
            0 => return Err(damaged("a count of references that is too low")),
            FULL => self.read_one(Array::ManyReferences(kind), index)?,
            _ => 0,
        };
        match more {
            0 => self.write(few, index / PER_WORD, &[word - (1 << shift)]),
            _ => self.write(Array::ManyReferences(kind), index, &[more - 1]),
        }
    }
}
