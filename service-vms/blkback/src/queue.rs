//! The ring through which many reads and writes reach the disk at once: Linux's io_uring.
//! Trusts the kernel.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types::Fd};

pub struct Operation {
    pub write: bool,
    /// On the disk.
    pub offset: u64,
    /// In the buffer.
    pub range: Range<usize>,
}

pub struct Queue(IoUring);

impl Queue {
    pub fn new(depth: usize) -> io::Result<Self> {
        IoUring::new(depth as u32).map(Self)
    }

    /// Carries out `operations`, at most the queue's depth, in any order. Says which succeeded.
    pub fn run(&mut self, file: &File, buffer: &mut [u8], operations: &[Operation]) -> Vec<bool> {
        let (file, size, start) = (Fd(file.as_raw_fd()), buffer.len(), buffer.as_mut_ptr());
        assert!(operations.len() <= self.0.submission().capacity());
        assert!(operations.iter().all(|operation| operation.range.end <= size));
        for (index, Operation { write, offset, range }) in (0..).zip(operations) {
            let (data, length) = (start.wrapping_add(range.start), range.len() as u32);
            let entry = if *write {
                opcode::Write::new(file, data, length).offset(*offset).build()
            } else {
                opcode::Read::new(file, data, length).offset(*offset).build()
            };
            // SAFETY: the range lies in `buffer`, which stays borrowed until the last operation
            // has completed. A panic ends the process without unwinding.
            unsafe { self.0.submission().push(&entry.user_data(index)) }.expect("it was empty");
        }
        let mut succeeded = vec![false; operations.len()];
        let mut pending = operations.len();
        while pending > 0 {
            if let Err(error) = self.0.submit_and_wait(pending) {
                assert_eq!(error.kind(), io::ErrorKind::Interrupted, "io_uring failed: {error}");
            }
            for completion in self.0.completion() {
                let index = completion.user_data() as usize;
                succeeded[index] = completion.result() == operations[index].range.len() as i32;
                pending -= 1;
            }
        }
        succeeded
    }
}
