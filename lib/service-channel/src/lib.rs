//! What the Builder's and the Console's channels to a Toolstack have in common. Each protocol
//! says what else is in the pages, and whom it trusts.
//!
//! The service grants the pages and offers a port. To open its channel, a Toolstack maps the
//! [`grant_references`] (again later, if they are not granted yet), waits for the protocol's word
//! at [`MAGIC`], and binds to the port at [`PORT`].
#![no_std]

use core::ops::Range;
use core::time::Duration;

/// Offset of the word that names the protocol, once the rest of the header is ready.
pub const MAGIC: usize = 0;
/// Offset of the word that holds the service's event port.
pub const PORT: usize = 4;

/// Xen reserves the references below this one.
const FIRST_REFERENCE: usize = 8;

/// The references of a channel's `pages`, in order. `slot` is the Toolstack's rank by domain id
/// among the Toolstacks linked to the service.
pub fn grant_references(slot: usize, pages: usize) -> Range<u32> {
    let first = FIRST_REFERENCE + slot * pages;
    first as u32..(first + pages) as u32
}

/// The Toolstack's end of an open channel: its mapped pages and its event port.
pub trait Transport {
    type Error;

    /// Reads an aligned word in one access, with acquire ordering.
    fn load(&self, offset: usize) -> u32;
    /// Writes an aligned word in one access, with release ordering.
    fn store(&mut self, offset: usize, value: u32);
    fn read(&self, offset: usize, bytes: &mut [u8]);
    fn write(&mut self, offset: usize, bytes: &[u8]);
    fn notify(&mut self) -> Result<(), Self::Error>;
    /// Returns at the next event, or one that came since the last call, or after `timeout`.
    fn wait(&mut self, timeout: Duration) -> Result<(), Self::Error>;
}
