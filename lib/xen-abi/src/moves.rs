//! The operations of `xoar.h` that capture, save and restore a domain.

use core::ops::Range;

use crate::{DomId, Errno, Hypercall, PAGE_SIZE, Result, Xen, sys};

impl<H: Hypercall> Xen<H> {
    pub fn keep_keys(&self, toolstack: DomId, keys: &[u8]) -> Result<()> {
        let (size, buffer) =
            (keys.len().try_into().map_err(|_| Errno::E2BIG)?, keys.as_ptr() as u64);
        self.tell(sys::XOAR_keep_keys, sys::xen_xoar_keys { toolstack, pad: 0, size, buffer })
    }

    pub fn read_keys<'a>(&self, to: &'a mut [u8; sys::XOAR_KEYS_MAX as usize]) -> Result<&'a [u8]> {
        let (size, buffer) = (sys::XOAR_KEYS_MAX, to.as_mut_ptr() as u64);
        let mut read = sys::xen_xoar_keys { size, buffer, ..Default::default() };
        Ok(&to[..self.xoar(sys::XOAR_read_keys, &mut read)?])
    }

    pub fn load_mover(&self, mover: DomId) -> Result<()> {
        self.act_on(sys::XOAR_load_mover, mover)
    }

    pub fn attach(&self, domid: DomId, mover: DomId) -> Result<()> {
        self.tell(sys::XOAR_attach, sys::xen_xoar_pair { domid, mover })
    }

    pub fn hand_over(&self, domid: DomId, mover: DomId) -> Result<()> {
        self.tell(sys::XOAR_hand_over, sys::xen_xoar_pair { domid, mover })
    }

    pub fn note_move(&self, note: sys::xen_xoar_note_move) -> Result<()> {
        self.tell(sys::XOAR_note_move, note)
    }

    /// Returns the next run of frames, which may be empty, or `None` above the last.
    pub fn find_memory(&self, domid: DomId, first: u64) -> Result<Option<Range<u64>>> {
        match self
            .ask(sys::XOAR_find_memory, sys::xen_xoar_run { domid, first, ..Default::default() })
        {
            Err(Errno::ENOENT) => Ok(None),
            found => found.map(|run| Some(run.first..run.first + run.count)),
        }
    }

    /// Flags the `frames` that it leaves out, and returns the pages of the others.
    pub fn copy_out<'a>(
        &self,
        domid: DomId,
        frames: &mut [u64],
        to: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let buffer =
            to.get_mut(..frames.len() * PAGE_SIZE).ok_or(Errno::E2BIG)?.as_mut_ptr() as u64;
        let count = frames.len().try_into().map_err(|_| Errno::E2BIG)?;
        let frames = frames.as_mut_ptr() as u64;
        let mut copy = sys::xen_xoar_copy_out { domid, pad: 0, count, frames, buffer };
        Ok(&to[..self.xoar(sys::XOAR_copy_out, &mut copy)? * PAGE_SIZE])
    }

    pub fn dirty_log(&self, domid: DomId, bitmap: &mut [u64]) -> Result<()> {
        let (frames, bitmap) = (bitmap.len() as u64 * 64, bitmap.as_mut_ptr() as u64);
        self.tell(
            sys::XOAR_dirty_log,
            sys::xen_xoar_dirty_log { domid, pad: [0; 3], frames, bitmap },
        )
    }

    /// Returns the size of one of the `XOAR_RECORD_*`. With no buffer, it may say a little more.
    pub fn get_state(&self, domid: DomId, record: u32, to: Option<&mut [u8]>) -> Result<usize> {
        let (size, buffer) = to.map_or((0, 0), |to| (to.len() as u32, to.as_mut_ptr() as u64));
        let mut get =
            sys::xen_xoar_state { domid, record: record as u16, size, buffer, lacking: [0; _] };
        self.xoar(sys::XOAR_get_state, &mut get)
    }

    /// After `EXDEV`, `lacking` names what this host's CPUs lack.
    pub fn set_state(
        &self,
        (domid, record): (DomId, u32),
        bytes: &[u8],
        lacking: &mut [i8; sys::XOAR_TAG_SIZE as usize],
    ) -> Result<()> {
        let (size, buffer) = (bytes.len() as u32, bytes.as_ptr() as u64);
        let mut set =
            sys::xen_xoar_state { domid, record: record as u16, size, buffer, lacking: [0; _] };
        self.xoar(sys::XOAR_set_state, &mut set).map(drop).inspect_err(|_| *lacking = set.lacking)
    }

    pub fn resume(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_resume, domid)
    }

    pub fn stop(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_stop, domid)
    }
}
