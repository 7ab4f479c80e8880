//! Finds the places of reads and writes that change none of the pool's records, so that several
//! threads can carry those out at once. Trusts its caller for which volume a frontend has.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use super::Pool;
use super::catalog::Key;
use crate::BLOCK;
use crate::disks::split;

/// A part of a request that lies in one piece.
#[derive(Debug, PartialEq, Eq)]
pub struct Extent {
    /// This is the index of a disk and an offset on it, unless the part is unmapped.
    pub place: Option<(usize, u64)>,
    pub length: usize,
}

impl Pool {
    /// Returns the parts of a range of a volume, or `None` if only [`Self::serve`] can carry the
    /// request out. That is so if it needs a new block, covers a part of a sector, or would fail.
    ///
    /// The places hold until the pool's records next change. The caller must flush its writes.
    pub fn locate(&mut self, volume: Key, write: bool, range: Range<u64>) -> Option<Vec<Extent>> {
        let record = self.by_key(volume).ok()?;
        let is_refused = write && (record.read_only || record.stamp.is_some());
        let is_whole = (range.start | range.end).is_multiple_of(self.sector_size());
        if self.is_lost() || is_refused || !is_whole || range.end > record.blocks() * BLOCK {
            return None;
        }
        let (mut extents, mut at) = (Vec::<Extent>::new(), range.start);
        while at < range.end {
            let length = (BLOCK - at % BLOCK).min(range.end - at) as usize;
            let place = match self.look_up(record.root, at / BLOCK, write).ok()? {
                Some((block, false)) => {
                    Some(split(self.store.disks.address_of(block, 1).ok()? + at % BLOCK))
                }
                None if !write => None,
                _ => return None,
            };
            let end = |it: &Extent| it.place.map(|(disk, start)| (disk, start + it.length as u64));
            match extents.last_mut() {
                Some(last) if end(last) == place => last.length += length,
                _ => extents.push(Extent { place, length }),
            }
            at += length as u64;
        }
        Some(extents)
    }

    /// Returns the file of one of the disks, if threads can share it.
    pub fn file(&self, disk: usize) -> Option<Arc<File>> {
        self.store.disks.all.get(disk)?.medium.file()
    }
}
