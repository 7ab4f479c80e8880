//! A volume that is read or written in long runs, past this VM's page cache. The cache would cost a
//! copy and some bookkeeping for each page, and would push the cached kernels out.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_setfl};
use xoar_api::stream::Buffer;

use super::catalog::{Catalog, Located};
use crate::error::Result;
use crate::own_devices::OwnDisk;

const SECTOR: u64 = 512;

pub struct DirectDisk {
    disk: OwnDisk,
    /// This is the volume's exact length. The device ends at the next whole sector.
    bytes: u64,
}

impl DirectDisk {
    pub fn attach(catalog: &Catalog, located: &Located, writable: bool) -> Result<Self> {
        let disk = catalog.attach(&located.backend, &located.volume.name, writable)?;
        fcntl_setfl(disk.file(), OFlags::DIRECT).map_err(io::Error::from)?;
        Ok(Self { disk, bytes: located.volume.bytes })
    }

    /// Returns as much of a range as the volume has. The range starts at a sector's start.
    pub fn read<'a>(&self, range: &Range<u64>, buffer: &'a mut Buffer) -> io::Result<&'a [u8]> {
        let length = range.end.min(self.bytes).saturating_sub(range.start);
        let sectors = &mut buffer[..length.next_multiple_of(SECTOR) as usize];
        self.disk.file().read_exact_at(sectors, range.start)?;
        Ok(&buffer[..length as usize])
    }

    /// Writes as much of a run as the volume has room for. BlkBack answers once it is on the disk.
    pub fn write(&self, offset: u64, run: &[u8]) -> io::Result<()> {
        let room = self.bytes.next_multiple_of(SECTOR).saturating_sub(offset);
        self.disk.file().write_all_at(&run[..room.min(run.len() as u64) as usize], offset)
    }

    /// Makes a range read as zeros, and frees its whole blocks.
    pub fn discard(&self, range: Range<u64>) -> io::Result<()> {
        linux_agent::discard(self.disk.file(), range.start..range.end.next_multiple_of(SECTOR))
    }
}
