//! Where everything lies in a new domain's physical memory.
//! Trusts no size but the kernel's, which has been checked.
//!
//! ```text
//! PVH: 0 | kernel | start info | modules | ... | ACPI | store | console | hole | RAM from 4 GiB
//! HVM: 0 | VGA | kernel | start info | modules | ... | hole, with store and console | RAM
//! ```
//!
//! A PVH domain's last three pages of low memory depend only on its size, so an upgraded service
//! VM finds its rings where the old image had them. The hole has room for devices' BARs.

use core::ops::Range;

use xen_abi::sys;

use crate::error::Error;
use crate::fields::Writer;
use crate::platform::{MAX_COMMAND_LINE, MAX_MEMORY_MIB, MIB, PAGE, Platform};

pub const HOLE: Range<u64> = 3 << 30..4 << 30;
/// Of an HVM guest's memory, what QEMU adds later: video memory, ROMs and ACPI tables.
pub const EMULATED_MIB: u32 = 17;
const SPECIAL: u64 = 3 * PAGE;
const VGA: Range<u64> = 0xa_0000..0xc_0000;
/// In the range that hvmloader reserves.
pub const HVM_RINGS: u64 = 0xfeff_c000;
/// Within the start info's page.
const MODULE_LIST: u64 = 64;
const MEMORY_MAP: u64 = 128;
const LOADER_LINE: u64 = 1024;
const COMMAND_LINE: u64 = 2048;

#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub platform: Platform,
    /// Where its RAM ends, below the hole and above it.
    pub low_end: u64,
    pub high_end: u64,
    pub start_info: u64,
    pub modules: [Range<u64>; 2],
    /// A PVH domain's tables. An HVM guest's firmware makes its own.
    pub acpi: u64,
    pub store: u64,
    pub console: u64,
}

impl Layout {
    /// `kernel_end` is that of a checked [`crate::elf::Kernel`].
    pub fn new(
        platform: Platform,
        memory_mib: u32,
        kernel_end: u64,
        module_sizes: [u64; 2],
    ) -> Result<Self, Error> {
        if memory_mib > MAX_MEMORY_MIB {
            return Err(Error::TooMuchMemory);
        }
        let start_info = kernel_end.next_multiple_of(PAGE);
        let mut end = start_info + PAGE;
        let modules = module_sizes.map(|size| {
            let start = end.next_multiple_of(PAGE);
            end = start.saturating_add(size).min(HOLE.end);
            start..end
        });
        if end > HOLE.start - SPECIAL {
            return Err(Error::ModuleTooLarge);
        }
        let emulated = if platform == Platform::Hvm { EMULATED_MIB } else { 0 };
        // Linux treats the first mebibyte as a PC's, so the special pages stay out of it.
        let needed = (end + SPECIAL).div_ceil(MIB).max(2) as u32 + emulated;
        if memory_mib < needed {
            return Err(Error::TooLittleMemory(needed));
        }
        let size = u64::from(memory_mib - emulated) * MIB;
        let low_end = size.min(HOLE.start);
        let (acpi, store) = match platform {
            Platform::Hvm => (0, HVM_RINGS),
            _ => (low_end - SPECIAL, low_end - 2 * PAGE),
        };
        let (high_end, console) = (HOLE.end + size - low_end, store + PAGE);
        Ok(Self { platform, low_end, high_end, start_info, modules, acpi, store, console })
    }

    /// What must be populated. Some ranges may be empty.
    pub fn memory(&self) -> [Range<u64>; 5] {
        let (high, first) = (HOLE.end..self.high_end, 2 * MIB);
        match self.platform {
            Platform::Hvm => {
                let rings = self.store..self.console + PAGE;
                [0..VGA.start, VGA.end..first, first..self.low_end, rings, high]
            }
            _ => [0..self.low_end, high, 0..0, 0..0, 0..0],
        }
    }

    /// The memory map as E820 entries, and how many there are.
    pub fn memory_map(&self) -> ([[u8; 20]; 4], usize) {
        let [ram, acpi, reserved] = [
            sys::XEN_HVM_MEMMAP_TYPE_RAM,
            sys::XEN_HVM_MEMMAP_TYPE_ACPI,
            sys::XEN_HVM_MEMMAP_TYPE_RESERVED,
        ];
        let low = match self.platform {
            // hvmloader adds the first mebibyte and all that it reserves.
            Platform::Hvm => [(MIB..self.low_end, ram), (0..0, ram), (0..0, ram)],
            _ => [
                (0..self.acpi, ram),
                (self.acpi..self.store, acpi),
                (self.store..self.low_end, reserved),
            ],
        };
        let (mut entries, mut count) = ([[0; _]; _], 0);
        for (range, kind) in low.into_iter().chain([(HOLE.end..self.high_end, ram)]) {
            if !range.is_empty() {
                Writer(&mut entries[count]).u64(range.start).u64(range.end - range.start).u32(kind);
                count += 1;
            }
        }
        (entries, count)
    }

    /// The page at `start_info`: `hvm_start_info` and all that it points to.
    pub fn start_info_page(&self, command_line: &[u8]) -> Result<[u8; PAGE as usize], Error> {
        if command_line.len() > MAX_COMMAND_LINE || command_line.contains(&0) {
            return Err(Error::CommandLine);
        }
        let (mut page, at) = ([0; PAGE as usize], |offset| self.start_info + offset);
        // The lines of the kernel and of its first module.
        let (loader_line, [kernel_line, module_line]) = match self.platform {
            Platform::Pvh => ("", [at(COMMAND_LINE), 0]),
            Platform::Shim => ("pv-shim console=pv", [at(LOADER_LINE), at(COMMAND_LINE)]),
            Platform::Hvm => ("firmware", [0, at(LOADER_LINE)]),
        };
        Writer(&mut page[LOADER_LINE as usize..]).bytes(loader_line.as_bytes());
        Writer(&mut page[COMMAND_LINE as usize..]).bytes(command_line);

        let (entries, count) = self.memory_map();
        let mut map = Writer(&mut page[MEMORY_MAP as usize..]);
        entries.iter().for_each(|entry| _ = map.bytes(entry).u32(0));
        let mut list = Writer(&mut page[MODULE_LIST as usize..]);
        for (module, line) in self.modules.iter().zip([module_line, 0]) {
            list.u64(module.start).u64(module.end - module.start).u64(line).u64(0);
        }
        let modules = self.modules.iter().take_while(|module| !module.is_empty()).count() as u32;
        let (version, flags) = (1, 0);
        let mut info = Writer(&mut page);
        info.u32(sys::XEN_HVM_START_MAGIC_VALUE).u32(version).u32(flags).u32(modules);
        info.u64(if modules == 0 { 0 } else { at(MODULE_LIST) }).u64(kernel_line).u64(self.acpi);
        info.u64(at(MEMORY_MAP)).u32(count as u32);
        Ok(page)
    }
}
