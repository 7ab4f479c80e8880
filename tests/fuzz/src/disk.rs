//! A small disk in memory, for the targets that open a pool.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use volumes::Medium;

pub const SECTOR: usize = 512;
pub const MIB: u64 = 1 << 20;
pub const DISK: u64 = 8 * MIB;

/// These are the sectors that are not zero, by their numbers.
pub type Sectors = BTreeMap<u64, [u8; SECTOR]>;

#[derive(Clone, Default)]
pub struct Disk(pub Rc<RefCell<Sectors>>);

impl Disk {
    pub fn holding(sectors: Sectors) -> Self {
        Self(Rc::new(sectors.into()))
    }
}

impl Medium for Disk {
    fn bytes(&mut self) -> io::Result<u64> {
        Ok(DISK)
    }

    fn sector_size(&self) -> u64 {
        SECTOR as u64
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        assert!(offset + buffer.len() as u64 <= DISK);
        buffer.fill(0);
        let first = offset / SECTOR as u64;
        for (number, sector) in self.0.borrow().range(first..first + (buffer.len() / SECTOR) as u64)
        {
            buffer[(number - first) as usize * SECTOR..][..SECTOR].copy_from_slice(sector);
        }
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.zero(offset, bytes.len() as u64)?;
        let sectors = (offset / SECTOR as u64..).zip(bytes.as_chunks().0.iter().copied());
        self.0.borrow_mut().extend(sectors.filter(|(_, sector)| *sector != [0; SECTOR]));
        Ok(())
    }

    fn zero(&mut self, offset: u64, bytes: u64) -> io::Result<()> {
        assert!(offset + bytes <= DISK);
        let numbers = offset / SECTOR as u64..(offset + bytes) / SECTOR as u64;
        self.0.borrow_mut().extract_if(numbers, |_, _| true).for_each(drop);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
