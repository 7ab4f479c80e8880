//! The hypercalls that a Mover makes. `xoar.h` says what they do, and what their errors mean.

use alloc::{vec, vec::Vec};
use core::ops::Range;

use mover_protocol::Error;
use xen_abi::{DomId, Errno, Hypercall, Result, Seal, Xen, sys, text};

pub trait Hypervisor {
    fn version(&self) -> Result<(u16, u16)>;
    fn note_move(&self, note: sys::xen_xoar_note_move) -> Result<()>;
    fn find_memory(&self, id: DomId, first: u64) -> Result<Option<Range<u64>>>;
    fn copy_out<'a>(&self, id: DomId, frames: &mut [u64], to: &'a mut [u8]) -> Result<&'a [u8]>;
    fn dirty_log(&self, id: DomId, bitmap: &mut [u64]) -> Result<()>;
    fn get_state(&self, id: DomId, record: u32) -> Result<Vec<u8>>;
    fn set_state(&self, id: DomId, record: u32, bytes: &[u8]) -> core::result::Result<(), Error>;
    /// Returns how many of the extents it could. `flags` are `XENMEMF_*`.
    fn populate(&self, id: DomId, frames: &mut [u64], order: u32, flags: u32) -> Result<usize>;
    fn release_frame(&self, id: DomId, frame: u64) -> Result<()>;
    fn copy_in(&self, id: DomId, address: u64, bytes: &[u8]) -> Result<()>;
    fn seal(&self, seal: Seal) -> Result<()>;
}

impl<H: Hypercall> Hypervisor for Xen<H> {
    fn version(&self) -> Result<(u16, u16)> {
        Xen::version(self)
    }

    fn note_move(&self, note: sys::xen_xoar_note_move) -> Result<()> {
        Xen::note_move(self, note)
    }

    fn find_memory(&self, id: DomId, first: u64) -> Result<Option<Range<u64>>> {
        Xen::find_memory(self, id, first)
    }

    fn copy_out<'a>(&self, id: DomId, frames: &mut [u64], to: &'a mut [u8]) -> Result<&'a [u8]> {
        Xen::copy_out(self, id, frames, to)
    }

    fn dirty_log(&self, id: DomId, bitmap: &mut [u64]) -> Result<()> {
        Xen::dirty_log(self, id, bitmap)
    }

    fn get_state(&self, id: DomId, record: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; Xen::get_state(self, id, record, None)?];
        let size = Xen::get_state(self, id, record, Some(&mut bytes))?;
        bytes.truncate(size);
        Ok(bytes)
    }

    fn set_state(&self, id: DomId, record: u32, bytes: &[u8]) -> core::result::Result<(), Error> {
        let mut lacking = [0; _];
        Xen::set_state(self, (id, record), bytes, &mut lacking).map_err(|errno| match errno {
            Errno::EXDEV => Error::CpuLacks(text::read(&lacking).into()),
            Errno::EPERM | Errno::EACCES | Errno::ESRCH | Errno::ENOMEM => errno.into(),
            _ => Error::BadState,
        })
    }

    fn populate(&self, id: DomId, frames: &mut [u64], order: u32, flags: u32) -> Result<usize> {
        self.populate_with(id, frames, order, flags)
    }

    fn release_frame(&self, id: DomId, frame: u64) -> Result<()> {
        Xen::release_frame(self, id, frame)
    }

    fn copy_in(&self, id: DomId, address: u64, bytes: &[u8]) -> Result<()> {
        Xen::copy_in(self, id, address, bytes)
    }

    fn seal(&self, seal: Seal) -> Result<()> {
        Xen::seal(self, seal)
    }
}
