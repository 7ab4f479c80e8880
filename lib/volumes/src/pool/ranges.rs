//! Finds the blocks in which two maps differ. A subtree that they share is passed over unread, so
//! the work grows with the difference and not with the volumes.

use super::Pool;
use super::catalog::Record;
use super::map::Entry;
use super::roots::{FAN_OUT, SPAN};
use crate::protocol::{MAX_REPLY, Page, Range};
use crate::{BLOCK, Error};

/// One search reads at most this many pairs of nodes.
const NODES: u32 = 72;
/// A range takes at most this many bytes of a reply.
const RANGE_BYTES: usize = 17;

struct Search {
    /// The search has covered the blocks before these.
    rest: std::ops::Range<u64>,
    /// This block differs in any case.
    odd: Option<u64>,
    /// These count blocks, not bytes.
    found: Vec<Range>,
    most: usize,
    nodes: u32,
}

impl Search {
    /// Notes that the blocks from the start of the rest up to `end` differ. Says whether to go on.
    fn note(&mut self, end: u64, mapped: bool) -> bool {
        let (offset, end) = (self.rest.start, end.clamp(self.rest.start, self.rest.end));
        let is_full = self.found.len() == self.most;
        match self.found.last_mut() {
            _ if end == offset => {}
            Some(last) if last.offset + last.bytes == offset && last.mapped == mapped => {
                last.bytes = end - last.offset;
            }
            _ if is_full => return false,
            _ => self.found.push(Range { offset, bytes: end - offset, mapped }),
        }
        self.rest.start = end;
        true
    }
}

impl Pool {
    /// Compares two entries whose first block is `base`. Says whether to go on.
    fn compare(
        &mut self,
        new: Entry,
        old: Entry,
        base: u64,
        search: &mut Search,
    ) -> Result<bool, Error> {
        let height = new.height().max(old.height());
        let end = base + SPAN[height];
        let has_odd =
            new != Entry::Empty && search.odd.is_some_and(|odd| (base..end).contains(&odd));
        if new == old && !has_odd || end <= search.rest.start || base >= search.rest.end {
            return Ok(true);
        }
        search.rest.start = search.rest.start.max(base);
        if height == 0 {
            return Ok(search.note(end, new != Entry::Empty));
        }
        if let (Entry::Run { extent, index, .. }, Entry::Empty) = (new, old) {
            let blocks = self.extent(extent)?;
            let length = (blocks.end - blocks.start).saturating_sub(index * SPAN[height]);
            return Ok(search.note(end.min(base + length), true));
        }
        if search.nodes == 0 {
            return Ok(false);
        }
        search.nodes -= 1;
        let (new, old) = (self.children(new, height)?, self.children(old, height)?);
        let span = SPAN[height - 1];
        for slot in (search.rest.start - base) / span..FAN_OUT {
            let (new, old) = (new[slot as usize], old[slot as usize]);
            if new != old || has_odd {
                let (new, old) = (Entry::decode(new, height - 1)?, Entry::decode(old, height - 1)?);
                if !self.compare(new, old, base + slot * span, search)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Returns the first of `blocks` that is mapped.
    pub(super) fn first_mapped(
        &mut self,
        root: Entry,
        blocks: std::ops::Range<u64>,
    ) -> Result<Option<u64>, Error> {
        // No node is empty, so this reads at most two ways down the tree.
        let mut search =
            Search { rest: blocks, odd: None, found: Vec::new(), most: 0, nodes: NODES };
        let is_done = self.compare(root, Entry::Empty, 0, &mut search)?;
        Ok((!is_done).then_some(search.rest.start))
    }

    pub(super) fn ranges(
        &mut self,
        volume: &Record,
        since: Option<&Record>,
        from: u64,
    ) -> Result<Page<Range>, Error> {
        let rest = from.div_ceil(BLOCK).min(volume.blocks())..volume.blocks();
        // A guest can write up to the end of a sector, and a larger copy then shows those bytes.
        let smaller = since.filter(|old| old.bytes < volume.bytes && old.bytes % BLOCK != 0);
        let odd = smaller.map(|old| old.bytes / BLOCK);
        let most = MAX_REPLY / RANGE_BYTES - 1;
        let mut search = Search { rest, odd, found: Vec::new(), most, nodes: NODES };
        let old = since.map_or(Entry::Empty, |old| old.root);
        let is_done = self.compare(volume.root, old, 0, &mut search)?;
        let in_bytes = |Range { offset, bytes, mapped }| {
            let offset = offset * BLOCK;
            Range { offset, bytes: (bytes * BLOCK).min(volume.bytes - offset), mapped }
        };
        let items = search.found.into_iter().map(in_bytes).collect();
        Ok(Page { items, next: (!is_done).then_some(search.rest.start * BLOCK) })
    }
}
