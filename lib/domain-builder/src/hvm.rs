//! What hvmloader is told about its machine: `struct hvm_info_table`.

use crate::acpi;
use crate::fields::Writer;
use crate::layout::{HOLE, HVM_RINGS, Layout};
use crate::platform::PAGE;

pub const ADDRESS: u64 = 0x9_f800;
const SIZE: usize = 48;
const CHECKSUM: usize = 12;

pub fn info_table(layout: &Layout, vcpus: u32, offline: u32) -> [u8; SIZE] {
    let frame = |address: u64| (address / PAGE) as u32;
    let high_end = if layout.high_end > HOLE.end { layout.high_end } else { 0 };
    let (apic, online) = (1, u128::MAX >> (u128::BITS - vcpus + offline));
    let mut table = [0; SIZE];
    let mut fields = Writer(&mut table);
    fields.bytes(b"HVM INFO").u32(SIZE as u32).bytes(&[0, apic, 0, 0]).u32(vcpus);
    fields.u32(frame(layout.low_end)).u32(frame(HVM_RINGS)).u32(frame(high_end));
    fields.bytes(&online.to_le_bytes());
    table[CHECKSUM] = acpi::checksum(&table);
    table
}
