//! The XenStore wire format of Xen's `io/xs_wire.h`, shared by the store and its clients.
//!
//! Trusts nobody: every parser here takes arbitrary bytes.
#![no_std]

extern crate alloc;

mod message;
pub mod path;
mod permission;
mod text;
pub mod xenbus;

pub use message::{Errno, Framer, HEADER_SIZE, Header, Kind, Message, Oversized, PAYLOAD_MAX};
pub use permission::{Access, Permission};
pub use text::{DomId, decimal, strings, terminated};
