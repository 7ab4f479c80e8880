//! A disk that is only ever read. What is written to it stays in memory, so that a pool which
//! needs a repair or a conversion can be opened without changing a byte of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Result;
use std::rc::Rc;

use crate::Medium;

/// Its clones see each other's writes.
#[derive(Clone)]
pub struct Overlay<M> {
    below: M,
    /// These are the sectors that have been written, by their offsets.
    written: Rc<RefCell<BTreeMap<u64, Vec<u8>>>>,
}

impl<M> Overlay<M> {
    pub fn new(below: M) -> Self {
        Self { below, written: Rc::default() }
    }

    pub fn is_changed(&self) -> bool {
        !self.written.borrow().is_empty()
    }
}

impl<M: Medium> Medium for Overlay<M> {
    fn bytes(&mut self) -> Result<u64> {
        self.below.bytes()
    }

    fn sector_size(&self) -> u64 {
        self.below.sector_size()
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.below.read_at(offset, buffer)?;
        for (at, sector) in self.written.borrow().range(offset..offset + buffer.len() as u64) {
            buffer[(at - offset) as usize..][..sector.len()].copy_from_slice(sector);
        }
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let size = self.sector_size() as usize;
        let sectors = (offset..).step_by(size).zip(bytes.chunks(size).map(Vec::from));
        self.written.borrow_mut().extend(sectors);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
