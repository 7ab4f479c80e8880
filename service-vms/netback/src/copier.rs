//! A worker's buffer for one round, and Xen's copies between it and the guests.

use std::ops::Range;

use linux_agent::{Grant, PAGE_SIZE};

use crate::offload::Offload;

/// One of the threads that move frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Worker {
    pub number: usize,
    pub of: usize,
}

impl Worker {
    /// Who takes the packets of a frontend's queue. Frontends with one queue are spread over all.
    pub fn number_for(domid: u16, queue: usize, workers: usize) -> usize {
        (usize::from(domid) + queue) % workers
    }

    /// The queue that is this worker's, if the frontend has that many.
    pub fn queue(self, domid: u16) -> usize {
        (self.number + self.of - usize::from(domid) % self.of) % self.of
    }
}

/// Grant copies between guests and one buffer, as [`linux_agent::CopyBatch`] makes them.
pub trait Copier {
    fn worker(&self) -> Worker;
    fn buffer(&mut self) -> &mut [u8];
    /// Each returns the copy's index in the result of the next `run`.
    fn fetch(&mut self, grant: Grant, position: usize, length: usize) -> usize;
    fn send(&mut self, grant: Grant, position: usize, length: usize) -> usize;
    fn run(&mut self) -> anyhow::Result<Vec<bool>>;
}

/// A frame in the copier's buffer.
#[derive(Clone, Debug)]
pub struct Frame {
    pub bytes: Range<usize>,
    pub offload: Offload,
}

/// Hands out the copier's buffer for one round.
pub struct Space(pub Range<usize>);

impl Space {
    pub fn take(&mut self, size: usize) -> Option<Range<usize>> {
        let start = self.0.start;
        // A copy that crosses one of our pages costs two.
        let start = if start % PAGE_SIZE + size > PAGE_SIZE {
            start.next_multiple_of(PAGE_SIZE)
        } else {
            start
        };
        let taken = Some(start..start + size).filter(|taken| taken.end <= self.0.end)?;
        self.0.start = taken.end;
        Some(taken)
    }
}
