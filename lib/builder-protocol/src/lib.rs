//! The channel between a Toolstack and the Builder: a header page, then a window for images.
//!
//! The Builder grants the pages, and trusts nothing in them. A build is a conversation:
//!
//! 1. The Toolstack posts a [`Request`] that says what to build.
//! 2. The Builder answers [`Answer::Need`], and the Toolstack puts that part of an image in the
//!    window and posts [`Request::Data`]. This repeats.
//! 3. The Builder answers [`Answer::Built`] or [`Answer::Refused`], and rolls itself back.
//!
//! To post is to write the message, raise [`POSTED`] and notify. The Builder sets [`TAKEN`] to that
//! number before it reads the message, and [`ANSWERED`] after it has written the answer. The pages
//! outlive a rollback, and a fresh Builder looks at them first, so no request is lost. One that
//! was taken and not answered is refused and never tried again.
#![no_std]

mod client;
mod message;

pub use client::{Client, ClientError};
pub use domain_builder::{EMULATED_MIB, Error, HOLE, Headroom, Part};
pub use message::{Answer, Content, Guest, Kind, Request, Traits};
pub use service_channel::{MAGIC, PORT, Transport};
use xen_abi::PAGE_SIZE;

/// The Toolstacks that one Builder serves.
pub const MAX_CHANNELS: usize = xen_abi::sys::XOAR_MAX_DELEGATES as usize;
pub const CHANNEL_PAGES: usize = 1 + WINDOW_SIZE / PAGE_SIZE;

// Offsets in the channel, and the sizes of what lies there.
pub const POSTED: usize = 8;
pub const TAKEN: usize = 12;
pub const ANSWERED: usize = 16;
pub const ANSWER: usize = 32;
pub const ANSWER_SIZE: usize = 20;
pub const REQUEST: usize = 64;
pub const REQUEST_SIZE: usize = 2560;
pub const WINDOW: usize = PAGE_SIZE;
pub const WINDOW_SIZE: usize = 256 << 10;

/// What the Builder writes at [`MAGIC`]. The last character is the protocol's version.
pub const OPEN: u32 = u32::from_le_bytes(*b"XBL1");

/// The grant references of the channel in `slot`.
pub fn grant_references(slot: usize) -> core::ops::Range<u32> {
    service_channel::grant_references(slot, CHANNEL_PAGES)
}
