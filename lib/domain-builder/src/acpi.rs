//! A PVH domain's ACPI tables, in one page: they list its vCPUs, and deny all legacy hardware.

use crate::fields::Writer;
use crate::platform::PAGE;

const XSDT: usize = 64;
const DSDT: usize = 128;
const FADT: usize = 192;
const MADT: usize = 512;
const HEADER: usize = 36;
const OEM: &[u8; 6] = b"Xoar  ";

/// The page that goes at `address`. It starts with the root pointer.
pub fn tables(address: u64, vcpus: u32) -> [u8; PAGE as usize] {
    let mut page = [0; PAGE as usize];
    let at = |offset: usize| address + offset as u64;

    let mut root = Writer(&mut page);
    root.bytes(b"RSD PTR \0").bytes(OEM).bytes(&[2]).u32(0).u32(36).u64(at(XSDT));
    page[8] = checksum(&page[..20]);
    page[32] = checksum(&page[..36]);

    table(&mut page[XSDT..][..HEADER + 16], b"XSDT", 1, |xsdt| {
        Writer(&mut xsdt[HEADER..]).u64(at(FADT)).u64(at(MADT));
    });
    table(&mut page[DSDT..][..HEADER], b"DSDT", 2, |_| ());
    table(&mut page[FADT..][..268], b"FACP", 5, |fadt| {
        const NO_VGA_NO_RTC: u8 = 1 << 2 | 1 << 5;
        const NO_BUTTONS_HARDWARE_REDUCED: u32 = 1 << 4 | 1 << 5 | 1 << 20;
        fadt[109] = NO_VGA_NO_RTC;
        Writer(&mut fadt[112..]).u32(NO_BUTTONS_HARDWARE_REDUCED);
        Writer(&mut fadt[140..]).u64(at(DSDT));
    });
    table(&mut page[MADT..][..HEADER + 8 + 8 * vcpus as usize], b"APIC", 2, |madt| {
        let mut entries = Writer(&mut madt[HEADER..]);
        entries.u32(0xfee0_0000).u32(0);
        for vcpu in 0..vcpus {
            // An enabled local APIC. Xen gives vCPU n the APIC id 2n.
            entries.bytes(&[0, 8, vcpu as u8, 2 * vcpu as u8]).u32(1);
        }
    });
    page
}

fn table(table: &mut [u8], signature: &[u8; 4], revision: u8, fill: impl FnOnce(&mut [u8])) {
    let size = table.len() as u32;
    let mut header = Writer(table);
    header.bytes(signature).u32(size).bytes(&[revision, 0]).bytes(OEM).bytes(b"PVH     ");
    header.u32(1).bytes(b"Xoar").u32(1);
    fill(table);
    table[9] = checksum(table);
}

pub fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}

#[cfg(test)]
mod tests {
    use crate::{MAX_VCPUS, Reader};

    #[test]
    fn the_root_pointer_leads_to_whole_tables_that_list_every_vcpu() {
        let (base, page) = (0xbfff_d000, super::tables(0xbfff_d000, MAX_VCPUS));
        let number = |bytes: &[u8], at: usize, size| Reader(&bytes[at..]).number(size).unwrap();
        let sum = |bytes: &[u8]| bytes.iter().fold(0_u8, |sum, byte| sum.wrapping_add(*byte));
        let follow = |from: &[u8], at, signature: &[u8]| {
            let table = &page[(number(from, at, 8) - base) as usize..];
            let table = &table[..number(table, 4, 4) as usize];
            assert_eq!((&table[..4], sum(table)), (signature, 0));
            table
        };
        assert_eq!((sum(&page[..20]), sum(&page[..36])), (0, 0));
        let xsdt = follow(&page, 24, b"XSDT");
        follow(follow(xsdt, 36, b"FACP"), 140, b"DSDT");
        let apic_ids = follow(xsdt, 44, b"APIC")[44..].chunks(8).map(|entry| entry[3]);
        assert!(apic_ids.eq((0..=254).step_by(2)));
    }
}
