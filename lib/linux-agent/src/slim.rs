//! Makes the VM's snapshot small. Xen sets no memory aside for zeros or for constant pages.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::ops::Range;

use anyhow::{Context, Result};
use xen_abi::{PAGE_SIZE, Xen, sys};

use crate::hypercall::Privcmd;
use crate::memory::Mapping;

/// The kernel maps itself at this distance from its physical address.
const KERNEL_MAP: usize = 0xffff_ffff_8000_0000;
/// What the boot has used and freed besides the program's copy in the initrd, with a margin.
const FREED_BY_BOOT: usize = 12 << 20;
/// This stays free for page tables, Linux's watermarks and what a driver takes meanwhile.
const MARGIN: usize = 2 << 20;

pub fn prepare(xen: &Xen<Privcmd>) -> Result<()> {
    let file = File::open("/proc/self/exe")?;
    let program = Mapping::of_file(&file, (file.metadata()?.len() as usize).div_ceil(PAGE_SIZE))?;
    let start = program.start.addr();
    declare_constant(xen, start..start + program.size)?;

    let resources = fs::read_to_string("/proc/iomem")?;
    for name in ["Kernel code", "Kernel rodata"] {
        let range = resource(&resources, name).with_context(|| format!("no {name} in iomem"))?;
        declare_constant(xen, KERNEL_MAP + range.start..KERNEL_MAP + range.end)?;
    }

    // Linux zeroes a page as it hands it out, and begins with those that have been in use.
    let spare = spare_bytes(&fs::read_to_string("/proc/meminfo")?).context("no free memory")?;
    Mapping::resident(spare.min(program.size + FREED_BY_BOOT) / PAGE_SIZE + 1)?;
    Ok(())
}

fn declare_constant(xen: &Xen<Privcmd>, addresses: Range<usize>) -> Result<()> {
    let pages = addresses.start.div_ceil(PAGE_SIZE)..addresses.end / PAGE_SIZE;
    let most = sys::XOAR_MAX_EXEMPT_PAGES as usize;
    for first in pages.clone().step_by(most) {
        let (address, count) = ((first * PAGE_SIZE) as *const u8, most.min(pages.end - first));
        // SAFETY: constant pages are rolled back with the rest.
        unsafe { xen.exempt(address, count as u32, sys::XOAR_EXEMPT_constant) }
            .context("Xen refused the constant pages")?;
    }
    Ok(())
}

/// Finds a range in the text of `/proc/iomem`.
fn resource(resources: &str, name: &str) -> Option<Range<usize>> {
    let range = resources.lines().find_map(|line| line.strip_suffix(name)?.strip_suffix(" : "))?;
    let (first, last) = range.trim().split_once('-')?;
    Some(usize::from_str_radix(first, 16).ok()?..usize::from_str_radix(last, 16).ok()? + 1)
}

/// How much a program can take without making Linux reclaim any, from the text of `/proc/meminfo`.
fn spare_bytes(meminfo: &str) -> Option<usize> {
    let kib = |name: &str| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        value.trim().strip_suffix(" kB")?.parse::<usize>().ok()
    };
    let spare = kib("MemAvailable:")?.saturating_sub(kib("KReclaimable:")?).min(kib("MemFree:")?);
    Some((spare << 10).saturating_sub(MARGIN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_ranges_are_found_by_their_whole_names() {
        let text = "00100000-02ffffff : System RAM\n  01000000-0138dfff : Kernel code\n";
        assert_eq!(resource(text, "Kernel code"), Some(0x100_0000..0x138_e000));
        assert_eq!(resource(text, "code"), None);
    }

    #[test]
    fn what_linux_would_have_to_reclaim_is_not_spare() {
        let text = "MemFree:   9000 kB\nMemAvailable:   7400 kB\nKReclaimable:  1000 kB\n";
        assert_eq!(spare_bytes(text), Some(4352 << 10));
        assert_eq!(spare_bytes(&text.replace("7400", "2000")), Some(0));
    }
}
