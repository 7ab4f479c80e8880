//! How much memory a PV guest's domain needs, since Xen's PV shim runs in it beside the guest.
//!
//! The kernel's headers are a tenant's. A lie gets it a larger domain, which counts toward its
//! Toolstack's limit, or one in which the shim gives up.

use elf::endian::LittleEndian;
use elf::file::{FileHeader, parse_ident};
use elf::segment::SegmentTable;
use xoar_api::ErrorKind;
use xoar_config::{Guest, GuestType};

use super::Form;
use crate::Toolstack;
use crate::builder::Source;
use crate::error::{Error, Result};
use crate::storage::Located;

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
    /// Of the ELF file, if the kernel is packed.
    unpacked: u64,
    /// The first address above the loaded kernel.
    end: u64,
}

impl Load {
    /// The domain's size in MiB, for a guest that is to have `memory` bytes.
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

/// The first address above an ELF file's segments, from its first page.
fn end_of(page: &[u8]) -> Option<u64> {
    let ident = parse_ident::<LittleEndian>(page.get(..elf::abi::EI_NIDENT)?).ok()?;
    let header = FileHeader::parse_tail(ident, &page[elf::abi::EI_NIDENT..]).ok()?;
    let table = page.get(usize::try_from(header.e_phoff).ok()?..)?;
    let segments = SegmentTable::new(header.endianness, header.class, table).into_iter();
    let loaded = segments.take(header.e_phnum.into()).filter(|it| it.p_type == elf::abi::PT_LOAD);
    // The BSDs give their virtual addresses here too, and those start at a multiple of 1 GiB.
    loaded.map(|it| it.p_paddr % (1 << 30) + it.p_memsz.min(1 << 30)).max()
}

impl Toolstack {
    /// The size of a guest's domain in MiB, if there is room for it. The caller holds the Builder.
    pub fn domain_memory(
        &self,
        config: &Guest,
        kernel: Option<&Located>,
        ramdisk: Option<&Located>,
    ) -> Result<u32> {
        if config.kind != GuestType::Pv {
            return Ok(config.memory());
        }
        let memory = u64::from(config.memory()) * MIB;
        let mut load = match kernel {
            Some(kernel) => self.measure(kernel, memory)?,
            // GRUB is a little smaller than this.
            None => Load { kernel: 2 * MIB, end: 6 * MIB, ..Load::default() },
        };
        load.ramdisk = ramdisk.map_or(0, |ramdisk| ramdisk.volume.bytes);
        let fit = |mib: u64| u32::try_from(mib).unwrap_or(u32::MAX);
        if kernel.is_some() && load.end + load.ramdisk > memory {
            let needed = fit((load.end + load.ramdisk).div_ceil(MIB));
            let refusal = builder_protocol::Error::TooLittleMemory(needed);
            return Err(Error(ErrorKind::Invalid.because(refusal)));
        }
        let total = fit(load.domain_mib(memory, config.vcpu_count()));
        let share = format!("with {} MiB for the PV shim", total - config.memory());
        let whole = Guest { memory_mib: Some(total), ..config.clone() };
        self.check_room(&whole).map(|()| total).map_err(|error| error.about(share))
    }

    fn measure(&self, kernel: &Located, memory: u64) -> Result<Load> {
        let mut load = Load { kernel: kernel.volume.bytes, ..Load::default() };
        let (mut first, mut last) = ([0; 4], [0; 4]);
        if let Some(offset) = load.kernel.checked_sub(4) {
            let mut file = self.open_image(kernel, Form::Raw, memory)?;
            file.read_at(0, &mut first)?;
            file.read_at(offset, &mut last)?;
        }
        // The shim knows more ways of packing, and says so itself if this is no kernel.
        let Ok(mut elf) = self.open_image(kernel, Form::Unpacked, memory) else { return Ok(load) };
        let mut page = vec![0; elf.size().min(4096) as usize];
        load.end = elf.read_at(0, &mut page).ok().and_then(|()| end_of(&page)).unwrap_or(0);
        load.unpacked = match first {
            [0x7f, b'E', b'L', b'F'] => 0,
            [0x1f, 0x8b, ..] => u32::from_le_bytes(last).into(),
            _ => elf.size(),
        };
        Ok(load)
    }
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

    #[test]
    fn a_kernels_end_is_read_from_its_first_page_or_not_at_all() {
        let program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        assert!(end_of(&program[..4096]).is_some_and(|end| end > 4096));
        assert!((0..64).all(|length| end_of(&program[..length]).is_none()));
    }
}
