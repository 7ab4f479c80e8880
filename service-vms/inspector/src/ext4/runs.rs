//! Where a file's bytes lie, from its tree of extents or its indirect blocks.

use alloc::vec::Vec;

use inspection::MAX_PATH;

use super::{Filesystem, Inode};
use crate::disk::{Error, Result, le};

const MAX_DEPTH: u64 = 5;
/// A longer extent is set aside and not written, and reads as zeros.
const MAX_EXTENT: u64 = 32768;
const DIRECT_BLOCKS: usize = 12;

/// A stretch of a file that is in one piece. All three count bytes.
pub struct Run {
    pub position: u64,
    pub place: u64,
    pub bytes: u64,
}

impl Run {
    /// Returns the place of a position unless it is in a hole, and where that run or hole ends.
    pub fn find(runs: &[Self], position: u64) -> (Option<u64>, u64) {
        match runs.get(runs.partition_point(|run| run.position + run.bytes <= position)) {
            Some(run) if run.position <= position => {
                (Some(run.place + (position - run.position)), run.position + run.bytes)
            }
            next => (None, next.map_or(u64::MAX, |run| run.position)),
        }
    }
}

/// Collects runs, which must ascend. A sound file has no more blocks than its filesystem.
struct Map<'a> {
    filesystem: &'a Filesystem<'a>,
    runs: Vec<Run>,
    blocks_left: u64,
}

impl Filesystem<'_> {
    pub fn runs(&self, inode: &Inode) -> Result<Vec<Run>> {
        let mut map =
            Map { filesystem: self, runs: Vec::new(), blocks_left: self.size / self.block };
        match inode.held() {
            Some(_) => {}
            None if inode.has_extents() => map.extents(inode.map(), None, (0, 1 << 32))?,
            None => {
                let mut first = 0;
                for (slot, pointer) in inode.map().chunks(4).enumerate() {
                    let depth = (slot + 1).saturating_sub(DIRECT_BLOCKS) as u32;
                    map.indirect(le::<4>(pointer, 0), depth, first)?;
                    first += (self.block / 4).pow(depth);
                }
            }
        }
        Ok(map.runs)
    }

    /// Returns what a symbolic link points to.
    pub fn target(&self, link: &Inode) -> Result<Vec<u8>> {
        if let Some(target) = link.held() {
            return Ok(target.into());
        }
        let place = Run::find(&self.runs(link)?, 0).0.filter(|_| link.size() <= MAX_PATH as u64);
        self.read(place.ok_or(Error::Damaged("a link with no target"))?, link.size() as usize)
    }
}

impl Map<'_> {
    fn spend(&mut self, blocks: u64) -> Result<()> {
        let left = self.blocks_left.checked_sub(blocks);
        self.blocks_left = left.ok_or(Error::Damaged("a file with more blocks than there are"))?;
        Ok(())
    }

    /// The arguments count blocks.
    fn add(&mut self, position: u64, place: u64, blocks: u64) -> Result<()> {
        self.spend(blocks)?;
        let [position, place, bytes] =
            [position, place, blocks].map(|it| it * self.filesystem.block);
        match self.runs.last_mut() {
            _ if place + bytes > self.filesystem.size => {
                Err(Error::Damaged("a block beyond its end"))
            }
            Some(last) if position < last.position + last.bytes => {
                Err(Error::Damaged("extents out of order"))
            }
            Some(last)
                if (position, place) == (last.position + last.bytes, last.place + last.bytes) =>
            {
                last.bytes += bytes;
                Ok(())
            }
            _ => {
                self.runs.push(Run { position, place, bytes });
                Ok(())
            }
        }
    }

    /// Linux would find only those of the node's extents that lie within `from` and `to`.
    fn extents(&mut self, node: &[u8], depth: Option<u64>, (from, to): (u64, u64)) -> Result<()> {
        let (count, own) = (le::<2>(node, 2) as usize, le::<2>(node, 6));
        let is_node = le::<2>(node, 0) == 0xf30a && depth.map_or(own <= MAX_DEPTH, |it| it == own);
        let broken = Error::Damaged("a broken tree of extents");
        let entries = node.get(12..12 + 12 * count).filter(|_| is_node).ok_or(broken)?;
        let mut least = from;
        for (index, entry) in entries.chunks(12).enumerate() {
            let (first, length) = (le::<4>(entry, 0), le::<2>(entry, 4));
            let end = match own {
                0 => first + if length > MAX_EXTENT { length - MAX_EXTENT } else { length },
                _ if index + 1 < count => le::<4>(entries, 12 * (index + 1)),
                _ => to,
            };
            if first < least || end <= first || end > to {
                return Err(broken);
            }
            least = end;
            if own > 0 {
                self.spend(1)?;
                let child = self.filesystem.read_block(le::<6>(entry, 4))?;
                self.extents(&child, Some(own - 1), (first, end))?;
            } else if length <= MAX_EXTENT {
                self.add(first, le::<2>(entry, 6) << 32 | le::<4>(entry, 8), length)?;
            }
        }
        Ok(())
    }

    fn indirect(&mut self, block: u64, depth: u32, first: u64) -> Result<()> {
        let Some(below) = depth.checked_sub(1).filter(|_| block != 0) else {
            return if block == 0 { Ok(()) } else { self.add(first, block, 1) };
        };
        self.spend(1)?;
        let span = (self.filesystem.block / 4).pow(below);
        for (slot, pointer) in (0..).zip(self.filesystem.read_block(block)?.chunks(4)) {
            self.indirect(le::<4>(pointer, 0), below, first + slot * span)?;
        }
        Ok(())
    }
}
