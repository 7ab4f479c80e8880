//! A set of frames, in the layout of Xen's log of dirty frames.

use alloc::vec::Vec;

use mover_protocol::Error;

use crate::subject::BATCH;

const BATCH_WORDS: usize = BATCH / 64;

/// It always has room for whole batches.
#[derive(Default)]
pub struct Bitmap(pub Vec<u64>);

impl Bitmap {
    pub fn contains(&self, frame: u64) -> bool {
        self.0.get(frame as usize / 64).is_some_and(|word| word >> (frame % 64) & 1 == 1)
    }

    /// A guest chooses where its frames are, so this can run out of memory.
    pub fn insert(&mut self, frame: u64) -> Result<(), Error> {
        let words = (frame as usize / BATCH + 1) * BATCH_WORDS;
        if let Some(more) = words.checked_sub(self.0.len()) {
            self.0.try_reserve(more).map_err(|_| Error::TooSparse)?;
            self.0.resize(words, 0);
        }
        self.0[frame as usize / 64] |= 1 << (frame % 64);
        Ok(())
    }

    /// Says whether the frame was in the set.
    pub fn remove(&mut self, frame: u64) -> bool {
        self.contains(frame).then(|| self.0[frame as usize / 64] ^= 1 << (frame % 64)).is_some()
    }

    /// Takes out the frames of the first large page from `from` on that has any.
    pub fn take_batch(&mut self, from: u64) -> Option<Vec<u64>> {
        let mut batches = self.0.chunks(BATCH_WORDS).enumerate().skip(from as usize / BATCH);
        let (index, _) = batches.find(|(_, words)| words.iter().any(|word| *word != 0))?;
        let first = (index * BATCH) as u64;
        Some((first..first + BATCH as u64).filter(|frame| self.remove(*frame)).collect())
    }
}
