//! Discards a part of a block device.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use crate::device;

const BLKDISCARD: u64 = device::request(0x12, 119, 0);

/// The range is in bytes, and of whole sectors.
pub fn discard(disk: &File, range: Range<u64>) -> io::Result<()> {
    let mut start_and_length = [range.start, range.end - range.start];
    // SAFETY: the request reads these two numbers, and touches no other memory.
    unsafe { device::ioctl(disk, BLKDISCARD, &mut start_and_length) }.map(drop)
}
