//! The channel between a Toolstack and the Console: its layout, its messages and the client.
//!
//! The Console owns the pages and grants them to the Toolstack. Neither end trusts the other:
//! each copies a message out once and checks the copy. One request is open at a time. The client
//! writes a [`Request`] and then a new number at [`ASKED`]; the Console writes a [`Reply`] and
//! then that number at [`ANSWERED`]. Requests and replies share no bytes, so a Toolstack that was
//! rolled back in the middle of one request just sends the next.

#![no_std]

mod client;
mod layout;

pub use client::{Client, Error, Output};
pub use layout::*;
pub use service_channel::{MAGIC, PORT, Transport};
