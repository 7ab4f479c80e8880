//! The backend's end of a Xen ring (`io/ring.h`), safe against a rollback at any instruction.
//! The frontend can write every byte of it, and so can harm its own device and nothing else.
//!
//! Replies go out in the order of their requests. So the shared `rsp_prod` says all that a
//! restarted backend needs: what lies before it is answered, and the rest is done again.
//!
//! But a reply overwrites its request, and a rollback before `rsp_prod` moves would leave a slot
//! that is neither. So [`Ring::publish`] keeps a journal:
//!
//! 1. copy the replies to the journal;
//! 2. write their count, and then the index of the first, to the journal;
//! 3. copy them to their slots;
//! 4. move `rsp_prod`.
//!
//! The journal's index equals `rsp_prod` exactly from step 2 until step 4, and a backend that
//! finds it so repeats steps 3 and 4.
//!
//! The journal lies behind the last slot. The number of slots is rounded down to a power of two,
//! which leaves bytes there that no frontend uses. Unlike the recovery box they outlast an
//! upgrade and a change of constraint group, and they hold nothing of any other guest.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, fence};

use linux_agent::SharedPages;
use tainted::Tainted;
use xen_io::ring::{self, FIRST_SLOT, REQ_EVENT, REQ_PROD, RSP_EVENT, RSP_PROD, WORD};
use zerocopy::{FromBytes, Immutable, IntoBytes};

// In words, from the start of the journal.
const JOURNAL_INDEX: usize = 0;
const JOURNAL_COUNT: usize = 1;
const JOURNAL_REPLIES: usize = 2;

/// The ring's pages. Stores become visible one at a time and in order.
pub trait Memory {
    fn words(&self) -> usize;
    fn load(&self, word: usize) -> u32;
    fn store(&self, word: usize, value: u32);
}

impl Memory for SharedPages {
    fn words(&self) -> usize {
        self.words().len()
    }

    fn load(&self, word: usize) -> u32 {
        self.words()[word].load(Ordering::Acquire)
    }

    fn store(&self, word: usize, value: u32) {
        self.words()[word].store(value, Ordering::Release);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Start {
    /// No backend has answered on this ring yet.
    Fresh,
    /// An earlier life of this backend may have.
    Live,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the frontend has corrupted its ring's indices")]
pub struct Broken;

pub struct Ring<Request, Reply, M = SharedPages> {
    memory: M,
    slots: u32,
    /// The next request to consume.
    consumed: u32,
    /// Our own copy of `rsp_prod`.
    answered: u32,
    /// `answered` at the last look at `rsp_event`; `None` if a notification may have been lost.
    announced: Option<u32>,
    protocol: PhantomData<(Request, Reply)>,
}

impl<Request, Reply, M> Ring<Request, Reply, M>
where
    Request: FromBytes + IntoBytes,
    Reply: IntoBytes + Immutable,
    M: Memory,
{
    const REPLY: usize = size_of::<Reply>() / WORD;
    /// No protocol has replies that are longer than its requests.
    const SLOT: usize = {
        let (request, reply) = (size_of::<Request>(), size_of::<Reply>());
        assert!(request % WORD == 0 && reply % WORD == 0 && reply <= request);
        request / WORD
    };

    /// Takes up a ring at its first unanswered request.
    pub fn attach(memory: M, start: Start) -> Result<Self, Broken> {
        let slots = ring::slots(memory.words(), Self::SLOT);
        let answered = memory.load(RSP_PROD);
        let (consumed, announced, protocol) = (answered, None, PhantomData);
        let mut ring = Self { memory, slots, consumed, answered, announced, protocol };
        let count = ring.memory.load(ring.journal() + JOURNAL_COUNT);
        if start == Start::Fresh {
            ring.memory.store(ring.journal() + JOURNAL_COUNT, 0);
        } else if ring.memory.load(ring.journal() + JOURNAL_INDEX) == answered {
            if count as usize > ring.waiting()?.min(ring.max_batch()) {
                return Err(Broken);
            }
            ring.consume(count as usize);
            ring.copy_from_journal(count);
        }
        Ok(ring)
    }

    /// How many requests have had their reply, as the ring counts them.
    pub fn answered(&self) -> u32 {
        self.answered
    }

    pub fn slots(&self) -> usize {
        self.slots as usize
    }

    /// The most replies that [`Self::publish`] shows at once.
    pub fn max_batch(&self) -> usize {
        (self.memory.words() - self.journal() - JOURNAL_REPLIES) / Self::REPLY
    }

    /// How many requests there are to consume.
    pub fn waiting(&self) -> Result<usize, Broken> {
        let unanswered = self.memory.load(REQ_PROD).wrapping_sub(self.answered);
        let waiting = unanswered.checked_sub(self.consumed.wrapping_sub(self.answered));
        waiting.filter(|_| unanswered <= self.slots).map(|count| count as usize).ok_or(Broken)
    }

    /// A copy of the request that is `ahead` of the next, with `ahead` below [`Self::waiting`].
    pub fn peek(&self, ahead: usize) -> Tainted<Request> {
        let slot = self.slot(self.consumed.wrapping_add(ahead as u32));
        let mut request = Request::new_zeroed();
        for (word, bytes) in (slot..).zip(request.as_mut_bytes().as_chunks_mut().0) {
            *bytes = self.memory.load(word).to_ne_bytes();
        }
        Tainted::new(request)
    }

    /// Moves past `count` requests, at most [`Self::waiting`]. Each is now owed a reply.
    pub fn consume(&mut self, count: usize) {
        self.consumed = self.consumed.wrapping_add(count as u32);
    }

    /// Answers the oldest consumed requests, one reply each. Up to [`Self::max_batch`] replies
    /// appear all at once or not at all, so a packet that takes several slots must lie within that.
    pub fn publish(&mut self, replies: &[Reply]) {
        debug_assert!(replies.len() <= self.consumed.wrapping_sub(self.answered) as usize);
        let journal = self.journal();
        for batch in replies.chunks(self.max_batch()) {
            for (word, bytes) in (journal + JOURNAL_REPLIES..).zip(batch.as_bytes().as_chunks().0) {
                self.memory.store(word, u32::from_ne_bytes(*bytes));
            }
            self.memory.store(journal + JOURNAL_COUNT, batch.len() as u32);
            self.memory.store(journal + JOURNAL_INDEX, self.answered);
            self.copy_from_journal(batch.len() as u32);
        }
    }

    /// Whether the frontend must be notified of what was published since the last call.
    /// The first call always says so.
    pub fn needs_notification(&mut self) -> bool {
        let Some(old) = self.announced.replace(self.answered) else { return true };
        fence(Ordering::SeqCst);
        ring::needs_event(old, self.answered, self.memory.load(RSP_EVENT))
    }

    /// Asks for an event once `wanted` requests are waiting. True if they are already, in which
    /// case none may come.
    pub fn arm(&self, wanted: usize) -> Result<bool, Broken> {
        self.memory.store(REQ_EVENT, self.consumed.wrapping_add(wanted as u32));
        fence(Ordering::SeqCst);
        Ok(self.waiting()? >= wanted)
    }

    fn copy_from_journal(&mut self, count: u32) {
        let mut source = self.journal() + JOURNAL_REPLIES;
        for index in 0..count {
            let slot = self.slot(self.answered.wrapping_add(index));
            for word in slot..slot + Self::REPLY {
                self.memory.store(word, self.memory.load(source));
                source += 1;
            }
        }
        self.answered = self.answered.wrapping_add(count);
        self.memory.store(RSP_PROD, self.answered);
    }

    fn slot(&self, index: u32) -> usize {
        FIRST_SLOT + (index % self.slots) as usize * Self::SLOT
    }

    fn journal(&self) -> usize {
        FIRST_SLOT + self.slots() * Self::SLOT
    }
}
