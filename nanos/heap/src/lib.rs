//! A heap for nanOS programs: after `use nanos_heap as _;` the `alloc` crate works.
//!
//! It grows into the domain's free pages. When none is left, `try_reserve` fails and any other
//! allocation crashes the domain. It is a crate of its own so that the Builder does without.
#![no_std]
#![allow(unsafe_code)]

use core::alloc::Layout;

use nanos::{PAGE_SIZE, memory};
use talc::locking::AssumeUnlockable;
use talc::{OomHandler, Span, Talc, Talck};

/// nanOS has one thread and no interrupts, so the heap needs no lock.
#[cfg_attr(nanos, global_allocator)]
#[cfg_attr(not(nanos), expect(dead_code))]
static HEAP: Talck<AssumeUnlockable, Grow> = Talc::new(Grow(Span::empty())).lock();

/// Holds the heap's present extent.
struct Grow(Span);

impl OomHandler for Grow {
    fn handle_oom(talc: &mut Talc<Self>, layout: Layout) -> Result<(), ()> {
        let more = memory::grow_heap(layout.size().div_ceil(PAGE_SIZE)).map_err(drop)?;
        let old = talc.oom_handler.0;
        // SAFETY: the pages are the heap's for good, and they follow those that it has.
        talc.oom_handler.0 = unsafe {
            match old.get_base_acme() {
                Some((base, _)) => talc.extend(old, Span::new(base, more.end)),
                None => talc.claim(Span::new(more.start, more.end))?,
            }
        };
        Ok(())
    }
}
