//! A VM's console ring, as in Xen's `io/console.h`. The VM may write anything to any part of it.
//!
//! No index is kept here, so a VM that starts its ring afresh is followed, and one that corrupts
//! its indices loses only its own bytes.

use nanos::ring::{Corrupt, Rings};

use crate::machine::Link;

/// The most output that a ring holds.
pub const OUT_SIZE: usize = 2048;

/// Takes the output that is in the ring now.
pub fn drain<'a>(link: &impl Link, to: &'a mut [u8; OUT_SIZE]) -> &'a [u8] {
    let ring = Rings::console(link.pages()).to_service;
    if ring.used() == Ok(0) {
        return &[];
    }
    let output = match ring.read(to) {
        Ok(output) => output.opaque(),
        Err(Corrupt) => {
            ring.discard();
            &[]
        }
    };
    link.notify();
    output
}

/// How much input fits now.
pub fn room(link: &impl Link) -> usize {
    Rings::console(link.pages()).to_client.room().unwrap_or(0)
}

/// Adds as much input as there is room for, and says how much that was.
pub fn feed(link: &impl Link, input: &[u8]) -> usize {
    if input.is_empty() || room(link) == 0 {
        return 0;
    }
    let count = Rings::console(link.pages()).to_client.write(input).unwrap_or(0);
    link.notify();
    count
}
