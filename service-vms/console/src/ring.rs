//! A VM's console ring, as in Xen's `io/console.h`. The VM may write anything to any part of it.
//!
//! No index is kept here, so a VM that starts its ring afresh is followed, and one that corrupts
//! its indices loses only its own bytes.

use crate::Link;

const IN: usize = 0;
const IN_SIZE: usize = 1024;
const OUT: usize = IN + IN_SIZE;
pub const OUT_SIZE: usize = 2048;
const IN_CONS: usize = OUT + OUT_SIZE;
const IN_PROD: usize = IN_CONS + 4;
const OUT_CONS: usize = IN_CONS + 8;
const OUT_PROD: usize = IN_CONS + 12;

/// Takes the output that is in the ring now.
pub fn drain<'a>(ring: &impl Link, to: &'a mut [u8; OUT_SIZE]) -> &'a [u8] {
    let consumed = ring.load(OUT_CONS).opaque();
    let produced = ring.load(OUT_PROD);
    let waiting = produced.map(|produced| produced.wrapping_sub(consumed) as usize);
    if waiting.at_most(0).is_some() {
        return &[];
    }
    let output = &mut to[..waiting.at_most(OUT_SIZE).unwrap_or(0)];
    let start = consumed as usize % OUT_SIZE;
    let (first, wrapped) = output.split_at_mut(output.len().min(OUT_SIZE - start));
    ring.read(OUT + start, first).opaque();
    ring.read(OUT, wrapped).opaque();
    ring.store(OUT_CONS, produced.opaque());
    ring.notify();
    output
}

/// How much input fits now.
pub fn room(ring: &impl Link) -> usize {
    let produced = ring.load(IN_PROD).opaque();
    let unread = ring.load(IN_CONS).map(|consumed| produced.wrapping_sub(consumed) as usize);
    unread.at_most(IN_SIZE).map_or(0, |unread| IN_SIZE - unread)
}

/// Adds as much input as there is room for, and says how much that was.
pub fn feed(ring: &impl Link, input: &[u8]) -> usize {
    let produced = ring.load(IN_PROD).opaque();
    let input = &input[..input.len().min(room(ring))];
    if !input.is_empty() {
        let start = produced as usize % IN_SIZE;
        let (first, wrapped) = input.split_at(input.len().min(IN_SIZE - start));
        ring.write(IN + start, first);
        ring.write(IN, wrapped);
        ring.store(IN_PROD, produced.wrapping_add(input.len() as u32));
        ring.notify();
    }
    input.len()
}
