//! Opens Linux's device files and sends them ioctls.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};

pub fn open(path: &str) -> Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    options.open(path).with_context(|| format!("cannot open {path}"))
}

/// `_IOC(_IOC_NONE, group, number, size)`, which is how Xen's drivers number their ioctls.
pub const fn request(group: u8, number: u8, size: usize) -> u64 {
    (size as u64) << 16 | (group as u64) << 8 | number as u64
}

/// # Safety
/// `argument` must be what `request` takes, and the request must touch no memory but
/// `argument` and what its fields lend.
pub unsafe fn ioctl<T: ?Sized>(file: &File, request: u64, argument: &mut T) -> io::Result<u32> {
    // SAFETY: the caller vouches for the request.
    let result =
        unsafe { libc::ioctl(file.as_raw_fd(), request, (&raw mut *argument).cast::<u8>()) };
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}
