//! The ring through which many reads and writes reach the disk at once: Linux's io_uring.
//! Trusts the kernel.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use io_uring::{IoUring, opcode, types::Fd};
use volumes::Operation;

use crate::batch::MAX_REQUESTS;

/// A request may lie in several places of a disk.
const DEPTH: usize = 2 * MAX_REQUESTS;

/// All disks share one.
#[derive(Clone)]
pub struct Queue(Rc<RefCell<IoUring>>);

impl Queue {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Rc::new(IoUring::new(DEPTH as u32)?.into())))
    }

    /// Carries out `operations` in any order, and marks those that succeed.
    pub fn run(&self, file: &File, operations: &mut [&mut Operation]) {
        let (ring, file) = (&mut *self.0.borrow_mut(), Fd(file.as_raw_fd()));
        for operations in operations.chunks_mut(DEPTH) {
            for (index, Operation { write, offset, data, .. }) in (0..).zip(&mut *operations) {
                let (start, length) = (data.as_mut_ptr(), data.len() as u32);
                let entry = if *write {
                    opcode::Write::new(file, start, length).offset(*offset).build()
                } else {
                    opcode::Read::new(file, start, length).offset(*offset).build()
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
