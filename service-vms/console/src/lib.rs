//! The Console: keeps the output of every VM and serves it to the Toolstacks that may see it.
//! Lines typed on the serial line go to the host's Toolstack.
//!
//! It trusts only what Xen says about domains. Each event costs a bounded amount of work, and
//! nothing here waits for a client.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod access;
mod consoles;
mod echo;
mod history;
mod keyboard;
mod machine;
mod ring;
mod server;

pub use consoles::MAX_ENDED;
pub use machine::{Link, Machine};
pub use server::Server;
