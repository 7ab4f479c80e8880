//! The XenStore client, over any byte transport.
//!
//! Trusts the store to frame its replies, and nobody with what a node holds: a value is
//! [`tainted::Tainted`] unless it is read through one of the validating calls.
#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod connection;
mod error;
#[cfg(feature = "std")]
mod linux;
mod requests;

pub use connection::{Client, Event, Transport};
pub use error::{Error, persistently};
#[cfg(feature = "std")]
pub use linux::Xenbus;
pub use xenstore_wire::{Access, DomId, Errno, Kind, Permission, path, xenbus};
