//! A volume's map: a tree that leads from each of its blocks to one of the disks'.
//!
//! A copy of a volume is one more reference to the root of its map. Before a shared node changes
//! it is copied, and each of its children gains a reference. So a block is a volume's own only if
//! nothing on the way to it is shared.
//!
//! A tree is only as tall as its last mapped block needs. An entry that is lower than its place
//! covers the start of that place, and the rest is empty.

use std::ops::Range;

use super::free::{MAX_BLOCKS, PAGES_PER_BLOCK};
use super::roots::{FAN_OUT, SPAN};
use super::{Pool, damaged};
use crate::store::{WORDS, Words};
use crate::{BLOCK, Error, MAX_BYTES};

pub const MAX_HEIGHT: usize = 4;
const _: () = assert!(SPAN[MAX_HEIGHT] >= MAX_BYTES / BLOCK);
/// This root page has the first block and the length of each extent.
const EXTENTS: u64 = 2;
const MAX_EXTENTS: u64 = FAN_OUT / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Empty,
    Block(u64),
    Node {
        page: u64,
        height: usize,
    },
    /// This is a node that needs no page, because it maps a part of an extent block for block. It
    /// is the `index`th of its height there. A converted volume's whole map is one of these.
    Run {
        extent: u8,
        index: u64,
        height: usize,
    },
}

impl Entry {
    /// The lowest two bits are the kind, and the next three the height.
    pub fn encode(self) -> u64 {
        let (kind, rest) = match self {
            Self::Empty => (0, 0),
            Self::Block(block) => (1, block),
            Self::Node { page, .. } => (2, page),
            Self::Run { extent, index, .. } => (3, index << 8 | u64::from(extent)),
        };
        rest << 5 | (self.height() as u64) << 2 | kind
    }

    /// Refuses an entry that is higher than `most`, so that no map has a cycle.
    pub fn decode(word: u64, most: usize) -> Result<Self, Error> {
        let (rest, height) = (word >> 5, (word >> 2 & 7) as usize);
        let is_node = (1..=most).contains(&height);
        match word & 3 {
            0 if word == 0 => Ok(Self::Empty),
            1 if height == 0 && rest < MAX_BLOCKS => Ok(Self::Block(rest)),
            2 if is_node && rest < MAX_BLOCKS * PAGES_PER_BLOCK => {
                Ok(Self::Node { page: rest, height })
            }
            3 if is_node && rest % 256 < MAX_EXTENTS && rest >> 8 < SPAN[MAX_HEIGHT - height] => {
                Ok(Self::Run { extent: rest as u8, index: rest >> 8, height })
            }
            _ => Err(damaged("an entry of a map that is none")),
        }
    }

    pub fn height(self) -> usize {
        match self {
            Self::Empty | Self::Block(_) => 0,
            Self::Node { height, .. } | Self::Run { height, .. } => height,
        }
    }

    /// Returns the `index`th entry of that height in an extent.
    fn within(extent: u8, blocks: &Range<u64>, index: u64, height: usize) -> Self {
        match blocks.start + index * SPAN[height] {
            first if first >= blocks.end => Self::Empty,
            first if height == 0 => Self::Block(first),
            _ => Self::Run { extent, index, height },
        }
    }
}

/// Returns the height of the lowest tree that has this block.
fn height_for(block: u64) -> usize {
    (0..MAX_HEIGHT).find(|height| block < SPAN[*height]).unwrap_or(MAX_HEIGHT)
}

impl Pool {
    pub(super) fn extent(&mut self, extent: u8) -> Result<Range<u64>, Error> {
        let [start, length] =
            self.store.get_many(self.store.root(EXTENTS), 2 * usize::from(extent))?;
        self.store.disks.address_of(start, length).map(|_| start..start + length)
    }

    /// Returns the root of a map that has just these blocks. No map may refer to `extent` yet.
    pub(super) fn map_extent(&mut self, extent: u8, blocks: Range<u64>) -> Result<Entry, Error> {
        let words = [blocks.start, blocks.end - blocks.start];
        self.store.set_many(self.store.root(EXTENTS), 2 * usize::from(extent), &words)?;
        Ok(Entry::within(extent, &blocks, 0, height_for(words[1] - 1)))
    }

    fn child(&mut self, node: Entry, slot: u64) -> Result<Entry, Error> {
        match node {
            Entry::Node { page, height } => {
                Entry::decode(self.store.get(page, slot as usize)?, height - 1)
            }
            Entry::Run { extent, index, height } => {
                Ok(Entry::within(extent, &self.extent(extent)?, index * FAN_OUT + slot, height - 1))
            }
            Entry::Empty | Entry::Block(_) => Ok(Entry::Empty),
        }
    }

    /// Returns the words of an entry as a node of that height, which is not below its own.
    pub(super) fn children(&mut self, entry: Entry, as_height: usize) -> Result<Words, Error> {
        match entry {
            Entry::Node { page, height } if height == as_height => self.store.get_many(page, 0),
            Entry::Run { extent, index, height } if height == as_height => {
                let blocks = self.extent(extent)?;
                let child =
                    |slot| Entry::within(extent, &blocks, index * FAN_OUT + slot, height - 1);
                Ok(std::array::from_fn(|slot| child(slot as u64).encode()))
            }
            lower => Ok(std::array::from_fn(|slot| if slot == 0 { lower.encode() } else { 0 })),
        }
    }

    /// Finds a block of a volume on the disks. If asked, it also says whether the block is shared.
    pub(super) fn look_up(
        &mut self,
        mut entry: Entry,
        mut block: u64,
        ask_shared: bool,
    ) -> Result<Option<(u64, bool)>, Error> {
        let mut is_shared = false;
        while entry != Entry::Empty && block < SPAN[entry.height()] {
            is_shared = is_shared || ask_shared && self.is_shared(entry)?;
            if let Entry::Block(found) = entry {
                return Ok(Some((found, is_shared)));
            }
            let span = SPAN[entry.height() - 1];
            (entry, block) = (self.child(entry, block / span)?, block % span);
        }
        Ok(None)
    }

    fn new_node(&mut self, account: u64, words: &[u64]) -> Result<u64, Error> {
        self.restock()?;
        let page = self.take_page()?;
        self.charge_map_pages(account, 1)?;
        self.store.set_many(page, 0, words).map(|()| page)
    }

    /// The node must have no children left.
    pub(super) fn free_node(&mut self, account: u64, page: u64) -> Result<(), Error> {
        self.return_page(page)?;
        self.charge_map_pages(account, -1)
    }

    /// Returns a page with the children of `node` that may be changed. It takes the node's place.
    pub(super) fn own(&mut self, account: u64, node: Entry) -> Result<u64, Error> {
        let (is_shared, height) = (self.is_shared(node)?, node.height());
        if let (Entry::Node { page, .. }, false) = (node, is_shared) {
            return Ok(page);
        }
        let words: [u64; WORDS] = self.children(node, height)?;
        if is_shared {
            for word in words {
                self.add_reference(Entry::decode(word, height - 1)?)?;
            }
            self.drop_reference(node)?;
        }
        self.new_node(account, &words)
    }

    /// Maps a block that is unmapped or shared to `to`, and returns what takes the entry's place.
    pub(super) fn assign(
        &mut self,
        account: u64,
        entry: Entry,
        block: u64,
        to: u64,
    ) -> Result<Entry, Error> {
        let height = height_for(block).max(entry.height());
        if height == 0 {
            return self.drop_reference(entry).map(|()| Entry::Block(to));
        }
        let page = match entry.height() == height {
            true => self.own(account, entry)?,
            false => self.new_node(account, &[entry.encode()])?,
        };
        let (node, span) = (Entry::Node { page, height }, SPAN[height - 1]);
        let child = self.child(node, block / span)?;
        let child = self.assign(account, child, block % span, to)?;
        self.store.set(page, (block / span) as usize, child.encode()).map(|()| node)
    }
}
