//! Whole pages in this program's address space.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use xen_abi::PAGE_SIZE;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
pub struct Mapping {
    pub start: *mut u8,
    pub size: usize,
    pub permanent: bool,
}

// SAFETY: a mapping belongs to the process and not to a thread. Its users synchronise access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed pages that are present and writable from the start. They stay in their frames: the
    /// kernel has neither swap nor compaction, and the program does not fork.
    pub fn resident(pages: usize) -> io::Result<Self> {
        Self::anonymous(pages, MapFlags::PRIVATE | MapFlags::POPULATE)
    }

    /// Zeroed pages that take memory once they are written.
    pub fn on_demand(pages: usize) -> io::Result<Self> {
        Self::anonymous(pages, MapFlags::PRIVATE)
    }

    fn anonymous(pages: usize, flags: MapFlags) -> io::Result<Self> {
        let size = pages * PAGE_SIZE;
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap_anonymous(null_mut(), size, READ_WRITE, flags) }?;
        Ok(Self { start: start.cast(), size, permanent: false })
    }

    pub fn of_device(device: &File, offset: u64, pages: usize) -> io::Result<Self> {
        let size = pages * PAGE_SIZE;
        // SAFETY: the kernel picks an address that is not in use.
        let start =
            unsafe { mmap(null_mut(), size, READ_WRITE, MapFlags::SHARED, device, offset) }?;
        Ok(Self { start: start.cast(), size, permanent: false })
    }

    /// The file's own pages, present and read-only.
    pub fn of_file(file: &File, pages: usize) -> io::Result<Self> {
        let (size, flags) = (pages * PAGE_SIZE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap(null_mut(), size, ProtFlags::READ, flags, file, 0) }?;
        Ok(Self { start: start.cast(), size, permanent: false })
    }

    /// The guest frame number of each page.
    pub fn frames(&self) -> Result<Vec<u64>> {
        const PRESENT: u64 = 1 << 63;
        const FRAME: u64 = (1 << 55) - 1;
        let mut entries = vec![0u64; self.size / PAGE_SIZE];
        let position = self.start.addr() / PAGE_SIZE * size_of::<u64>();
        File::open("/proc/self/pagemap")?
            .read_exact_at(zerocopy::IntoBytes::as_mut_bytes(&mut entries[..]), position as u64)?;
        ensure!(entries.iter().all(|entry| entry & PRESENT != 0), "the VM is out of memory");
        Ok(entries.iter().map(|entry| entry & FRAME).collect())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.permanent {
            // SAFETY: the range is ours, and whatever borrowed from it has ended.
            let _ = unsafe { munmap(self.start.cast(), self.size) };
        }
    }
}
