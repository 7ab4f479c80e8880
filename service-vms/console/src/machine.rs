//! What the Console needs of Xen, which it trusts, so that its logic also runs in host tests.

use nanos::Shared;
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
    /// The domains that Xen has announced a change of since the last call.
    fn take_changed(&self) -> impl Iterator<Item = DomId>;
    /// `None` for a domain that is gone.
    fn info(&self, domid: DomId) -> Option<Info>;
    /// The ports that have an event.
    fn pending(&self) -> impl Iterator<Item = u32>;
    /// Maps a VM's console ring and binds to its port.
    fn connect(&self, vm: &Info) -> Result<Self::Link, Errno>;
    /// Grants a Toolstack the pages of its channel, and opens a port for it.
    fn offer(&self, toolstack: DomId, references: &[u32]) -> Result<Self::Link, Errno>;
    fn write_serial(&self, text: &str);
    fn now_ms(&self) -> u64;
}
