//! The domain of a move that Xen has recorded.

use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use age_stream::Recipient;
use mover_protocol::{Error, MoveId};
use sha2::{Digest, Sha256};
use xen_abi::{DomId, sys};

use crate::Hypervisor;

/// So many frames are read in one go. They are also those of a large page.
pub const BATCH: usize = sys::XOAR_FRAMES_MAX as usize;

pub struct Subject<H: Hypervisor> {
    pub xen: H,
    pub id: DomId,
    is_reading: Cell<bool>,
}

impl<H: Hypervisor> Subject<H> {
    /// The record has the SHA-256 of the recipients as age writes them, each on a line.
    pub fn begin(
        xen: H,
        domid: DomId,
        (purpose, id): (u32, MoveId),
        recipients: &[Recipient],
    ) -> Result<Self, Error> {
        let lines = recipients.iter().map(|recipient| alloc::format!("{recipient}\n"));
        let hash = lines.fold(Sha256::new(), Digest::chain_update).finalize().into();
        let (step, purpose) = (sys::XOAR_MOVE_begin as u8, purpose as u8);
        xen.note_move(sys::xen_xoar_note_move { domid, step, purpose, id, hash })?;
        Ok(Self { xen, id: domid, is_reading: Cell::new(true) })
    }

    /// Takes one of the later `XOAR_MOVE_*` steps.
    pub fn note(&self, step: u32, hash: [u8; 32]) -> Result<(), Error> {
        self.is_reading.set(false);
        let (domid, step) = (self.id, step as u8);
        Ok(self.xen.note_move(sys::xen_xoar_note_move {
            domid,
            step,
            hash,
            ..Default::default()
        })?)
    }

    /// Hands `found` each run of the domain's frames from `first` on. Two may touch.
    pub fn find_memory(
        &self,
        mut first: u64,
        mut found: impl FnMut(Range<u64>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while let Some(run) = self.xen.find_memory(self.id, first)? {
            first = run.end;
            if !run.is_empty() {
                found(run)?;
            }
        }
        Ok(())
    }

    pub fn state(&self, record: u32) -> Result<Vec<u8>, Error> {
        Ok(self.xen.get_state(self.id, record)?)
    }
}

/// A Toolstack that is being captured could not destroy a Mover that has failed.
impl<H: Hypervisor> Drop for Subject<H> {
    fn drop(&mut self) {
        if self.is_reading.get() {
            let _ = self.note(sys::XOAR_MOVE_release, [0; 32]);
        }
    }
}
