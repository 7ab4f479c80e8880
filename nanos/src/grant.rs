//! Grants, version 1: pages that this domain gives a peer, and a peer's pages mapped here.

use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};

use xen_abi::{DomId, Errno, PAGE_SIZE, Result, sys};

use crate::hypercall::XEN;
use crate::memory::{self, GRANT_FRAMES, GRANT_TABLE, MAPPINGS};
use crate::shared::Shared;

const ENTRY: usize = size_of::<sys::grant_entry_v1>();
/// References below this one are Xen's.
pub const FIRST_REFERENCE: u32 = 8;
/// How many pages of peers can be mapped at once.
pub const MAX_MAPPED: usize = 4096;

static TABLE_MAPPED: [AtomicBool; GRANT_FRAMES] = [const { AtomicBool::new(false) }; GRANT_FRAMES];
/// For each page of the hole, one more than the handle of its mapping, or 0.
static HANDLES: [AtomicU32; MAX_MAPPED] = [const { AtomicU32::new(0) }; MAX_MAPPED];
/// The search for free pages of the hole starts here, past those that were handed out last.
static NEXT_SLOT: AtomicUsize = AtomicUsize::new(0);

/// Lets `peer` read and write whole `pages` for good, by the references from `first` (8 to 2047).
///
/// Each 512 references take a page of the physical map, so first use them before the snapshot.
pub fn give(pages: Shared<'static>, peer: DomId, first: u32) -> Result<()> {
    let start = pages.as_ptr() as usize;
    if !(start | pages.size()).is_multiple_of(PAGE_SIZE) || first < FIRST_REFERENCE {
        return Err(Errno::EINVAL);
    }
    for index in 0..pages.size() / PAGE_SIZE {
        let offset = (first as usize + index) * ENTRY;
        let frame = offset / PAGE_SIZE;
        let address = GRANT_TABLE + frame * PAGE_SIZE;
        if !TABLE_MAPPED.get(frame).ok_or(Errno::ENOSPC)?.load(Relaxed) {
            memory::map_xen_page(sys::XENMAPSPACE_grant_table, frame, address)?;
            TABLE_MAPPED[frame].store(true, Relaxed);
        }
        // SAFETY: that frame of the table is mapped for good.
        let entry = unsafe { Shared::at(address, 1) }.part(offset % PAGE_SIZE, ENTRY);
        if !entry.load(0).map(|flags| flags & sys::GTF_type_mask).is(sys::GTF_invalid) {
            return Err(Errno::EEXIST);
        }
        entry.store(4, (start / PAGE_SIZE + index) as u32);
        entry.store(0, u32::from(peer) << 16 | sys::GTF_permit_access);
    }
    Ok(())
}

/// Whether a peer has mapped the page that was given as `reference`.
pub fn is_mapped(reference: u32) -> bool {
    let offset = reference as usize * ENTRY;
    // SAFETY: only a frame of the table that is mapped for good is read, and only Xen shares it.
    let flags = || unsafe { Shared::at(GRANT_TABLE, GRANT_FRAMES) }.load(offset);
    TABLE_MAPPED.get(offset / PAGE_SIZE).is_some_and(|mapped| mapped.load(Relaxed))
        && !flags().map(|flags| flags & sys::GTF_reading).is(0)
}

/// A peer's pages, side by side. Dropping it unmaps them.
pub struct Mapping {
    first: usize,
    pages: usize,
}

impl Mapping {
    /// Maps `references` for reading and writing. `EPERM` means that there is no link to `peer`,
    /// `ESRCH` that there is no such domain, and `ENOENT` that it does not grant the page.
    pub fn new(
        peer: DomId,
        references: impl IntoIterator<Item = u32, IntoIter: ExactSizeIterator>,
    ) -> Result<Self> {
        let references = references.into_iter();
        let unused = |run: &[AtomicU32]| run.iter().all(|handle| handle.load(Relaxed) == 0);
        let fits = |first: &usize| HANDLES[*first..].get(..references.len()).is_some_and(unused);
        let next = NEXT_SLOT.load(Relaxed);
        let first = (next..MAX_MAPPED).chain(0..next).find(fits).ok_or(Errno::ENOSPC)?;
        NEXT_SLOT.store(first + references.len(), Relaxed);
        let mut mapping = Self { first, pages: 0 };
        for (slot, reference) in (first..first + references.len()).zip(references) {
            let mut map = sys::gnttab_map_grant_ref {
                host_addr: address(slot) as u64,
                flags: sys::GNTMAP_host_map,
                ref_: reference,
                dom: peer,
                ..Default::default()
            };
            // SAFETY: this is the command's structure, and nothing uses that page of the hole.
            unsafe { op(sys::GNTTABOP_map_grant_ref, &mut map) }?;
            match map.status.into() {
                0 => HANDLES[slot].store(map.handle + 1, Relaxed),
                sys::GNTST_permission_denied => return Err(Errno::EPERM),
                sys::GNTST_bad_domain => return Err(Errno::ESRCH),
                sys::GNTST_no_device_space | sys::GNTST_no_space => return Err(Errno::ENOSPC),
                _ => return Err(Errno::ENOENT),
            }
            mapping.pages += 1;
        }
        Ok(mapping)
    }

    pub fn shared(&self) -> Shared<'_> {
        // SAFETY: the pages are mapped until `self` is dropped.
        unsafe { Shared::at(address(self.first), self.pages) }
    }

    /// Keeps the pages mapped for good.
    pub fn leak(self) -> Shared<'static> {
        let mapping = core::mem::ManuallyDrop::new(self);
        // SAFETY: they are never unmapped.
        unsafe { Shared::at(address(mapping.first), mapping.pages) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        for (slot, handle) in HANDLES.iter().enumerate().skip(self.first).take(self.pages) {
            let mut unmap = sys::gnttab_unmap_grant_ref {
                host_addr: address(slot) as u64,
                handle: handle.load(Relaxed) - 1,
                ..Default::default()
            };
            // SAFETY: this is the command's structure, and no view of the page outlives `self`.
            let result = unsafe { op(sys::GNTTABOP_unmap_grant_ref, &mut unmap) };
            // A mapping from before the snapshot stays, and so keeps its place.
            if result.is_ok() && unmap.status == 0 {
                handle.store(0, Relaxed);
            }
        }
    }
}

fn address(slot: usize) -> usize {
    MAPPINGS + slot * PAGE_SIZE
}

/// # Safety
/// `T` is the structure of `command`, and the address in it may be mapped or unmapped.
unsafe fn op<T>(command: u32, argument: &mut T) -> Result<usize> {
    let args = [command as usize, argument as *mut T as usize, 1];
    // SAFETY: the caller's promise.
    unsafe { XEN.raw(sys::__HYPERVISOR_grant_table_op, args) }
}
