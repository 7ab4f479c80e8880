//! What the domain's builder passed in: command line, module and memory map.

use core::ops::Range;

use crate::memory::{self, MAPPED};

/// The argument of a program's first function.
#[derive(Clone)]
pub struct Boot {
    pub command_line: &'static str,
    /// The first module, or nothing.
    pub module: &'static [u8],
    /// The address of ACPI's root pointer, or 0.
    pub rsdp: usize,
    writable: [Range<usize>; 2],
}

impl Boot {
    /// The value of the command line's last `name=value`.
    pub fn option(&self, name: &str) -> Option<&'static str> {
        let value = |word: &'static str| word.strip_prefix(name)?.strip_prefix('=');
        self.command_line.split_ascii_whitespace().rev().find_map(value)
    }

    /// Memory below 4 GiB that is not the program's, such as an ACPI table.
    pub fn firmware(&self, address: usize, size: usize) -> Option<&'static [u8]> {
        let end = address.checked_add(size).filter(|end| *end <= MAPPED)?;
        let apart = |ours: &Range<usize>| end <= ours.start || ours.end <= address;
        // SAFETY: it is mapped, and the program has no way to write to it.
        (address >= xen_abi::PAGE_SIZE && self.writable.iter().all(apart))
            .then(|| unsafe { core::slice::from_raw_parts(address as *const u8, size) })
    }

    /// Reads the start info, and gives the largest stretch of unused RAM to [`memory`].
    ///
    /// # Safety
    /// `start_info` is the address that the PVH boot protocol passed, and `image` is the program.
    #[cfg_attr(not(nanos), expect(dead_code))]
    pub(crate) unsafe fn read(start_info: usize, image: Range<usize>) -> Self {
        use xen_abi::sys;
        // SAFETY: the builder put these structures and what they name in mapped memory, and
        // `free` below leaves them alone.
        let (info, command_line, module) = unsafe {
            let info = (start_info as *const sys::hvm_start_info).read_unaligned();
            let command_line = match info.cmdline_paddr {
                0 => c"",
                text => core::ffi::CStr::from_ptr(text as _),
            };
            let module = (info.nr_modules > 0).then(|| {
                let entry = (info.modlist_paddr as *const sys::hvm_modlist_entry).read_unaligned();
                core::slice::from_raw_parts(entry.paddr as *const u8, entry.size as usize)
            });
            (info, command_line.to_bytes(), module.unwrap_or_default())
        };
        let extent = |bytes: &[u8]| bytes.as_ptr() as usize..bytes.as_ptr_range().end as usize;
        let used = [0..1, image.clone(), extent(command_line), extent(module)];
        let mut free = 0..0;
        let mut offer = |address: u64, size: u64, kind: u32| {
            if kind == sys::XEN_HVM_MEMMAP_TYPE_RAM {
                let gap =
                    largest_gap(address as usize..MAPPED.min((address + size) as usize), &used);
                free = core::cmp::max_by_key(free.clone(), gap, Range::len);
            }
        };
        if info.version >= 1 {
            let map = info.memmap_paddr as *const sys::hvm_memmap_table_entry;
            for index in 0..info.memmap_entries as usize {
                // SAFETY: as above.
                let entry = unsafe { map.add(index).read_unaligned() };
                offer(entry.addr, entry.size, entry.type_);
            }
        } else {
            // Xen passes no map to the boot domain, which has to ask for its E820 table.
            let mut map = [[0_u32; 5]; 256];
            let buffer = sys::__guest_handle_void { p: map.as_mut_ptr().cast() };
            let mut query = sys::xen_memory_map { nr_entries: map.len() as u32, buffer };
            // SAFETY: the buffer has room for that many entries of 20 bytes.
            let _ = unsafe {
                crate::hypercall::XEN.op(
                    sys::__HYPERVISOR_memory_op,
                    sys::XENMEM_memory_map,
                    &mut query,
                )
            };
            let wide = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
            map.into_iter().for_each(|e| offer(wide(e[0], e[1]), wide(e[2], e[3]), e[4]));
        }
        memory::set_free(free.clone());
        let command_line = command_line.utf8_chunks().next().map_or("", |text| text.valid());
        Self { command_line, module, rsdp: info.rsdp_paddr as usize, writable: [image, free] }
    }
}

/// The longest run of whole pages in `ram` that touches nothing in `used`.
fn largest_gap(ram: Range<usize>, used: &[Range<usize>]) -> Range<usize> {
    let page = xen_abi::PAGE_SIZE;
    let starts = used.iter().map(|range| range.end).chain([ram.start]);
    let gaps = starts.filter(|start| ram.contains(start)).map(|start| {
        let later = used.iter().filter(|range| range.end > start);
        let end = later.map(|range| range.start).fold(ram.end, usize::min);
        start.next_multiple_of(page)..end / page * page
    });
    gaps.max_by_key(Range::len).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::largest_gap;

    #[test]
    fn free_memory_avoids_the_program_and_its_module() {
        let used = [0..1, 0x10_0000..0x15_0000, 0x70_0010..0x7f_0000];
        assert_eq!(largest_gap(0..0x80_0000, &used), 0x15_0000..0x70_0000);
        assert_eq!(largest_gap(0..0x20_0000, &used), 0x1000..0x10_0000);
        assert!(largest_gap(0x11_0000..0x14_0000, &used).is_empty());
    }
}
