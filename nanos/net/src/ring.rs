//! The frontend's end of a Xen ring. The backend can write every byte of it.

use core::marker::PhantomData;

use nanos::{PAGE_SIZE, Shared, Tainted};
use xen_io::ring::{self, FIRST_SLOT, REQ_EVENT, REQ_PROD, RSP_EVENT, RSP_PROD, WORD};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// No protocol has replies that are longer than its requests.
pub struct Ring<Request, Reply> {
    page: Shared<'static>,
    /// How many requests it has made, and how many replies it has taken.
    pub produced: u32,
    pub consumed: u32,
    published: u32,
    protocol: PhantomData<(Request, Reply)>,
}

impl<Request: IntoBytes + Immutable, Reply: FromBytes + IntoBytes> Ring<Request, Reply> {
    const SLOTS: u32 = ring::slots(PAGE_SIZE / WORD, size_of::<Request>() / WORD);

    /// Makes a ring of a zeroed page.
    pub fn new(page: Shared<'static>) -> Self {
        page.store(REQ_EVENT * WORD, 1);
        Self { page, produced: 0, consumed: 0, published: 0, protocol: PhantomData }
    }

    fn slot(index: u32) -> usize {
        FIRST_SLOT * WORD + (index % Self::SLOTS) as usize * size_of::<Request>()
    }

    /// Makes a request, for which the caller knows there is room. True if the backend wants an event.
    pub fn push(&mut self, request: Request) -> bool {
        self.stage(request);
        self.publish()
    }

    /// Makes a request that the backend does not see yet.
    pub fn stage(&mut self, request: Request) {
        self.page.write(Self::slot(self.produced), request.as_bytes());
        self.produced = self.produced.wrapping_add(1);
    }

    /// Shows all requests. True if the backend wants an event.
    pub fn publish(&mut self) -> bool {
        let old = core::mem::replace(&mut self.published, self.produced);
        self.page.store(REQ_PROD * WORD, self.produced);
        let event = self.page.load(REQ_EVENT * WORD);
        event.map(|event| ring::needs_event(old, self.produced, event)).is(true)
    }

    /// Asks for an event at the next reply. Call [`Self::pop`] afterwards, since it may be there.
    pub fn arm(&self) {
        self.page.store(RSP_EVENT * WORD, self.consumed.wrapping_add(1));
    }

    /// The next reply. A backend that claims more replies than there were requests has none.
    pub fn pop(&mut self) -> Option<Tainted<Reply>> {
        let waiting = self.page.load(RSP_PROD * WORD).map(|it| it.wrapping_sub(self.consumed));
        waiting.check(|count| (1..=self.produced.wrapping_sub(self.consumed)).contains(count))?;
        let mut reply = Reply::new_zeroed();
        let _ = self.page.read(Self::slot(self.consumed), reply.as_mut_bytes());
        self.consumed = self.consumed.wrapping_add(1);
        Some(Tainted::new(reply))
    }
}
