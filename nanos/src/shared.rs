//! Memory that another domain may write at any moment. Each read makes one private copy.

use core::sync::atomic::{AtomicU32, Ordering};

use tainted::Tainted;
use xen_abi::{PAGE_SIZE, Result, sys};

use crate::hypercall::XEN;
use crate::memory;

/// A view of shared memory. Offsets are the program's own: one that is out of range panics.
#[derive(Clone, Copy)]
pub struct Shared<'a>(&'a [AtomicU32]);

impl Shared<'static> {
    /// Zeroed pages to grant. A program that takes a snapshot uses [`Self::ring`] instead.
    pub fn allocate(pages: usize) -> Result<Self> {
        let memory = memory::allocate(pages)?;
        // SAFETY: the pages are ours for good, and this is the only reference to them.
        Ok(unsafe { Self::at(memory.as_mut_ptr() as usize, pages) })
    }

    /// Zeroed pages to grant, which a rollback leaves as they are. Only before the snapshot.
    pub fn ring(pages: usize) -> Result<Self> {
        Self::exempt(pages, sys::XOAR_EXEMPT_ring)
    }

    pub(crate) fn exempt(pages: usize, kind: u32) -> Result<Self> {
        let shared = Self::allocate(pages)?;
        // SAFETY: whatever is read from these pages is tainted.
        unsafe { XEN.exempt(shared.as_ptr(), pages as u32, kind) }.map(|()| shared)
    }
}

impl<'a> Shared<'a> {
    /// Treats any words as shared, for tests on the host.
    pub const fn new(words: &'a [AtomicU32]) -> Self {
        Self(words)
    }

    /// # Safety
    /// The pages stay mapped during `'a`, and no reference but a `Shared` points into them.
    pub(crate) unsafe fn at(address: usize, pages: usize) -> Self {
        // SAFETY: the caller's promise; atomics tolerate the peer's writes.
        Self(unsafe { core::slice::from_raw_parts(address as *const _, pages * PAGE_SIZE / 4) })
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        size_of_val(self.0)
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }

    /// The memory as words, for ring code that is shared with other systems.
    pub fn words(&self) -> &'a [AtomicU32] {
        self.0
    }

    /// The `size` bytes at `offset`; both are multiples of 4.
    pub fn part(&self, offset: usize, size: usize) -> Self {
        assert!((offset | size).is_multiple_of(4));
        Self(&self.0[offset / 4..][..size / 4])
    }

    /// Reads an aligned word. Later reads see all that the peer wrote before it.
    pub fn load(&self, offset: usize) -> Tainted<u32> {
        Tainted::new(self.part(offset, 4).0[0].load(Ordering::SeqCst))
    }

    /// Writes an aligned word, after all earlier accesses and before all later ones.
    pub fn store(&self, offset: usize, value: u32) {
        self.part(offset, 4).0[0].store(value, Ordering::SeqCst);
    }

    fn bytes(&self, offset: usize, size: usize) -> *mut u8 {
        assert!(offset <= self.size() && size <= self.size() - offset);
        self.as_ptr().cast_mut().wrapping_add(offset)
    }

    /// Fills `to` from `offset`.
    pub fn read<'b>(&self, offset: usize, to: &'b mut [u8]) -> Tainted<&'b [u8]> {
        // SAFETY: `bytes` has checked the range.
        unsafe { copy(self.bytes(offset, to.len()), to.as_mut_ptr(), to.len()) };
        Tainted::new(to)
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: `bytes` has checked the range, which is writable through atomics.
        unsafe { copy(from.as_ptr(), self.bytes(offset, from.len()), from.len()) }
    }

    pub fn zero(&self) {
        self.0.iter().for_each(|word| word.store(0, Ordering::Relaxed));
    }

    /// Has Xen copy the first `size` bytes into a domain that is being built.
    pub fn copy_in(&self, size: usize, domid: xen_abi::DomId, address: u64) -> Result<()> {
        // SAFETY: `bytes` has checked the range, so nothing private is disclosed.
        unsafe { XEN.copy_in_raw(domid, address, self.bytes(0, size), size) }
    }
}

/// In assembly, because the compiler may otherwise read the source again in place of the copy.
///
/// # Safety
/// `size` bytes are readable at `from` and writable at `to`.
unsafe fn copy(from: *const u8, to: *mut u8, size: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        core::arch::asm!("rep movsq", "mov rcx, {rest}", "rep movsb", rest = in(reg) size % 8,
            inout("rsi") from => _, inout("rdi") to => _, inout("rcx") size / 8 => _,
            options(nostack, preserves_flags));
    }
}
