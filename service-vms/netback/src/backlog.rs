//! The frames that wait for one guest. Each sender has a queue of its own and an equal part of
//! what the guest takes, so a neighbour's flood neither delays the wire's frames nor pushes them out.

use std::collections::VecDeque;

use crate::offload::Offload;

/// What a waiting frame takes of memory beyond its bytes.
const OVERHEAD: usize = 64;
/// What a frame costs its receiver beyond its bytes, and what a queue delivers in one turn.
const FRAME_COST: isize = 2048;
const QUANTUM: isize = 16 << 10;

/// Where a frame comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Wire,
    Switch,
    Guest(u16),
}

struct Queue {
    sender: Sender,
    /// There is at least one.
    frames: VecDeque<(Vec<u8>, Offload)>,
    size: usize,
    /// What is left of its turn.
    credit: isize,
}

#[derive(Default)]
pub struct Backlog {
    /// The first has the turn.
    queues: VecDeque<Queue>,
    size: usize,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn front(&self) -> Option<&(Vec<u8>, Offload)> {
        self.queues.front()?.frames.front()
    }

    pub fn pop_front(&mut self) {
        let Some(queue) = self.queues.front_mut() else { return };
        let Some((data, _)) = queue.frames.pop_front() else { return };
        queue.credit -= data.len() as isize + FRAME_COST;
        self.release(0, data.len());
        while let Some(queue) = self.queues.front_mut().filter(|queue| queue.credit <= 0) {
            queue.credit += QUANTUM;
            self.queues.rotate_left(1);
        }
    }

    /// Adds a frame. While over `limit` bytes would wait, the longest queue loses its newest
    /// frame, which may be this one. Returns how many frames were lost.
    pub fn push(&mut self, sender: Sender, data: &[u8], offload: Offload, limit: usize) -> u64 {
        let own = |queues: &VecDeque<Queue>| queues.iter().position(|it| it.sender == sender);
        let size = data.len() + OVERHEAD;
        let own_size = size + own(&self.queues).map_or(0, |index| self.queues[index].size);
        let mut lost = 0;
        while self.size + data.len() > limit {
            lost += 1;
            let longer = self.queues.iter_mut().enumerate().filter(|(_, it)| it.size > own_size);
            let Some((index, longest)) = longer.max_by_key(|(_, it)| it.size) else { return lost };
            let Some((newest, _)) = longest.frames.pop_back() else { return lost };
            self.release(index, newest.len());
        }
        let index = own(&self.queues).unwrap_or_else(|| {
            let frames = VecDeque::new();
            self.queues.push_back(Queue { sender, frames, size: 0, credit: QUANTUM });
            self.queues.len() - 1
        });
        self.queues[index].frames.push_back((data.to_vec(), offload));
        self.queues[index].size += size;
        self.size += size;
        lost
    }

    /// Accounts for a frame that has left a queue.
    fn release(&mut self, index: usize, length: usize) {
        self.size -= length + OVERHEAD;
        self.queues[index].size -= length + OVERHEAD;
        if self.queues[index].frames.is_empty() {
            self.queues.remove(index);
        }
    }
}
