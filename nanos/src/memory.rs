//! Free pages, and the hole in the physical map where Xen's pages and peers' grants appear.

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use xen_abi::{DOMID_SELF, Errno, PAGE_SIZE, Result, sys};

use crate::hypercall::XEN;

/// How much memory the page tables map, and so the most that a program can use.
pub(crate) const MAPPED: usize = 4 << 30;
/// One gibibyte with no RAM, within the 36 address bits that every CPU has.
pub(crate) const HOLE: usize = 60 << 30;
pub(crate) const SHARED_INFO: usize = HOLE;
pub(crate) const GRANT_TABLE: usize = HOLE + PAGE_SIZE;
pub(crate) const GRANT_FRAMES: usize = 4;
pub(crate) const MAPPINGS: usize = GRANT_TABLE + GRANT_FRAMES * PAGE_SIZE;

static FREE_START: AtomicUsize = AtomicUsize::new(0);
static FREE_END: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn set_free(range: Range<usize>) {
    FREE_START.store(range.start, Relaxed);
    FREE_END.store(range.end, Relaxed);
}

pub fn free_pages() -> usize {
    FREE_END.load(Relaxed).saturating_sub(FREE_START.load(Relaxed)) / PAGE_SIZE
}

fn size_if_free(pages: usize) -> Result<usize> {
    if pages <= free_pages() { Ok(pages * PAGE_SIZE) } else { Err(Errno::ENOMEM) }
}

/// Takes zeroed pages for good.
pub fn allocate(pages: usize) -> Result<&'static mut [u8]> {
    let size = size_if_free(pages)?;
    let start = FREE_END.fetch_sub(size, Relaxed) - size;
    // SAFETY: this is mapped RAM that nothing else has been given.
    let memory = unsafe { core::slice::from_raw_parts_mut(start as *mut u8, size) };
    memory.fill(0);
    Ok(memory)
}

/// Takes pages for a heap, from the other end: each call continues where the last one ended.
pub fn grow_heap(pages: usize) -> Result<Range<*mut u8>> {
    let size = size_if_free(pages)?;
    let start = FREE_START.fetch_add(size, Relaxed);
    Ok(start as *mut u8..(start + size) as *mut u8)
}

/// Has Xen put one of its own pages at `address` in the hole.
pub(crate) fn map_xen_page(space: u32, index: usize, address: usize) -> Result<()> {
    let (idx, gpfn) = (index as u64, (address / PAGE_SIZE) as u64);
    let mut map = sys::xen_add_to_physmap { domid: DOMID_SELF, size: 0, space, idx, gpfn };
    // SAFETY: this is the command's structure, and the page replaces no memory.
    unsafe { XEN.op(sys::__HYPERVISOR_memory_op, sys::XENMEM_add_to_physmap, &mut map) }.map(drop)
}

/// nanOS does this at boot. A program whose snapshot is a suspend does it again in each run.
pub fn map_shared_info() -> Result<()> {
    map_xen_page(sys::XENMAPSPACE_shared_info, 0, SHARED_INFO)
}
