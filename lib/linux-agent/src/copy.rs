//! Copies between a peer's granted pages and a buffer of ours. Xen checks every grant.
//!
//! A whole batch is one hypercall. Linux's gntdev would make one for every 16 pages.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use xen_abi::{DOMID_SELF, PAGE_SIZE, Xen, sys};

use crate::hypercall::Privcmd;
use crate::memory::Mapping;

/// A place in a page that `domid` has granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub domid: u16,
    pub reference: u32,
    pub offset: u16,
}

/// Page-aligned memory that Xen can copy to and from.
pub struct CopyBuffer {
    mapping: Mapping,
    frames: Vec<u64>,
}

impl CopyBuffer {
    pub fn new(pages: usize) -> Result<Self> {
        let mapping = Mapping::resident(pages)?;
        Ok(Self { frames: mapping.frames()?, mapping })
    }

    /// The guest frame number of each page, which is also what a device addresses it by.
    pub fn frames(&self) -> &[u64] {
        &self.frames
    }
}

impl Deref for CopyBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are ours, and Xen writes them only while they are borrowed mutably.
        unsafe { std::slice::from_raw_parts(self.mapping.start, self.mapping.size) }
    }
}

impl DerefMut for CopyBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.start, self.mapping.size) }
    }
}

struct Segment {
    grant: Grant,
    position: usize,
    length: usize,
    to_peer: bool,
}

/// Copies to be made together. Keep one and reuse it, to keep its memory.
#[derive(Default)]
pub struct CopyBatch {
    segments: Vec<Segment>,
    operations: Vec<sys::gnttab_copy>,
    /// The segment that each operation is a part of.
    owners: Vec<usize>,
    succeeded: Vec<bool>,
}

impl CopyBatch {
    /// Adds a copy of `length` bytes from `grant` to `position` in the buffer, and returns its
    /// index in the result of [`CopyBatch::run`].
    pub fn from_peer(&mut self, grant: Grant, position: usize, length: usize) -> usize {
        self.segments.push(Segment { grant, position, length, to_peer: false });
        self.segments.len() - 1
    }

    /// The same in the other direction.
    pub fn to_peer(&mut self, grant: Grant, position: usize, length: usize) -> usize {
        self.segments.push(Segment { grant, position, length, to_peer: true });
        self.segments.len() - 1
    }

    /// Makes the copies, empties the batch and says which succeeded. One fails if its grant is
    /// bad or it runs past the granted page. Panics if one lies outside `buffer`.
    pub fn run(&mut self, xen: &Xen<Privcmd>, buffer: &mut CopyBuffer) -> Result<&[bool]> {
        self.plan(&buffer.frames);
        if !self.operations.is_empty() {
            let (list, count) = (self.operations.as_mut_ptr() as usize, self.operations.len());
            let arguments = [sys::GNTTABOP_copy as usize, list, count];
            // SAFETY: Xen writes only the operations' status and the frames of `buffer`.
            unsafe { xen.raw(sys::__HYPERVISOR_grant_table_op, arguments) }
                .context("Xen refused a grant copy")?;
        }
        for (operation, &owner) in self.operations.iter().zip(&self.owners) {
            self.succeeded[owner] &= operation.status == 0;
        }
        Ok(&self.succeeded)
    }

    /// Cuts the segments at the buffer's page boundaries, which no operation may cross.
    fn plan(&mut self, frames: &[u64]) {
        self.operations.clear();
        self.owners.clear();
        self.succeeded.clear();
        for (index, segment) in self.segments.drain(..).enumerate() {
            let fits = segment.length <= PAGE_SIZE.saturating_sub(segment.grant.offset.into());
            self.succeeded.push(fits);
            let mut done = 0;
            while fits && done < segment.length {
                let position = segment.position + done;
                let length = (segment.length - done).min(PAGE_SIZE - position % PAGE_SIZE);
                self.operations.push(segment.part(frames[position / PAGE_SIZE], done, length));
                self.owners.push(index);
                done += length;
            }
        }
    }
}

impl Segment {
    fn part(&self, frame: u64, skipped: usize, length: usize) -> sys::gnttab_copy {
        let mut ours = sys::gnttab_copy_gnttab_copy_ptr::default();
        let mut theirs = ours;
        ours.u.gmfn = frame;
        ours.domid = DOMID_SELF;
        ours.offset = ((self.position + skipped) % PAGE_SIZE) as u16;
        theirs.u.ref_ = self.grant.reference;
        theirs.domid = self.grant.domid;
        theirs.offset = self.grant.offset + skipped as u16;
        let (source, dest, flags) = if self.to_peer {
            (ours, theirs, sys::GNTCOPY_dest_gref)
        } else {
            (theirs, ours, sys::GNTCOPY_source_gref)
        };
        sys::gnttab_copy { source, dest, len: length as u16, flags: flags as u16, status: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_cut_at_our_pages_and_refused_past_the_peers() {
        let grant = |offset| Grant { domid: 9, reference: 1, offset };
        let mut batch = CopyBatch::default();
        batch.from_peer(grant(4000), 0, 97);
        batch.from_peer(grant(100), 4000, 1000);
        batch.plan(&[70, 50]);
        assert_eq!(batch.succeeded, [false, true]);
        assert_eq!(batch.owners, [1, 1]);
        let parts: Vec<_> =
            batch.operations.iter().map(|op| (op.source.offset, op.dest.offset, op.len)).collect();
        assert_eq!(parts, [(100, 4000, 96), (196, 0, 904)]);
    }
}
