//! A drive's volatile write cache in front of a disk file: what has not been flushed can be lost.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

/// Beyond either limit the oldest writes go to the file unasked, as in a real drive.
const MAX_BYTES: usize = 64 << 20;
const MAX_WRITES: usize = 4096;

struct Write {
    offset: u64,
    length: u64,
    /// Empty for zeros.
    data: Vec<u8>,
}

pub struct Cache {
    file: File,
    /// The oldest comes first.
    writes: VecDeque<Write>,
    bytes: usize,
}

impl Cache {
    pub fn new(file: File) -> Self {
        Self { file, writes: VecDeque::new(), bytes: 0 }
    }

    pub fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        for write in &self.writes {
            let start = offset.max(write.offset);
            let end = (offset + length).min(write.offset + write.length);
            if start < end {
                let within = |base: u64| (start - base) as usize..(end - base) as usize;
                match write.data.get(within(write.offset)) {
                    Some(data) => bytes[within(offset)].copy_from_slice(data),
                    None => bytes[within(offset)].fill(0),
                }
            }
        }
        Ok(bytes)
    }

    /// With no `data` it writes zeros.
    pub fn write(&mut self, offset: u64, length: u64, data: Vec<u8>) -> io::Result<()> {
        self.bytes += data.len();
        self.writes.push_back(Write { offset, length, data });
        while self.bytes > MAX_BYTES || self.writes.len() > MAX_WRITES {
            self.write_back()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while !self.writes.is_empty() {
            self.write_back()?;
        }
        Ok(())
    }

    pub fn lose(&mut self) {
        self.writes.clear();
        self.bytes = 0;
    }

    fn write_back(&mut self) -> io::Result<()> {
        let Some(Write { offset, length, data }) = self.writes.front() else { return Ok(()) };
        if data.is_empty() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&self.file, hole, *offset, *length)?;
        } else {
            self.file.write_all_at(data, *offset)?;
        }
        self.bytes -= data.len();
        self.writes.pop_front();
        Ok(())
    }
}
