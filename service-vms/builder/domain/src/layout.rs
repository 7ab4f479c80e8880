//! Where everything lies in a new domain's physical memory.
//!
//! ```text
//! 0 | kernel | start info | module | ... | ACPI | store | console | hole | RAM from 4 GiB
//! ```
//!
//! The last three pages of low memory depend only on the domain's size, so an upgraded service VM
//! finds its rings where the old image had them. The hole has room for devices' BARs.

use core::ops::Range;

use xen_abi::sys;

use crate::{Error, MAX_COMMAND_LINE, MAX_MEMORY_MIB, MIB, PAGE, Writer};

const HOLE: Range<u64> = 3 << 30..4 << 30;
const SPECIAL: u64 = 3 * PAGE;
/// Within the start info's page.
const MODULE_LIST: u64 = 64;
const MEMORY_MAP: u64 = 128;
const COMMAND_LINE: u64 = 2048;

#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    /// Low and high memory. The second may be empty.
    pub ram: [Range<u64>; 2],
    pub start_info: u64,
    pub module: Range<u64>,
    pub acpi: u64,
    pub store: u64,
    pub console: u64,
}

impl Layout {
    /// `kernel_end` is that of a checked [`crate::Kernel`].
    pub fn new(memory_mib: u32, kernel_end: u64, module_size: u64) -> Result<Self, Error> {
        if memory_mib > MAX_MEMORY_MIB {
            return Err(Error::TooMuchMemory);
        }
        let start_info = kernel_end.next_multiple_of(PAGE);
        let module = start_info + PAGE..(start_info + PAGE).saturating_add(module_size);
        if module.end > HOLE.start - SPECIAL {
            return Err(Error::ModuleTooLarge);
        }
        // Linux treats the first mebibyte as a PC's, so the special pages stay out of it.
        let needed = (module.end + SPECIAL).div_ceil(MIB).max(2) as u32;
        if memory_mib < needed {
            return Err(Error::TooLittleMemory(needed));
        }
        let size = u64::from(memory_mib) * MIB;
        let low = size.min(HOLE.start);
        let ram = [0..low, HOLE.end..HOLE.end + size - low];
        let (acpi, store, console) = (low - SPECIAL, low - 2 * PAGE, low - PAGE);
        Ok(Self { ram, start_info, module, acpi, store, console })
    }

    /// The page at `start_info`: `hvm_start_info` and all that it points to.
    pub fn start_info_page(&self, command_line: &[u8]) -> Result<[u8; PAGE as usize], Error> {
        if command_line.len() > MAX_COMMAND_LINE || command_line.contains(&0) {
            return Err(Error::CommandLine);
        }
        let mut page = [0; PAGE as usize];
        let regions = [
            (0..self.acpi, sys::XEN_HVM_MEMMAP_TYPE_RAM),
            (self.acpi..self.store, sys::XEN_HVM_MEMMAP_TYPE_ACPI),
            (self.store..self.ram[0].end, sys::XEN_HVM_MEMMAP_TYPE_RESERVED),
            (self.ram[1].clone(), sys::XEN_HVM_MEMMAP_TYPE_RAM),
        ];
        let regions = regions.iter().filter(|(range, _)| !range.is_empty());
        let mut map = Writer(&mut page[MEMORY_MAP as usize..]);
        for (range, kind) in regions.clone() {
            map.u64(range.start).u64(range.end - range.start).u32(*kind).u32(0);
        }
        let (version, flags, modules) = (1, 0, u32::from(!self.module.is_empty()));
        let mut info = Writer(&mut page);
        info.u32(sys::XEN_HVM_START_MAGIC_VALUE).u32(version).u32(flags).u32(modules);
        info.u64(u64::from(modules) * (self.start_info + MODULE_LIST));
        info.u64(self.start_info + COMMAND_LINE).u64(self.acpi);
        info.u64(self.start_info + MEMORY_MAP).u32(regions.count() as u32);
        let module_size = self.module.end - self.module.start;
        Writer(&mut page[MODULE_LIST as usize..]).u64(self.module.start).u64(module_size);
        Writer(&mut page[COMMAND_LINE as usize..]).bytes(command_line);
        Ok(page)
    }
}
