//! A disk that is read in small pieces, through a cache.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;

/// Disks are read in pieces of this size, and this many of them are kept.
const CHUNK: u64 = 32 << 10;
const CACHED: usize = 192;

pub type Result<T> = core::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it cannot be read")]
    Io,
    #[error("it has no ext2, ext3 or ext4 filesystem")]
    NoFilesystem,
    #[error("it is damaged, and has {0}")]
    Damaged(&'static str),
    #[error("it has {0}, which the Inspector does not read")]
    Unsupported(&'static str),
    #[error("the files of the read: rules lie in more than {} places", inspection::MAX_PLACES)]
    Scattered,
}

pub trait Disk {
    /// This is a multiple of 512.
    fn bytes(&self) -> u64;
    /// Reads whole sectors that the disk has, and no more than 32 KiB.
    fn read(&self, offset: u64, to: &mut [u8]) -> Result<()>;
}

/// A disk as it was, or as it is.
pub struct Version<'a> {
    disk: &'a dyn Disk,
    cache: RefCell<Cache>,
}

#[derive(Default)]
struct Cache {
    /// Each chunk comes with the time of its last use.
    chunks: BTreeMap<u64, (u64, Vec<u8>)>,
    time: u64,
}

impl<'a> Version<'a> {
    pub fn new(disk: &'a dyn Disk) -> Self {
        Self { disk, cache: RefCell::default() }
    }

    pub fn bytes(&self) -> u64 {
        self.disk.bytes()
    }

    pub fn read(&self, mut offset: u64, length: usize) -> Result<Vec<u8>> {
        let end = offset.checked_add(length as u64).filter(|end| *end <= self.bytes());
        let end = end.ok_or(Error::Damaged("a block beyond the disk's end"))?;
        let (Cache { chunks, time }, mut bytes) = (&mut *self.cache.borrow_mut(), Vec::new());
        while offset < end {
            let start = offset - offset % CHUNK;
            if !chunks.contains_key(&start) {
                let oldest = chunks.iter().min_by_key(|(_, (used, _))| *used).map(|it| *it.0);
                if let Some(oldest) = oldest.filter(|_| chunks.len() == CACHED) {
                    chunks.remove(&oldest);
                }
                let mut chunk = vec![0; CHUNK.min(self.bytes() - start) as usize];
                self.disk.read(start, &mut chunk)?;
                chunks.insert(start, (0, chunk));
            }
            let (used, chunk) = chunks.entry(start).or_default();
            *time += 1;
            *used = *time;
            let stop = end.min(start + CHUNK);
            bytes.extend_from_slice(&chunk[(offset - start) as usize..(stop - start) as usize]);
            offset = stop;
        }
        Ok(bytes)
    }
}

/// Reads a little-endian number of `N` bytes. What lies beyond the end counts as zeros.
pub fn le<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    bytes.iter().skip(at).take(N).rfold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Reads a big-endian number of 32 bits. One that lies beyond the end is 0.
pub fn be32(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_be_bytes(*word))
}
