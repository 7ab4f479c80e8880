//! Networking for nanOS programs: a frontend for a vif, and smoltcp's IPv4 stack on it.
//!
//! It is a crate of its own so that the Builder does without. It needs a heap, and trusts neither
//! the backend nor the frames.
#![no_std]

extern crate alloc;

mod bulk;
mod device;
mod network;
mod queues;
mod ring;
mod vif;

pub use bulk::{BulkQueues, MAX_BULK_FRAME};
pub use network::Network;
pub use vif::{Error, Frontend, Vif};
