//! Finds the values that power the machine off, in the firmware's ACPI tables.
//!
//! Firmware declares them as `Name(_S5, Package() { a, b, ... })`, which can be found without
//! running any AML. Tables that make no sense give `None`.

use domain_builder::Reader;

const HEADER: usize = 36;

/// `memory(address, size)` reads physical memory.
pub fn s5<'a>(rsdp: usize, memory: impl Fn(usize, usize) -> Option<&'a [u8]>) -> Option<[u8; 2]> {
    let field = |bytes: &[u8], offset: usize, size| Reader(bytes.get(offset..)?).number(size);
    let table = |address: u64| {
        let size = field(memory(address as usize, HEADER)?, 4, 4)?;
        memory(address as usize, size as usize)
    };
    // Xen gives domain 0 a root pointer with an XSDT, whatever the firmware has.
    let xsdt = table(field(memory(rsdp, 32)?, 24, 8)?)?;
    let mut tables = xsdt.get(HEADER..)?.chunks(8).filter_map(|entry| table(field(entry, 0, 8)?));
    tables.find_map(|found| match found.get(..4)? {
        b"FACP" => {
            let wide = field(found, 140, 8).filter(|address| *address != 0);
            find_in_aml(table(wide.or(field(found, 40, 4))?)?)
        }
        b"SSDT" => find_in_aml(found),
        _ => None,
    })
}

fn find_in_aml(aml: &[u8]) -> Option<[u8; 2]> {
    (0..aml.len()).find_map(|start| {
        let name = aml[start..].strip_prefix(b"\x08")?;
        let package = name.strip_prefix(b"\\").unwrap_or(name).strip_prefix(b"_S5_\x12")?;
        // The package's length takes one to four bytes, and the count of its elements one.
        let mut elements = Reader(package.get(usize::from(package.first()? >> 6) + 2..)?);
        let mut integer = || match elements.number(1)? {
            constant @ (0 | 1) => Some(constant),
            prefix @ 0x0a..=0x0c => elements.number(1 << (prefix - 0x0a)),
            _ => None,
        };
        Some([integer()? as u8, integer()? as u8])
    })
}

#[cfg(test)]
mod tests {
    use super::find_in_aml;

    #[test]
    fn reads_the_encodings_that_compilers_emit() {
        assert_eq!(find_in_aml(b"..\x08_S5_\x12\x06\x04\x00\x00\x00\x00"), Some([0, 0]));
        assert_eq!(find_in_aml(b"\x08\\_S5_\x12\x07\x04\x0a\x07\x01\x00\x00"), Some([7, 1]));
        assert_eq!(find_in_aml(b"\x08_S5_\x12\x4a\x00\x02\x0b\x05\x00\x0a\x06"), Some([5, 6]));
    }

    #[test]
    fn skips_uses_of_the_name_and_cut_off_tables() {
        assert_eq!(find_in_aml(b"\x70_S5_\x60\x08_S5_\x12\x05\x02\x0a\x05\x00"), Some([5, 0]));
        assert_eq!(find_in_aml(b"\x08_S5_\x12\x06\x04\x0a"), None);
    }
}
