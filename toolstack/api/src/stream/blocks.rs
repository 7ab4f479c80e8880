//! The blocks in which a volume's content is compared, hashed and written.

use std::io;
use std::ops::{Add, Deref, DerefMut, Sub};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;
use utoipa::ToSchema;

pub const BLOCK: usize = 4 << 10;
/// The most bytes in one extent, and in one read or write of a volume.
pub const MAX_RUN: usize = 1 << 20;

pub(super) fn is_zero(block: &[u8]) -> bool {
    *block == [0; BLOCK][..block.len()]
}

/// Tells one content from another, whatever host has it. It is the sum of a hash of each block that
/// is not zeros, so it follows a change without a look at the rest. JSON has it in hexadecimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(value_type = String)]
pub struct Fingerprint(#[serde(with = "crate::hexadecimal")] pub(super) u64);

impl Fingerprint {
    /// Returns what `bytes` add to a fingerprint. They start at a block's start.
    pub fn of(offset: u64, bytes: &[u8]) -> Self {
        let blocks = (offset / BLOCK as u64..).zip(bytes.chunks(BLOCK));
        let hashes = blocks.filter(|(_, block)| !is_zero(block)).map(|(number, block)| {
            Self(match block.len() {
                BLOCK => XxHash64::oneshot(number, block),
                short => XxHash64::oneshot(number, &[block, &[0; BLOCK][short..]].concat()),
            })
        });
        hashes.fold(Self::default(), Self::add)
    }
}

impl Add for Fingerprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Sub for Fingerprint {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}

/// [`MAX_RUN`] bytes that start at a page's start, as direct I/O needs them to.
pub struct Buffer {
    memory: Box<[u8]>,
    start: usize,
}

impl Default for Buffer {
    fn default() -> Self {
        let memory = vec![0; MAX_RUN + BLOCK].into_boxed_slice();
        Self { start: memory.as_ptr().align_offset(BLOCK), memory }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..MAX_RUN]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..MAX_RUN]
    }
}

/// Gathers ascending pieces of any shape into long runs of whole blocks, in a [`Buffer`].
pub struct Runs {
    buffer: Buffer,
    start: u64,
    length: usize,
    /// Two pieces share a run if no more than so many bytes of whole blocks lie between them.
    max_gap: u64,
}

impl Runs {
    /// Whatever no piece covers of a run is zeros.
    pub fn new(max_gap: u64) -> Self {
        Self { buffer: Buffer::default(), start: 0, length: 0, max_gap }
    }

    /// Hands `emit` the runs that this piece completes.
    pub fn push(
        &mut self,
        mut offset: u64,
        mut bytes: &[u8],
        mut emit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            let block = offset - offset % BLOCK as u64;
            let end = self.start + self.length.next_multiple_of(BLOCK) as u64;
            if block > end + self.max_gap || offset - self.start >= MAX_RUN as u64 {
                self.flush(&mut emit)?;
            }
            if self.length == 0 {
                self.start = block;
                if offset == block
                    && bytes.len() == MAX_RUN
                    && bytes.as_ptr().addr().is_multiple_of(BLOCK)
                {
                    return emit(offset, bytes);
                }
            }
            let at = (offset - self.start) as usize;
            let (now, later) = bytes.split_at(bytes.len().min(MAX_RUN - at));
            self.buffer[self.length..at].fill(0);
            self.buffer[at..][..now.len()].copy_from_slice(now);
            (self.length, offset, bytes) = (at + now.len(), offset + now.len() as u64, later);
        }
        Ok(())
    }

    /// Hands `emit` the last run.
    pub fn flush(&mut self, mut emit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let length = std::mem::take(&mut self.length);
        let run = &mut self.buffer[..length.next_multiple_of(BLOCK)];
        run[length..].fill(0);
        if run.is_empty() { Ok(()) } else { emit(self.start, run) }
    }
}
