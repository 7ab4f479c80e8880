//! Hypercalls from a program, through Linux's privcmd. FLASK decides which ones succeed.
//!
//! Xen follows this program's page tables and cannot fault a page in. The kernel has no swap, so
//! it is enough that the program has written to a buffer once, as the wrappers in `xen_abi` do.
#![allow(unsafe_code)]

use std::fs::File;

use anyhow::Result;
use xen_abi::{Hypercall, Xen};

use crate::device;

/// `struct privcmd_hypercall`: the number and five arguments.
type Request = [usize; 6];
const HYPERCALL: u64 = device::request(b'P', 0, size_of::<Request>());

#[derive(Debug)]
pub struct Privcmd(File);

impl Privcmd {
    pub fn open() -> Result<Xen<Self>> {
        Ok(Xen(Self(device::open("/dev/xen/privcmd")?)))
    }
}

impl Hypercall for Privcmd {
    unsafe fn hypercall(&self, number: u32, [first, second, third]: [usize; 3]) -> isize {
        let mut request: Request = [number as usize, first, second, third, 0, 0];
        // SAFETY: the request has privcmd's layout, and the caller vouches for its addresses.
        match unsafe { device::ioctl(&self.0, HYPERCALL, &mut request) } {
            Ok(result) => result as isize,
            Err(error) => -(error.raw_os_error().unwrap_or(libc::EIO) as isize),
        }
    }
}
