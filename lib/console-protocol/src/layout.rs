//! Where each word and message lies in the channel, and what the messages are.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Pages in one channel.
pub const PAGES: usize = 5;
/// Bytes in one channel.
pub const SIZE: usize = PAGES * PAGE_SIZE;
/// The most output that one reply carries.
pub const MAX_READ: usize = SIZE - OUTPUT;
/// The most input that one request carries: the size of a guest's input ring.
pub const MAX_WRITE: usize = 1024;
/// What the Console writes at [`crate::MAGIC`] once the channel is open. The last byte is the version.
pub const OPEN: u32 = u32::from_le_bytes(*b"XCN1");

const PAGE_SIZE: usize = 4096;

/// Offset of the word that holds the number of the latest request.
pub const ASKED: usize = 8;
/// Offset of the word that holds the number of the latest request that has a reply.
pub const ANSWERED: usize = 12;
/// Offset of the word that [`crate::Client::activity`] reads.
pub const ACTIVITY: usize = 16;
/// Offset of the [`Reply`].
pub const REPLY: usize = 64;
/// Offset of the [`Request`].
pub const REQUEST: usize = 128;
/// Offset of the bytes that follow a request.
pub const INPUT: usize = 256;
/// Offset of the bytes that follow a reply.
pub const OUTPUT: usize = PAGE_SIZE;

/// The grant references of the channel in `slot`.
pub fn grant_references(slot: usize) -> [u32; PAGES] {
    let first = service_channel::grant_references(slot, PAGES).start;
    core::array::from_fn(|page| first + page as u32)
}

/// The values of [`Request::operation`].
pub mod operation {
    /// Copy at most `length` bytes of the output of VM `serial`, from `position` on.
    pub const READ: u32 = 1;
    /// Pass `length` bytes of input to VM `serial`.
    pub const WRITE: u32 = 2;
    /// Give the serial number of the caller's newest guest whose name is the input.
    pub const FIND: u32 = 3;
}

/// The values of [`Reply::status`].
pub mod status {
    /// Done, and the VM exists.
    pub const LIVE: u32 = 0;
    /// Done; the VM is destroyed and all its output is in the buffer.
    pub const ENDED: u32 = 1;
    /// No such console, or not one of the caller's. The two look alike.
    pub const UNKNOWN: u32 = 2;
    /// An unknown operation, or a length over the limit.
    pub const MALFORMED: u32 = 3;
}

/// What a Toolstack asks.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Request {
    pub operation: u32,
    pub length: u32,
    /// Xen's serial number of the VM. A domain id would be reused.
    pub serial: u64,
    /// Counts the VM's output from its first byte.
    pub position: u64,
}

/// What the Console answers.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Reply {
    pub status: u32,
    /// Bytes read or written.
    pub length: u32,
    pub serial: u64,
    /// Where the bytes read start.
    pub position: u64,
    /// How much the VM has written in all.
    pub total: u64,
}
