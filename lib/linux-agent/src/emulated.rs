//! The HVM guest that a QemuVM serves: its memory, and the device model's hypercall.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tainted::Tainted;
use xen_abi::{DomId, PAGE_SIZE, sys};

use crate::memory::Mapping;
use crate::{Privcmd, SharedPages, device};

const MMAP_BATCH: u64 = device::request(b'P', 4, 32);
const DM_OP: u64 = device::request(b'P', 5, 16);

pub struct EmulatedGuest {
    pub(crate) privcmd: File,
    pub(crate) id: DomId,
}

fn frames(address: u64, length: usize) -> Range<u64> {
    let first = address / PAGE_SIZE as u64;
    first..first + (address as usize % PAGE_SIZE + length).div_ceil(PAGE_SIZE) as u64
}

impl EmulatedGuest {
    /// Fails unless Xen lets this VM act on the guest, which it then does for good.
    pub fn open(id: DomId) -> Result<Self> {
        let guest = Self { privcmd: device::open("/dev/xen/privcmd")?, id };
        guest.mark_written(0..1).map(|()| guest)
    }

    /// Gives the guest new memory there, within its limit.
    pub fn populate(&self, address: u64, length: usize) -> Result<()> {
        let mut frames = Vec::from_iter(frames(address, length));
        let done = Privcmd::open()?.populate_with(self.id, &mut frames, 0, 0)?;
        ensure!(done == frames.len(), "the guest's memory is at its limit");
        Ok(())
    }

    pub fn read<'a>(&self, address: u64, buffer: &'a mut [u8]) -> Result<Tainted<&'a [u8]>> {
        Ok(self.map(address, buffer.len())?.read_into(address as usize % PAGE_SIZE, buffer))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.map(address, bytes.len())?.write(address as usize % PAGE_SIZE, bytes);
        self.mark_written(frames(address, bytes.len()))
    }

    /// Xen does not see a write through a mapping, so a migration would leave it behind.
    fn mark_written(&self, frames: Range<u64>) -> Result<()> {
        // struct xen_dm_op_modified_memory_extent: a count, and the first frame.
        let extent = [frames.end - frames.start, frames.start];
        let one = sys::xen_dm_op_modified_memory { nr_extents: 1, opaque: 0 };
        self.dm_op_with(sys::XEN_DMOP_modified_memory, one, &extent).map(drop)
    }

    /// Maps the guest's pages that hold `length` bytes from `address` on.
    pub(crate) fn map(&self, address: u64, length: usize) -> Result<SharedPages> {
        let frames = Vec::from_iter(frames(address, length));
        let count = frames.len();
        let (mapping, mut errors) = (Mapping::of_device(&self.privcmd, 0, count)?, vec![0; count]);
        // struct privcmd_mmapbatch_v2: count, domain, address, and where frames and errors are.
        let mut batch = [
            count as u64 | u64::from(self.id) << 32,
            mapping.start as u64,
            frames.as_ptr() as u64,
            errors.as_mut_ptr() as u64,
        ];
        // SAFETY: the mapping and both arrays have `count` entries, and nothing else refers to them.
        unsafe { device::ioctl(&self.privcmd, MMAP_BATCH, &mut batch) }?;
        ensure!(errors.iter().all(|error: &i32| *error == 0), "the guest has no memory there");
        Ok(SharedPages { mapping })
    }

    /// Returns the argument as Xen has left it. `T` is what `op` takes, and holds no address.
    pub(crate) fn dm_op<T>(&self, op: u32, argument: T) -> Result<T> {
        self.dm_op_with(op, argument, &[])
    }

    /// Xen only reads `list`.
    fn dm_op_with<T>(&self, op: u32, argument: T, list: &[u64]) -> Result<T> {
        #[repr(C)]
        struct Operation<T>([u32; 2], T);
        let mut operation = Operation([op, 0], argument);
        let buffers = [
            [&raw mut operation as u64, size_of_val(&operation) as u64],
            [list.as_ptr() as u64, size_of_val(list) as u64],
        ];
        // struct privcmd_dm_op: the domain, the number of buffers, and where those are listed.
        let count = if list.is_empty() { 1 } else { 2 };
        let mut request = [u64::from(self.id) | count << 16, buffers.as_ptr() as u64];
        // SAFETY: the buffers are `operation` and `list`, with their sizes.
        unsafe { device::ioctl(&self.privcmd, DM_OP, &mut request) }
            .with_context(|| format!("Xen refuses the device model's operation {op}"))?;
        Ok(operation.1)
    }
}
