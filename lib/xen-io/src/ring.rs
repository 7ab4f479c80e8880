//! A ring of requests and replies, as in `io/ring.h`. Positions and sizes are in 32-bit words.

pub const WORD: usize = size_of::<u32>();

/// How many requests the frontend has made.
pub const REQ_PROD: usize = 0;
/// The value of [`REQ_PROD`] at which the backend wants an event.
pub const REQ_EVENT: usize = 1;
/// How many replies the backend has made.
pub const RSP_PROD: usize = 2;
/// The value of [`RSP_PROD`] at which the frontend wants an event.
pub const RSP_EVENT: usize = 3;
pub const FIRST_SLOT: usize = 16;

/// How many slots of `slot` words a ring of `words` words has: a power of two.
pub const fn slots(words: usize, slot: usize) -> u32 {
    1 << ((words - FIRST_SLOT) / slot).ilog2()
}

/// Whether an index that has moved from `old` to `new` has passed the peer's `event`.
pub const fn needs_event(old: u32, new: u32, event: u32) -> bool {
    new.wrapping_sub(event) < new.wrapping_sub(old)
}
