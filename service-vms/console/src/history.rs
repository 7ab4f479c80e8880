//! The output of every VM, within a fixed budget. What a VM writes is kept and never interpreted.
//!
//! Output lies in chunks of one size, so the heap cannot fragment. A VM over its own limit loses
//! its oldest chunk. When the budget is used up, whoever holds most loses one, so a flood never
//! takes from a VM that holds less than an even share.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};

const CHUNK: usize = 4096;
/// 128 KiB for one VM.
const CHUNKS_PER_VM: usize = 32;

#[derive(Default)]
struct Stream {
    chunks: VecDeque<Box<[u8; CHUNK]>>,
    /// The position of the first chunk, a multiple of [`CHUNK`].
    start: u64,
    total: u64,
}

impl Stream {
    fn is_full(&self) -> bool {
        self.total == self.start + (self.chunks.len() * CHUNK) as u64
    }

    fn give_up_oldest(&mut self) -> Option<Box<[u8; CHUNK]>> {
        self.chunks.pop_front().inspect(|_| self.start += CHUNK as u64)
    }
}

pub struct History {
    /// By their VM's serial number.
    streams: BTreeMap<u64, Stream>,
    /// How many chunks each stream has, and its serial number.
    by_size: BTreeSet<(usize, u64)>,
    unused_chunks: usize,
    budget: usize,
}

impl History {
    /// A history of at most `bytes` of output.
    pub fn new(bytes: usize) -> Self {
        let (streams, by_size) = Default::default();
        Self { streams, by_size, unused_chunks: bytes / CHUNK, budget: bytes / CHUNK }
    }

    /// How many streams can have two chunks each, so that a new chunk does not cost one all it has.
    pub fn fair_streams(&self) -> usize {
        self.budget / 2
    }

    fn take_out(&mut self, serial: u64) -> Stream {
        let stream = self.streams.remove(&serial).unwrap_or_default();
        self.by_size.remove(&(stream.chunks.len(), serial));
        stream
    }

    fn put_back(&mut self, serial: u64, stream: Stream) {
        self.by_size.insert((stream.chunks.len(), serial));
        self.streams.insert(serial, stream);
    }

    pub fn append(&mut self, serial: u64, mut bytes: &[u8]) {
        let mut stream = self.take_out(serial);
        while !bytes.is_empty() {
            if stream.is_full() {
                let Some(chunk) = self.chunk_for(&mut stream) else { break };
                stream.chunks.push_back(chunk);
            }
            let Some(chunk) = stream.chunks.back_mut() else { break };
            let room = &mut chunk[stream.total as usize % CHUNK..];
            let (now, later) = bytes.split_at(bytes.len().min(room.len()));
            room[..now.len()].copy_from_slice(now);
            stream.total += now.len() as u64;
            bytes = later;
        }
        self.put_back(serial, stream);
    }

    fn chunk_for(&mut self, stream: &mut Stream) -> Option<Box<[u8; CHUNK]>> {
        let held = stream.chunks.len();
        if held < CHUNKS_PER_VM && self.unused_chunks > 0 {
            self.unused_chunks -= 1;
            return Some(Box::new([0; CHUNK]));
        }
        let Some(&(_, serial)) = self.by_size.last().filter(|(size, _)| *size > held + 1) else {
            return stream.give_up_oldest();
        };
        let mut largest = self.take_out(serial);
        let chunk = largest.give_up_oldest();
        // Or a VM that once held much would keep the room to list it.
        largest.chunks.shrink_to(2 * largest.chunks.len());
        self.put_back(serial, largest);
        chunk
    }

    /// How much a VM has written in all.
    pub fn total(&self, serial: u64) -> u64 {
        self.streams.get(&serial).map_or(0, |stream| stream.total)
    }

    /// The kept position that is nearest to `position`, and at most `limit` bytes from there on.
    pub fn read(
        &self,
        serial: u64,
        position: u64,
        limit: usize,
    ) -> (u64, impl Iterator<Item = &[u8]>) {
        let stream = self.streams.get(&serial);
        let (start, total) = stream.map_or((0, 0), |stream| (stream.start, stream.total));
        let position = position.clamp(start, total);
        let from = (position - start) as usize;
        let to = from + limit.min((total - position) as usize);
        let chunks = stream.into_iter().flat_map(|stream| &stream.chunks).enumerate();
        let pieces = chunks.map(move |(index, chunk)| {
            let within = |offset: usize| offset.saturating_sub(index * CHUNK).min(CHUNK);
            &chunk[within(from)..within(to)]
        });
        (position, pieces.filter(|piece| !piece.is_empty()))
    }

    pub fn forget(&mut self, serial: u64) {
        self.unused_chunks += self.take_out(serial).chunks.len();
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use proptest::prelude::*;

    use super::*;

    const CHUNKS: usize = 1024;

    fn read(history: &History, serial: u64, position: u64, limit: usize) -> (u64, Vec<u8>) {
        let (position, pieces) = history.read(serial, position, limit);
        (position, pieces.flatten().copied().collect())
    }

    #[test]
    fn floods_stay_within_the_budget_and_spare_a_quiet_vm() {
        let mut history = History::new(CHUNKS * CHUNK);
        history.append(0, b"first words");
        for serial in 1..100 {
            history.append(serial, &[b'x'; 2 * CHUNKS_PER_VM * CHUNK]);
        }
        let held = || history.streams.values().map(|stream| stream.chunks.len());
        assert_eq!(held().sum::<usize>(), CHUNKS);
        assert!(held().skip(1).all(|chunks| chunks >= CHUNKS / 100));
        assert_eq!(read(&history, 0, 0, 100), (0, b"first words".to_vec()));

        (0..100).for_each(|serial| history.forget(serial));
        assert_eq!(history.unused_chunks, CHUNKS);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn a_read_gives_what_was_written_at_that_position(
            sizes in prop::collection::vec(0..20_000usize, 0..16),
            wanted in 0..200_000u64,
            limit in 0..20_000usize,
        ) {
            let all: Vec<u8> = (0..sizes.iter().sum()).map(|at: usize| (at % 251) as u8).collect();
            let mut history = History::new(CHUNKS * CHUNK);
            sizes.iter().fold(0, |at, size| {
                history.append(1, &all[at..at + size]);
                at + size
            });
            let oldest = all.len().div_ceil(CHUNK).saturating_sub(CHUNKS_PER_VM) * CHUNK;
            let from = (wanted as usize).clamp(oldest, all.len());
            let expected = all[from..all.len().min(from + limit)].to_vec();
            prop_assert_eq!(read(&history, 1, wanted, limit), (from as u64, expected));
        }
    }
}
