//! A checksummed value in the recovery box, which a rollback can interrupt at any instruction.
//!
//! There are two copies and a word that says which is current. A store fills the other copy and
//! then changes the word, so a load sees the old value or the new one. The checksum catches
//! damage and not malice: the value stays [`Tainted`].

use std::sync::Arc;

use anyhow::{Result, ensure};
use tainted::Tainted;

use crate::shared::SharedPages;

/// Values of the first word. They change with the format, so another release's box is discarded.
const EMPTY: u32 = 0;
const CURRENT: [u32; 2] = [u32::from_le_bytes(*b"XR1a"), u32::from_le_bytes(*b"XR1b")];
/// A copy's length and checksum.
const HEADER: usize = 8;

pub enum Loaded {
    Empty,
    Corrupt,
    Valid(Tainted<Vec<u8>>),
}

pub struct Record {
    pages: Arc<SharedPages>,
    offset: usize,
    capacity: usize,
}

impl Record {
    /// The bytes that a record takes for values of up to `capacity` bytes.
    pub const fn size(capacity: usize) -> usize {
        4 + 2 * (HEADER + capacity.next_multiple_of(4))
    }

    /// The record in the [`Record::size`] bytes at `offset`, which is a multiple of 4.
    pub fn new(pages: Arc<SharedPages>, offset: usize, capacity: usize) -> Self {
        Self { pages, offset, capacity }
    }

    pub fn load(&self) -> Loaded {
        match self.word(self.offset) {
            EMPTY => Loaded::Empty,
            word => CURRENT
                .iter()
                .position(|&current| current == word)
                .and_then(|copy| self.read_copy(copy))
                .map_or(Loaded::Corrupt, |value| Loaded::Valid(Tainted::new(value))),
        }
    }

    pub fn store(&self, value: &[u8]) -> Result<()> {
        ensure!(value.len() <= self.capacity, "the recovery box holds {} bytes", self.capacity);
        let copy = usize::from(self.word(self.offset) == CURRENT[0]);
        let at = self.copy_offset(copy);
        self.pages.write(at + HEADER, value);
        self.pages.store_u32(at, value.len() as u32);
        self.pages.store_u32(at + 4, crc32fast::hash(value));
        self.pages.store_u32(self.offset, CURRENT[copy]);
        Ok(())
    }

    pub fn clear(&self) {
        self.pages.store_u32(self.offset, EMPTY);
    }

    fn read_copy(&self, copy: usize) -> Option<Vec<u8>> {
        let at = self.copy_offset(copy);
        let length = Some(self.word(at) as usize).filter(|&length| length <= self.capacity)?;
        let mut value = vec![0; length];
        self.pages.copy_out(at + HEADER, &mut value);
        (crc32fast::hash(&value) == self.word(at + 4)).then_some(value)
    }

    fn copy_offset(&self, copy: usize) -> usize {
        self.offset + 4 + copy * (HEADER + self.capacity.next_multiple_of(4))
    }

    fn word(&self, offset: usize) -> u32 {
        let mut word = [0; 4];
        self.pages.copy_out(offset, &mut word);
        u32::from_ne_bytes(word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record() -> Record {
        Record::new(Arc::new(SharedPages::private(1).unwrap()), 8, 30)
    }

    fn value(record: &Record) -> Option<Vec<u8>> {
        match record.load() {
            Loaded::Valid(value) => Some(value.opaque()),
            _ => None,
        }
    }

    #[test]
    fn a_store_cut_short_leaves_the_old_value() {
        let record = record();
        assert!(matches!(record.load(), Loaded::Empty));
        for (old, new) in [(b"one", b"two"), (b"two", b"six"), (b"six", b"ten")] {
            record.store(old).unwrap();
            let before = record.word(record.offset);
            record.store(new).unwrap();
            assert_eq!(value(&record).unwrap(), new);
            // All but the last step.
            record.pages.store_u32(record.offset, before);
            assert_eq!(value(&record).unwrap(), old);
        }
    }

    #[test]
    fn any_damaged_byte_of_the_current_copy_is_noticed() {
        for damaged in 0..4 + HEADER + 30 {
            let record = record();
            record.store(&[7; 30]).unwrap();
            let mut byte = [0];
            record.pages.copy_out(record.offset + damaged, &mut byte);
            record.pages.write(record.offset + damaged, &[!byte[0]]);
            assert!(matches!(record.load(), Loaded::Corrupt), "byte {damaged}");
        }
    }

    #[test]
    fn a_value_too_long_is_refused() {
        assert!(record().store(&[0; 31]).is_err());
    }
}
