//! Reads from a PV kernel's headers how much room the shim needs to load it. The headers are a
//! tenant's, and what cannot be read from them counts as nothing.

use elf::endian::LittleEndian;
use elf::file::{FileHeader, parse_ident};
use elf::segment::SegmentTable;
use xoar_guests::host::{Footprint, Image};

use crate::error::Result;

/// `file` is the kernel as it is on its volume, and `elf` is the ELF file in it.
pub fn measure(file: &mut dyn Image, elf: &mut dyn Image) -> Result<Footprint> {
    let (mut first, mut last) = ([0; 4], [0; 4]);
    if let Some(offset) = file.size().checked_sub(4) {
        file.read_at(0, &mut first)?;
        file.read_at(offset, &mut last)?;
    }
    let unpacked = match first {
        [0x7f, b'E', b'L', b'F'] => 0,
        [0x1f, 0x8b, ..] => u32::from_le_bytes(last).into(),
        _ => elf.size(),
    };
    let mut page = vec![0; elf.size().min(4096) as usize];
    let end = elf.read_at(0, &mut page).ok().and_then(|()| end_of(&page)).unwrap_or(0);
    Ok(Footprint { unpacked, end })
}

/// Returns the first address above an ELF file's segments, from its first page.
fn end_of(page: &[u8]) -> Option<u64> {
    let ident = parse_ident::<LittleEndian>(page.get(..elf::abi::EI_NIDENT)?).ok()?;
    let header = FileHeader::parse_tail(ident, &page[elf::abi::EI_NIDENT..]).ok()?;
    let table = page.get(usize::try_from(header.e_phoff).ok()?..)?;
    let segments = SegmentTable::new(header.endianness, header.class, table).into_iter();
    let loaded = segments.take(header.e_phnum.into()).filter(|it| it.p_type == elf::abi::PT_LOAD);
    // The BSDs give their virtual addresses here too, and those start at a multiple of 1 GiB.
    loaded.map(|it| it.p_paddr % (1 << 30) + it.p_memsz.min(1 << 30)).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernels_end_is_read_from_its_first_page_or_not_at_all() {
        let program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        assert!(end_of(&program[..4096]).is_some_and(|end| end > 4096));
        assert!((0..64).all(|length| end_of(&program[..length]).is_none()));
    }
}
