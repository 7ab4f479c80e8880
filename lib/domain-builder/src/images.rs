//! The files that a domain is loaded from. Their bytes and sizes may be a tenant's.

use core::ops::Range;

use tainted::Tainted;
use xen_abi::DomId;

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Kernel,
    Module,
    /// Only beside a first.
    SecondModule,
}

/// Where a kernel and its modules come from. No call reaches past the end of one.
pub trait Images {
    fn size(&self, part: Part) -> u64;
    /// Fills `to`, which has at most 8 KiB.
    fn read_kernel<'a>(
        &mut self,
        offset: u64,
        to: &'a mut [u8],
    ) -> Result<Tainted<&'a [u8]>, Error>;
    /// Copies the bytes in `range` to `address` in the domain.
    fn copy_in(
        &mut self,
        part: Part,
        range: Range<u64>,
        domid: DomId,
        address: u64,
    ) -> Result<(), Error>;
}
