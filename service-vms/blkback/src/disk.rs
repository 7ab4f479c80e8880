//! A controller's disk, opened with `O_DIRECT`: what a write has returned from is in the drive,
//! and nothing of it is in this VM's memory for a rollback to lose. Trusts the kernel.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use linux_agent::PAGE_SIZE;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, ioctl_blksszget};
use volumes::{Medium, Operation};

use crate::queue::Queue;

#[derive(Clone)]
pub struct Disk {
    file: Arc<File>,
    /// All disks share one.
    queue: Arc<Mutex<Queue>>,
    sector_size: u64,
}

impl Disk {
    pub fn open(path: &Path, queue: &Arc<Mutex<Queue>>) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path)?;
        Ok(Self {
            sector_size: ioctl_blksszget(&file)?.into(),
            file: file.into(),
            queue: queue.clone(),
        })
    }
}

fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().align_offset(PAGE_SIZE) == 0
}

/// Calls `io` with `length` bytes that are aligned as `O_DIRECT` needs.
fn aligned(length: usize, io: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; length + PAGE_SIZE];
    let start = buffer.as_ptr().align_offset(PAGE_SIZE);
    io(&mut buffer[start..][..length])
}

impl Medium for Disk {
    fn bytes(&mut self) -> io::Result<u64> {
        (&*self.file).seek(SeekFrom::End(0))
    }

    fn sector_size(&self) -> u64 {
        self.sector_size
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if is_aligned(buffer) {
            return self.file.read_exact_at(buffer, offset);
        }
        aligned(buffer.len(), |bounce| {
            self.file.read_exact_at(bounce, offset).map(|()| buffer.copy_from_slice(bounce))
        })
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if is_aligned(bytes) {
            return self.file.write_all_at(bytes, offset);
        }
        aligned(bytes.len(), |bounce| {
            bounce.copy_from_slice(bytes);
            self.file.write_all_at(bounce, offset)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn run(&mut self, operations: &mut [&mut Operation]) {
        self.queue.lock().run(&self.file, operations);
    }

    fn file(&self) -> Option<Arc<File>> {
        Some(self.file.clone())
    }

    /// On a block device this guarantees zeros, and lets the drive free the blocks.
    fn zero_quickly(&mut self, offset: u64, bytes: u64) -> bool {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&*self.file, flags, offset, bytes).is_ok()
    }

    fn zero(&mut self, offset: u64, bytes: u64) -> io::Result<()> {
        if self.zero_quickly(offset, bytes) {
            return Ok(());
        }
        let flags = FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&*self.file, flags, offset, bytes)?)
    }
}
