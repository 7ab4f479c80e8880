//! The channel between a Toolstack and one of its Movers, and the keys that a Mover gets from Xen.
//!
//! The Mover grants a header page and a window, and trusts nothing in them. The Toolstack writes a
//! [`Request`] at [`MESSAGE`] and its bytes in the window, raises [`POSTED`] and notifies. The Mover
//! writes an [`Outcome`] and its bytes in the same places, and sets [`ANSWERED`] to that number.
//! After an error, a Mover serves no further request.
#![no_std]

extern crate alloc;

mod keys;
mod message;

pub use keys::{Keys, Ticket};
pub use message::{Answer, Error, Outcome, Purpose, Request, decode, encode};
pub use service_channel::{MAGIC, PORT};
use xen_abi::PAGE_SIZE;

/// A Mover's name is this, and then what it is for.
pub const NAME_PREFIX: &str = "mover/";
pub const CHANNEL_PAGES: usize = 1 + WINDOW_SIZE / PAGE_SIZE;

// Offsets in the channel, and the sizes of what lies there.
pub const POSTED: usize = 8;
pub const ANSWERED: usize = 12;
/// This word says how many bytes the window holds.
pub const FILLED: usize = 16;
pub const MESSAGE: usize = 64;
pub const MESSAGE_SIZE: usize = 256;
pub const WINDOW: usize = PAGE_SIZE;
pub const WINDOW_SIZE: usize = xl_stream::MAX_CONFIG;

/// What the Mover writes at [`MAGIC`]. The last character is the protocol's version.
pub const OPEN: u32 = u32::from_le_bytes(*b"XMV1");

/// Names one move in the audit logs of both hosts. A restore has that of its save.
pub type MoveId = [u8; 16];

pub fn grant_references() -> core::ops::Range<u32> {
    service_channel::grant_references(0, CHANNEL_PAGES)
}

/// Returns the memory of a Mover for a domain that sees `seen_mib`. Beside its buffers it has a few
/// bits for each of that domain's frames.
pub fn memory_mib(seen_mib: u32) -> u32 {
    16 + seen_mib / 4096
}
