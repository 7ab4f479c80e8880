//! How much memory a guest's domain needs. Xen's PV shim runs in a PV guest's domain, beside it.
//!
//! The kernel's headers are a tenant's. A lie gets it a larger domain, which counts toward its
//! Toolstack's limit, or one in which the shim gives up.

use xoar_config::GuestType;

use crate::error::{Error, Result};
use crate::guest::Config;
use crate::host::BootFiles;

const MIB: u64 = 1 << 20;
/// The shim's image, its heap and the first mebibyte.
const SHIM: u64 = 15 * MIB;
/// Its tables for each page take this part of the guest's memory.
const TABLES_SHARE: u64 = 64;
const PER_VCPU: u64 = MIB / 4;
/// The shim is loaded below the guest's files, and first of all copies itself above them.
const TWO_SHIMS: u64 = 25 * MIB;

/// What the shim has to hold while it loads a kernel. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
struct Load {
    kernel: u64,
    ramdisk: u64,
    /// The size of the ELF file, if the kernel is packed.
    unpacked: u64,
    /// The first address above the loaded kernel.
    end: u64,
}

impl Load {
    /// Returns the domain's size in MiB, for a guest that is to have `memory` bytes.
    fn domain_mib(self, memory: u64, vcpus: u32) -> u64 {
        let Self { kernel, ramdisk, unpacked, end } = self;
        let share = |size: u64| SHIM + size / TABLES_SHARE + PER_VCPU * u64::from(vcpus);
        // The shim puts the kernel, its page tables and the list of the guest's pages in one block,
        // whose size and address are a power of two. The block at 0 is never free.
        let block = (end + memory / 512 + MIB).next_power_of_two().max(4 * MIB);
        let unpacking = if unpacked == 0 { 0 } else { unpacked + kernel.max(unpacked / 8) };
        let loading = 2 * block + kernel + ramdisk + unpacking;
        let running = memory.max(loading);
        (running + share(running)).max(TWO_SHIMS + kernel + ramdisk).div_ceil(MIB)
    }
}

/// The size of a guest's domain.
#[derive(Clone, Copy)]
pub struct DomainSize {
    pub memory_mib: u32,
    /// How much more it sees than it has.
    pub headroom_mib: u32,
}

pub fn domain_size(config: &Config, files: Option<&BootFiles>) -> Result<DomainSize> {
    let headroom_mib = config.max_memory() - config.memory();
    if config.kind != GuestType::Pv {
        return Ok(DomainSize { memory_mib: config.memory(), headroom_mib });
    }
    let load = match files {
        Some(BootFiles { kernel, ramdisk, footprint, .. }) => Load {
            kernel: kernel.size(),
            ramdisk: ramdisk.as_ref().map_or(0, |ramdisk| ramdisk.size()),
            unpacked: footprint.unpacked,
            end: footprint.end,
        },
        // GRUB is a little smaller than this.
        None => Load { kernel: 2 * MIB, end: 6 * MIB, ..Load::default() },
    };
    let memory = u64::from(config.memory()) * MIB;
    let fit = |mib: u64| u32::try_from(mib).unwrap_or(u32::MAX);
    if files.is_some() && load.end + load.ramdisk > memory {
        let needed_mib = fit((load.end + load.ramdisk).div_ceil(MIB));
        return Err(Error::TooLittleMemory { needed_mib });
    }
    let [least, seen] = [config.memory(), config.max_memory()]
        .map(|mib| fit(load.domain_mib(u64::from(mib) * MIB, config.max_vcpu_count())));
    // The shim keeps tables for all that the guest sees.
    let memory_mib = least.max(seen - headroom_mib);
    Ok(DomainSize { memory_mib, headroom_mib: seen - memory_mib })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shims_share_comes_on_top_and_grows_with_what_it_has_to_load() {
        let unikernel = Load { kernel: MIB / 2, end: MIB, ..Load::default() };
        let sizes = [8, 16, 1024].map(|mib| unikernel.domain_mib(mib * MIB, 1));
        assert_eq!(sizes, [26, 32, 1056]);
        let linux = Load { kernel: 14 * MIB, ramdisk: 3 * MIB, unpacked: 53 * MIB, end: 58 * MIB };
        assert_eq!([128, 256].map(|mib| linux.domain_mib(mib * MIB, 1)), [231, 276]);
    }
}
