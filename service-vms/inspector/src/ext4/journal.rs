//! Finds the blocks that Linux would copy out of the journal at the next mount.
//!
//! Linux passes over some of what has a wrong checksum. Here that is damage, so that a journal
//! cannot show the Inspector other files than it shows Linux.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crc::{CRC_32_ISCSI, Crc};

use super::{Filesystem, Run};
use crate::disk::{Error, Result, be32};

const MARK: u32 = 0xc03b_3998;
const HEADER: usize = 12;

// These are the kinds of block.
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK: u32 = 4;
const REVOKE: u32 = 5;

// These are the journal's features.
const HAS_REVOKES: u32 = 0x1;
const WIDE: u32 = 0x2;
const CHECKSUMS: u32 = 0x10;

// These are the flags of a descriptor's tags.
const ESCAPED: u32 = 1;
const SAME_UUID: u32 = 2;
const LAST: u32 = 8;

static CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A block's copy in the journal.
pub struct Logged {
    pub place: u64,
    /// The block starts with the journal's mark, which the copy has zeros for.
    is_escaped: bool,
}

impl Logged {
    pub fn restore(&self, copy: &mut [u8]) {
        if self.is_escaped {
            copy[..4].copy_from_slice(&MARK.to_be_bytes());
        }
    }
}

struct Log<'a> {
    filesystem: &'a Filesystem<'a>,
    runs: Vec<Run>,
    superblock: Vec<u8>,
    /// The index of the next block, and how many blocks are left of one round.
    next: u32,
    left: u32,
}

/// What a transaction has so far.
#[derive(Default)]
struct Open {
    written: Vec<(u64, Logged)>,
    revoked: Vec<u64>,
    is_damaged: bool,
}

pub fn replay(filesystem: &Filesystem, inode: u32, is_due: bool) -> Result<BTreeMap<u64, Logged>> {
    if inode == 0 {
        return Err(Error::Unsupported("a journal on another device"));
    }
    let runs = filesystem.runs(&filesystem.inode(inode)?)?;
    let mut log = Log { filesystem, runs, superblock: Vec::new(), next: 0, left: 0 };
    log.superblock = log.block(0)?.1;
    let [mark, kind, size, blocks, first, mut sequence, start, compatible, features] =
        [0, 4, 12, 16, 20, 24, 28, 36, 40].map(|at| be32(&log.superblock, at));
    let mut replayed = BTreeMap::new();
    if (mark, kind, size.into()) != (MARK, SUPERBLOCK, filesystem.block) {
        return Err(Error::Damaged("a journal that is none"));
    } else if start == 0 {
        return Ok(replayed);
    } else if !is_due || first == 0 || !(first..blocks).contains(&start) {
        return Err(Error::Damaged("a journal that disagrees with its superblock"));
    } else if compatible != 0 || features & !(HAS_REVOKES | WIDE | CHECKSUMS) != 0 {
        return Err(Error::Unsupported("an unusual journal to replay"));
    }
    (log.next, log.left) = (start, blocks - first);
    let mut open = Open::default();
    loop {
        let (_, mut block) = log.take()?;
        match [0, 4, 8].map(|at| be32(&block, at)) {
            [mark, _, own] if (mark, own) != (MARK, sequence) => return Ok(replayed),
            [_, DESCRIPTOR, _] => log.descriptor(block, sequence, &mut open)?,
            [_, REVOKE, _] => log.revokes(block, &mut open),
            [_, COMMIT, _] => {
                let Open { written, revoked, is_damaged } = core::mem::take(&mut open);
                if is_damaged || !log.is_sealed(&mut block, 16) {
                    return Err(Error::Damaged("a journal with a wrong checksum"));
                }
                replayed.extend(written);
                revoked.iter().for_each(|number| _ = replayed.remove(number));
                sequence = sequence.wrapping_add(1);
            }
            _ => return Ok(replayed),
        }
    }
}

impl Log<'_> {
    fn has(&self, feature: u32) -> bool {
        be32(&self.superblock, 40) & feature != 0
    }

    /// Returns a block of the journal, and its place.
    fn block(&self, index: u32) -> Result<(u64, Vec<u8>)> {
        let size = self.filesystem.block;
        let place = Run::find(&self.runs, u64::from(index) * size).0;
        let place = place.ok_or(Error::Damaged("a journal with a hole"))?;
        Ok((place, self.filesystem.read(place, size as usize)?))
    }

    fn take(&mut self) -> Result<(u64, Vec<u8>)> {
        self.left = self.left.checked_sub(1).ok_or(Error::Damaged("an endless journal"))?;
        let (index, [blocks, first]) = (self.next, [16, 20].map(|at| be32(&self.superblock, at)));
        self.next = if index + 1 < blocks { index + 1 } else { first };
        self.block(index)
    }

    fn matches(&self, checksum: u32, parts: [&[u8]; 2]) -> bool {
        if !self.has(CHECKSUMS) {
            return true;
        }
        let mut digest = CRC32C.digest();
        [&self.superblock[48..64], parts[0], parts[1]].iter().for_each(|part| digest.update(part));
        !digest.finalize() == checksum
    }

    /// Checks a block that has its own checksum at `at`.
    fn is_sealed(&self, block: &mut [u8], at: usize) -> bool {
        let checksum = be32(block, at);
        if self.has(CHECKSUMS) {
            block[at..at + 4].fill(0);
        }
        self.matches(checksum, [block, &[]])
    }

    /// Returns a descriptor or a list of revokes without its checksum.
    fn unseal(&self, mut block: Vec<u8>, open: &mut Open) -> Vec<u8> {
        let end = block.len() - 4;
        open.is_damaged |= !self.is_sealed(&mut block, end);
        block.truncate(if self.has(CHECKSUMS) { end } else { end + 4 });
        block
    }

    fn descriptor(&mut self, block: Vec<u8>, sequence: u32, open: &mut Open) -> Result<()> {
        let (block, mut at) = (self.unseal(block, open), HEADER);
        let size = if self.has(CHECKSUMS) { 16 } else { 8 + 4 * usize::from(self.has(WIDE)) };
        while let Some(tag) = block.get(at..at + size) {
            let ((place, copy), flags) = (self.take()?, be32(tag, 4));
            open.is_damaged |= !self.matches(be32(tag, 12), [&sequence.to_be_bytes(), &copy]);
            let high = if self.has(WIDE) { be32(tag, 8) } else { 0 };
            let number = u64::from(high) << 32 | u64::from(be32(tag, 0));
            open.written.push((number, Logged { place, is_escaped: flags & ESCAPED != 0 }));
            if flags & LAST != 0 {
                break;
            }
            at += size + if flags & SAME_UUID == 0 { 16 } else { 0 };
        }
        Ok(())
    }

    fn revokes(&self, block: Vec<u8>, open: &mut Open) {
        let block = self.unseal(block, open);
        let Some(numbers) = block.get(HEADER + 4..be32(&block, HEADER) as usize) else {
            return open.is_damaged = true;
        };
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        open.revoked.extend(numbers.chunks_exact(if self.has(WIDE) { 8 } else { 4 }).map(number));
    }
}
