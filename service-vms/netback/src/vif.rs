//! One frontend's queues. Each worker takes packets from one of them, and gives the guest its
//! frames through one, so the frames of a flow stay in order.

use backend::{Memory, Start};
use linux_agent::PAGE_SIZE;

use crate::backlog::Sender;
use crate::copier::{Copier, Frame, Space, Worker};
use crate::netif::Fault;
use crate::offload::{Abilities, Offload};
use crate::queue::Queue;

/// What a guest has been given, and what it has lost, since this was last taken.
#[derive(Default)]
pub struct Received {
    pub bytes: u64,
    pub packets: u64,
    pub drops: u64,
}

impl Received {
    fn count(&mut self, size: usize) {
        self.bytes += size as u64;
        self.packets += 1;
    }
}

pub struct Rings<M> {
    domid: u16,
    abilities: Abilities,
    /// There is at least one, and no more than there are workers.
    queues: Vec<Queue<M>>,
    pub received: Received,
}

impl<M: Memory> Rings<M> {
    /// `pages` has each queue's ring for packets and its ring for frames.
    pub fn attach(
        domid: u16,
        pages: Vec<[M; 2]>,
        abilities: Abilities,
        start: Start,
    ) -> Result<Self, Fault> {
        let queues = pages.into_iter().map(|pages| Queue::attach(domid, pages, start));
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Self { domid, abilities, queues, received: Received::default() })
    }

    /// The queue whose packets this worker takes.
    pub fn queue(&mut self, worker: Worker) -> Option<&mut Queue<M>> {
        self.queues.get_mut(worker.queue(self.domid))
    }

    pub fn has_packets(&self, worker: Worker) -> bool {
        self.queues.get(worker.queue(self.domid)).is_some_and(Queue::has_packets)
    }

    /// Gives the guest a frame, now or later. At most `limit` bytes wait for it.
    pub fn deliver(
        &mut self,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
        limit: usize,
    ) {
        let (worker, size) = (copier.worker(), frame.bytes.len());
        let number = worker.queue(self.domid) % self.queues.len();
        let is_takeable = self.takes(size);
        let queue = &mut self.queues[number];
        if let (Offload::Pending(work), false) =
            (frame.offload, self.abilities.cover(frame.offload))
        {
            for finished in work.finish(&copier.buffer()[frame.bytes.clone()]).unwrap_or_default() {
                self.keep_in(number, sender, &finished, Offload::Verified, limit);
            }
        } else if is_takeable
            && queue.backlog.is_empty()
            && queue.has_room(worker, size, frame.offload)
        {
            queue.fill(frame, copier);
            self.received.count(size);
        } else {
            let data = &copier.buffer()[frame.bytes.clone()];
            self.keep_in(number, sender, data, frame.offload, limit);
        }
    }

    /// Delivers what waits, as far as the frontend has offered pages.
    pub fn flush(&mut self, copier: &mut impl Copier, space: &mut Space) {
        for queue in &mut self.queues {
            while let Some((data, offload)) = queue.backlog.front()
                && queue.has_room(copier.worker(), data.len(), *offload)
                && let Some(bytes) = space.take(data.len())
            {
                copier.buffer()[bytes.clone()].copy_from_slice(data);
                self.received.count(data.len());
                queue.fill(&Frame { bytes, offload: *offload }, copier);
                queue.backlog.pop_front();
            }
        }
    }

    /// Shows the worker's frames, given the result of its last copies.
    pub fn publish_frames(&mut self, worker: Worker, copied: &[bool]) {
        self.queues.iter_mut().for_each(|queue| queue.publish_frames(worker, copied));
    }

    /// Shows the worker's answers, and gives the queues whose frontend must be notified.
    pub fn publish_answers(&mut self, worker: Worker) -> impl Iterator<Item = usize> {
        self.queue(worker).into_iter().for_each(Queue::publish_answers);
        let queues = self.queues.iter_mut().enumerate();
        queues.filter_map(|(number, queue)| queue.needs_notification().then_some(number))
    }

    /// Asks for an event when there is more to do. True if there is already.
    pub fn arm(&self, worker: Worker, taking: bool) -> Result<bool, Fault> {
        let own = worker.queue(self.domid);
        let mut queues = self.queues.iter().enumerate();
        queues.try_fold(false, |busy, (number, it)| Ok(busy | it.arm(taking && number == own)?))
    }

    fn takes(&self, size: usize) -> bool {
        size <= PAGE_SIZE || self.abilities.scatter_gather
    }

    /// Queues a frame that is not in the copier's buffer. At most `limit` bytes wait.
    pub fn keep(&mut self, sender: Sender, data: &[u8], offload: Offload, limit: usize) {
        self.keep_in(0, sender, data, offload, limit);
    }

    fn keep_in(
        &mut self,
        queue: usize,
        sender: Sender,
        data: &[u8],
        offload: Offload,
        limit: usize,
    ) {
        let waiting = |queue: &Queue<M>| queue.backlog.size();
        let elsewhere =
            self.queues.iter().map(waiting).sum::<usize>() - waiting(&self.queues[queue]);
        self.received.drops += match self.takes(data.len()) {
            true => self.queues[queue].backlog.push(
                sender,
                data,
                offload,
                limit.saturating_sub(elsewhere),
            ),
            false => 1,
        };
    }

    /// Queues all of a frame's segments behind those that wait, or none of them. Says which.
    pub fn keep_whole(&mut self, data: &[u8], offload: Offload, limit: usize) -> bool {
        let backlog = &self.queues[0].backlog;
        if !backlog.is_empty() && backlog.size() + data.len() > limit {
            return false;
        }
        let frames = match offload {
            Offload::Pending(work) => work.finish(data).unwrap_or_default(),
            _ => vec![data.to_vec()],
        };
        frames.iter().for_each(|it| self.keep(Sender::Switch, it, Offload::Nothing, usize::MAX));
        true
    }
}
