//! A page of the store as it lies on a disk. Trusts nothing that fails its checksum.
//!
//! Each sector has a checksum of its own, so a write that was cut off leaves sound sectors, each
//! old or new, and any other outcome is known to be damage. The page lies there twice, so that
//! damage to one copy of a sector costs nothing.

use crate::Error;
use crate::disks::Disks;

const SECTOR: usize = 512;
const SECTOR_WORDS: usize = SECTOR / 8 - 1;
const COPY: usize = 4096;
/// A page holds this many numbers.
pub const WORDS: usize = COPY / SECTOR * SECTOR_WORDS;
/// Both copies take this many bytes. A page's number is its address divided by this.
pub const PAGE: usize = 2 * COPY;

pub type Words = [u64; WORDS];

/// The checksum also covers the pool and the sector's place, so no other sector passes for it.
fn check(pool: u64, page: u64, sector: usize, content: &[u8]) -> [u8; 8] {
    let place = page << 3 | sector as u64;
    (u64::from(crc32fast::hash(content)) ^ pool ^ place.rotate_left(21)).to_le_bytes()
}

pub fn seal(pool: u64, page: u64, words: &Words, bytes: &mut [u8]) {
    let (first, second) = bytes.split_at_mut(COPY);
    let sectors = first.as_chunks_mut::<SECTOR>().0.iter_mut();
    for (index, (sector, words)) in sectors.zip(words.as_chunks::<SECTOR_WORDS>().0).enumerate() {
        let (content, sum) = sector.split_at_mut(SECTOR - 8);
        content.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        sum.copy_from_slice(&check(pool, page, index, content));
    }
    second.copy_from_slice(first);
}

/// Returns a page's words, and whether its copies agree.
pub fn unseal(pool: u64, page: u64, bytes: &[u8]) -> Result<(Box<Words>, bool), Error> {
    let (first, second) = bytes.split_at(COPY);
    let mut words = Box::new([0; WORDS]);
    for (index, words) in words.as_chunks_mut::<SECTOR_WORDS>().0.iter_mut().enumerate() {
        let sound = |copy: &&[u8]| {
            let (content, sum) = copy[index * SECTOR..][..SECTOR].split_at(SECTOR - 8);
            sum == check(pool, page, index, content)
        };
        let copy = [first, second].into_iter().find(sound).ok_or_else(|| {
            Error::Damaged(format!("both copies of the pool's page {page} fail their checksum"))
        })?;
        let content = copy[index * SECTOR..].as_chunks().0;
        words.iter_mut().zip(content).for_each(|(word, bytes)| *word = u64::from_le_bytes(*bytes));
    }
    Ok((words, first == second))
}

/// Reads pages that follow each other. A copy that cannot be read gives way to the other.
pub fn read(disks: &mut Disks, first: u64, bytes: &mut [u8]) -> Result<(), Error> {
    let start = first.saturating_mul(PAGE as u64);
    let error = match disks.read(start, bytes) {
        Err(error @ Error::Io(_)) => error,
        other => return other,
    };
    for (address, page) in (start..).step_by(PAGE).zip(bytes.chunks_mut(PAGE)) {
        let copies = (address..).step_by(COPY).zip(page.chunks_mut(COPY));
        let failed =
            copies.filter_map(|(at, copy)| disks.read(at, copy).err().map(|_| copy.fill(0)));
        if failed.count() == 2 {
            return Err(error);
        }
    }
    Ok(())
}
