//! A disk in memory that records its writes and flushes.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use volumes::Medium;

use crate::MIB;

pub enum Step {
    Write(u64, Vec<u8>),
    Flush,
}

/// A disk that records what is done to it.
#[derive(Clone)]
pub struct Disk {
    pub bytes: Rc<RefCell<Vec<u8>>>,
    pub steps: Rc<RefCell<Vec<Step>>>,
    pub sector: u64,
    /// The offset of a bad sector.
    pub unreadable: Option<u64>,
}

impl Disk {
    pub fn holding(bytes: Vec<u8>) -> Self {
        Self { bytes: Rc::new(bytes.into()), steps: Rc::default(), sector: 512, unreadable: None }
    }

    pub fn blank(mib: u64) -> Self {
        Self::holding(vec![0; (mib * MIB) as usize])
    }

    /// Blank at both ends, and full of an earlier user's bytes in between.
    pub fn used(mib: u64) -> Self {
        let disk = Self::blank(mib);
        disk.bytes.borrow_mut()[MIB as usize..((mib - 1) * MIB) as usize].fill(0xee);
        disk
    }

    /// Whether nothing has been written since the steps were last taken.
    pub fn is_untouched(&self) -> bool {
        self.steps.borrow().iter().all(|step| matches!(step, Step::Flush))
    }

    pub fn content(&self) -> Vec<u8> {
        self.bytes.borrow().clone()
    }
}

impl Medium for Disk {
    fn bytes(&mut self) -> io::Result<u64> {
        Ok(self.bytes.borrow().len() as u64)
    }

    fn sector_size(&self) -> u64 {
        self.sector
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        assert_eq!((offset | buffer.len() as u64) % self.sector, 0);
        if self.unreadable.is_some_and(|bad| (offset..offset + buffer.len() as u64).contains(&bad))
        {
            return Err(io::Error::other("a bad sector"));
        }
        buffer.copy_from_slice(&self.bytes.borrow()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        assert_eq!((offset | bytes.len() as u64) % self.sector, 0);
        self.bytes.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        self.steps.borrow_mut().push(Step::Write(offset, bytes.into()));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.steps.borrow_mut().push(Step::Flush);
        Ok(())
    }
}
