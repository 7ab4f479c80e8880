//! The disks of a pool as one space of addresses, in which each disk has 256 TiB.
//! Trusts no address, since they come from the disks.

use crate::gpt::Gpt;
use crate::medium::Operation;
use crate::{BLOCK, Error, Medium};

/// An address is a disk's index above an offset of this many bits.
pub const OFFSET_BITS: u32 = 48;

pub struct Disks {
    pub all: Vec<Gpt>,
    /// Each disk that has been written since its last flush has a bit.
    unflushed: u64,
}

pub fn split(address: u64) -> (usize, u64) {
    ((address >> OFFSET_BITS) as usize, address % (1 << OFFSET_BITS))
}

fn outside() -> Error {
    Error::Damaged("the pool's records name a place outside its disks".into())
}

impl Disks {
    pub fn new(all: Vec<Gpt>) -> Self {
        Self { all, unflushed: 0 }
    }

    /// Returns the address of the first of `count` blocks, if a volume may have them.
    pub fn address_of(&self, block: u64, count: u64) -> Result<u64, Error> {
        let address = block.checked_mul(BLOCK).ok_or_else(outside)?;
        let (index, offset) = split(address);
        let usable = self.all.get(index).ok_or_else(outside)?.usable();
        let fits = usable.contains(&offset) && count <= (usable.end - offset) / BLOCK;
        fits.then_some(address).ok_or_else(outside)
    }

    fn at(
        &mut self,
        address: u64,
        bytes: u64,
        write: bool,
    ) -> Result<(&mut dyn Medium, u64), Error> {
        let (index, offset) = split(address);
        let disk = self.all.get_mut(index).filter(|disk| offset + bytes <= disk.bytes());
        let disk = disk.ok_or_else(outside)?;
        self.unflushed |= u64::from(write) << index;
        Ok((&mut *disk.medium, offset))
    }

    pub fn read(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let (medium, offset) = self.at(address, buffer.len() as u64, false)?;
        Ok(medium.read_at(offset, buffer)?)
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let (medium, offset) = self.at(address, bytes.len() as u64, true)?;
        Ok(medium.write_at(offset, bytes)?)
    }

    pub fn zero(&mut self, block: u64, count: u64) -> Result<(), Error> {
        let (medium, offset) = self.at(self.address_of(block, count)?, count * BLOCK, true)?;
        Ok(medium.zero(offset, count * BLOCK)?)
    }

    /// Zeroes blocks if the drive has a command for that, and says whether it has.
    pub fn zero_quickly(&mut self, block: u64, count: u64) -> Result<bool, Error> {
        let (medium, offset) = self.at(self.address_of(block, count)?, count * BLOCK, true)?;
        Ok(medium.zero_quickly(offset, count * BLOCK))
    }

    /// Carries out operations in any order, and marks those that succeed. Their offsets are
    /// addresses, and they need not be whole sectors.
    pub fn run(&mut self, operations: &mut [Operation]) {
        let mut rest = Vec::from_iter(operations);
        for (index, disk) in self.all.iter_mut().enumerate() {
            let (sector, bytes) = (disk.medium.sector_size(), disk.bytes());
            let (mut whole, mut partial) = (Vec::with_capacity(rest.len()), Vec::new());
            for operation in rest.extract_if(.., |operation| split(operation.offset).0 == index) {
                operation.offset = split(operation.offset).1;
                self.unflushed |= u64::from(operation.write) << index;
                let length = operation.data.len() as u64;
                if operation.offset + length <= bytes {
                    let is_whole = (operation.offset | length).is_multiple_of(sector);
                    if is_whole { &mut whole } else { &mut partial }.push(operation);
                }
            }
            disk.medium.run(&mut whole);
            // Two of these may share one of the disk's sectors, so each has the disk to itself.
            for Operation { write, offset, data, succeeded } in partial {
                let result = match write {
                    true => disk.medium.write_part(*offset, data),
                    false => disk.medium.read_part(*offset, data),
                };
                *succeeded = result.is_ok();
            }
        }
    }

    /// Flushes the disks that have been written.
    pub fn flush(&mut self) -> Result<(), Error> {
        while self.unflushed != 0 {
            self.all[self.unflushed.trailing_zeros() as usize].medium.flush()?;
            self.unflushed &= self.unflushed - 1;
        }
        Ok(())
    }
}
