//! The store's log, which has a record of each transaction since the last checkpoint.
//! Trusts nothing that fails its checksum.
//!
//! A record lists the new values of words, so it can be applied any number of times, and to a page
//! of which any sectors have been written since. It takes whole pages, so no write ever touches an
//! earlier record. Each of its pages starts with its sequence number. In the first, the number of
//! changes and their checksum follow.

use super::page::{self, PAGE, WORDS, Words};
use crate::Error;
use crate::disks::Disks;
use crate::medium::Buffer;

/// The log has this many pages.
pub const PAGES: u64 = 112;
const HEADER_WORDS: usize = 2;
const CHANGES_PER_PAGE: usize = (WORDS - HEADER_WORDS) / 2;
/// This many pages are read at once.
const STRETCH: u64 = 8;

/// A page's number and a word's index, and the word's value.
pub type Change = [u64; 2];

pub struct Log {
    pub pool: u64,
    /// This is the number of its first page.
    pub start: u64,
    /// A page counts only if it has this number plus its own index.
    pub sequence: u64,
    pub used: u64,
}

fn summary(sequence: u64, changes: &[Change]) -> u64 {
    let mut hasher = crc32fast::Hasher::new_with_initial(sequence as u32);
    changes.as_flattened().iter().for_each(|word| hasher.update(&word.to_le_bytes()));
    (changes.len() as u64) << 32 | u64::from(hasher.finalize())
}

impl Log {
    fn sequence_of(&self, index: u64) -> u64 {
        self.sequence.wrapping_add(index)
    }

    /// Returns the address and the bytes of the next record, which then counts as written.
    pub fn append<'a>(
        &mut self,
        changes: &[Change],
        buffer: &'a mut Buffer,
    ) -> Result<(u64, &'a mut [u8]), Error> {
        let pages = changes.len().div_ceil(CHANGES_PER_PAGE);
        if self.used + pages as u64 > PAGES {
            return Err(Error::Io("a change to the pool is too large for its log".into()));
        }
        let (address, bytes) = ((self.start + self.used) * PAGE as u64, buffer.take(pages * PAGE));
        let mut first = summary(self.sequence_of(self.used), changes);
        for (part, bytes) in changes.chunks(CHANGES_PER_PAGE).zip(bytes.chunks_mut(PAGE)) {
            let mut words = [0; WORDS];
            words[..HEADER_WORDS].copy_from_slice(&[self.sequence_of(self.used), first]);
            words[HEADER_WORDS..][..2 * part.len()].copy_from_slice(part.as_flattened());
            page::seal(self.pool, self.start + self.used, &words, bytes);
            (first, self.used) = (0, self.used + 1);
        }
        Ok((address, bytes))
    }

    /// Passes each whole record to `apply`. Says whether the copies of all pages agreed.
    pub fn replay(
        &mut self,
        disks: &mut Disks,
        buffer: &mut Buffer,
        mut apply: impl FnMut(&[Change]),
    ) -> Result<bool, Error> {
        let (mut agreed, mut ended) = (true, false);
        let (mut changes, mut expected) = (Vec::<Change>::new(), 0);
        for first in (0..PAGES).step_by(STRETCH as usize) {
            let bytes = buffer.take(STRETCH as usize * PAGE);
            page::read(disks, self.start + first, bytes)?;
            for (index, bytes) in (first..).zip(bytes.chunks(PAGE)) {
                let (words, same): (Box<Words>, _) =
                    page::unseal(self.pool, self.start + index, bytes)?;
                agreed &= same;
                let is_current = words[0] == self.sequence_of(index);
                let starts_record = is_current && words[1] != 0;
                if starts_record && (ended || index != self.used) {
                    // It was written only after the record before it had been flushed.
                    return Err(Error::Damaged("a record in the pool's log is lost".into()));
                }
                expected = if starts_record { words[1] } else { expected };
                ended |= !is_current || index == self.used && !starts_record;
                if ended {
                    continue;
                }
                changes.extend(words[HEADER_WORDS..].as_chunks().0);
                if let Some(record) = changes.get(..(expected >> 32) as usize) {
                    ended = summary(self.sequence_of(self.used), record) != expected;
                    if !ended {
                        apply(record);
                        self.used = index + 1;
                    }
                    changes.clear();
                }
            }
            // The page after the end is looked at too.
            if ended && self.used + 1 < first + STRETCH {
                break;
            }
        }
        Ok(agreed)
    }
}
