//! A guard: the ranges of a disk that its guest may not read. It is a small volume of its own, so
//! it outlasts a rollback, and so does the note in its record that a read was refused.
//!
//! It has `xoargrd1`, the number of ranges, and for each its start, its end and its tag. All are
//! little-endian words of 64 bits. The Toolstack that wrote it is not trusted.

use std::ops::Range;

use crate::pool::{Io, Key, Outcome, Pool};
use crate::{Error, Origin, Owner, Volume};

const MARK: [u8; 8] = *b"xoargrd1";
const WORD: usize = 8;
const SECTOR: usize = 512;
pub const MAX_GUARDED: usize = 8192;

/// Each range has a tag, which tells the Toolstack why it is there.
pub type Guarded = (Range<u64>, u16);

pub struct Guard {
    key: Key,
    /// These ascend, and do not overlap.
    ranges: Vec<Guarded>,
}

impl Guard {
    /// Returns the name of the guard that goes with a volume.
    pub fn name_for(volume: &str) -> String {
        format!("{volume}.guard")
    }

    /// Returns a guard's content, in whole sectors.
    pub fn encode(ranges: &[Guarded]) -> Vec<u8> {
        let words = ranges.iter().flat_map(|(range, tag)| [range.start, range.end, (*tag).into()]);
        let words = [ranges.len() as u64].into_iter().chain(words);
        let mut bytes = Vec::from_iter(MARK.into_iter().chain(words.flat_map(u64::to_le_bytes)));
        bytes.resize(bytes.len().next_multiple_of(SECTOR), 0);
        bytes
    }

    pub fn open(pool: &mut Pool, owner: Owner, name: &str) -> Result<Self, Error> {
        let (key, Volume { bytes, .. }) = pool.find(owner, name)?;
        let refusal = || Error::Io(format!("volume {name:?} is no guard"));
        if bytes > ((2 + 3 * MAX_GUARDED) * WORD).next_multiple_of(SECTOR) as u64 {
            return Err(refusal());
        }
        let mut content = vec![0; bytes as usize / SECTOR * SECTOR];
        let read = Io { volume: key, write: false, offset: 0, data: &mut content };
        let is_read = pool.serve(&mut [read]) == [Outcome::Done];
        let ranges = decode(&content).filter(|_| is_read).ok_or_else(refusal)?;
        Ok(Self { key, ranges })
    }

    pub fn size(&self) -> usize {
        self.ranges.len()
    }

    /// Returns the tag of a range that has any of these bytes.
    pub fn forbids(&self, bytes: &Range<u64>) -> Option<u16> {
        let next = self.ranges.partition_point(|(range, _)| range.end <= bytes.start);
        self.ranges.get(next).filter(|(range, _)| range.start < bytes.end).map(|(_, tag)| *tag)
    }

    /// Notes a refusal on the disk, unless one has been noted. That needs no room.
    pub fn note(&self, pool: &mut Pool, tag: u16) -> Result<(), Error> {
        pool.set_first_origin(self.key, Origin(u64::from(tag) + 1))
    }

    /// Returns the tag of the first refusal that a guard has noted.
    pub fn refusal(guard: &Volume) -> Option<u16> {
        guard.origin.0.checked_sub(1).map(|tag| tag as u16)
    }
}

fn decode(content: &[u8]) -> Option<Vec<Guarded>> {
    let (count, words) = content.strip_prefix(&MARK)?.as_chunks::<WORD>().0.split_first()?;
    let entries = words.as_chunks::<3>().0.get(..u64::from_le_bytes(*count).try_into().ok()?)?;
    let mut last = 0;
    let range = |entry: &[[u8; WORD]; 3]| {
        let [start, end, tag] = entry.map(u64::from_le_bytes);
        let ascends = std::mem::replace(&mut last, end) <= start && start < end;
        ascends.then_some((start..end, tag.try_into().ok()?))
    };
    entries.iter().map(range).collect()
}
