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
mod ring;
mod server;

pub use consoles::MAX_ENDED;
use nanos::Shared;
pub use server::Server;
use xen_abi::{DomId, Errno, Info};

/// Pages and an event channel shared with one peer. Dropping it lets go of both.
pub trait Link {
    /// This domain's end of the event channel.
    fn port(&self) -> u32;
    fn notify(&self);
    /// Whether the peer sent an event since the last call.
    fn take_event(&self) -> bool;
    fn pages(&self) -> Shared<'_>;
}

/// What the Console needs from the machine.
pub trait Machine {
    type Link: Link;

    /// The domains that Xen shows to the Console, by rising id.
    fn domains(&self) -> impl Iterator<Item = Result<Info, Errno>>;
    /// Maps a VM's console ring and binds to its port.
    fn connect(&self, vm: &Info) -> Result<Self::Link, Errno>;
    /// Grants a Toolstack the pages of its channel, and opens a port for it.
    fn offer(&self, toolstack: DomId, references: &[u32]) -> Result<Self::Link, Errno>;
    fn write_serial(&self, text: &str);
    fn now_ms(&self) -> u64;
}
