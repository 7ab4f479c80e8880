//! The ring through which many reads and writes reach the disk at once: Linux's io_uring.
//! Trusts the kernel.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types::Fd};
use linux_agent::CopyBuffer;
use volumes::Operation;

/// A batch has half as many requests, but each may lie in several places of a disk.
pub const DEPTH: usize = 256;

pub struct Queue {
    ring: IoUring,
    /// The kernel has pinned these addresses once and for all, and does not for each operation.
    pinned: Range<usize>,
}

impl Queue {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().setup_coop_taskrun().build(DEPTH as u32)?;
        Ok(Self { ring, pinned: 0..0 })
    }

    /// Makes a queue whose operations are cheaper if their data lies in `buffer`. It must not be
    /// used once that is gone.
    pub fn for_buffer(buffer: &mut CopyBuffer) -> io::Result<Self> {
        let Self { ring, .. } = Self::new()?;
        let whole = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: the kernel holds the pages, and touches only those that an operation names.
        unsafe { ring.submitter().register_buffers(&[whole]) }?;
        let start = whole.iov_base.addr();
        Ok(Self { ring, pinned: start..start + whole.iov_len })
    }

    /// Carries out `operations` in any order, and marks those that succeed.
    pub fn run(&mut self, file: &File, operations: &mut [&mut Operation]) {
        let (ring, file) = (&mut self.ring, Fd(file.as_raw_fd()));
        for operations in operations.chunks_mut(DEPTH) {
            for (index, Operation { write, offset, data, .. }) in (0..).zip(&mut *operations) {
                let (start, length, at) = (data.as_mut_ptr(), data.len() as u32, *offset);
                let entry = match (*write, self.pinned.contains(&start.addr())) {
                    (true, true) => {
                        opcode::WriteFixed::new(file, start, length, 0).offset(at).build()
                    }
                    (false, true) => {
                        opcode::ReadFixed::new(file, start, length, 0).offset(at).build()
                    }
                    (true, false) => opcode::Write::new(file, start, length).offset(at).build(),
                    (false, false) => opcode::Read::new(file, start, length).offset(at).build(),
                };
                // SAFETY: the data stays borrowed until the last operation has completed. A panic
                // ends the process without unwinding.
                unsafe { ring.submission().push(&entry.user_data(index)) }.expect("it was empty");
            }
            let mut pending = operations.len();
            while pending > 0 {
                if let Err(error) = ring.submit_and_wait(pending) {
                    assert_eq!(
                        error.kind(),
                        io::ErrorKind::Interrupted,
                        "io_uring failed: {error}"
                    );
                }
                for completion in ring.completion() {
                    let operation = &mut operations[completion.user_data() as usize];
                    operation.succeeded = completion.result() == operation.data.len() as i32;
                    pending -= 1;
                }
            }
        }
    }
}
