//! A domain's memory, as its kernel reads it from the start info.

use domain_builder::{Error, Layout, Platform, Reader};
use proptest::prelude::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn pvh(mib: u32, kernel_end: u64, module: u64) -> Result<Layout, Error> {
    Layout::new(Platform::Pvh, mib, kernel_end, [module, 0])
}

fn field(page: &[u8], offset: u64, size: usize) -> u64 {
    Reader(&page[offset as usize..]).number(size).unwrap()
}

/// Address, size and type of each entry.
fn memory_map(layout: &Layout) -> Vec<[u64; 3]> {
    let page = layout.start_info_page(b"").unwrap();
    let map = field(&page, 40, 8) - layout.start_info;
    let entry = |at| [field(&page, at, 8), field(&page, at + 8, 8), field(&page, at + 16, 4)];
    (0..field(&page, 48, 4)).map(|index| entry(map + 24 * index)).collect()
}

#[test]
fn memory_beyond_3_gib_continues_above_the_hole() {
    let layout = pvh(5 << 10, 20 * MIB, 0).unwrap();
    let top = 3 * GIB;
    let expected = [
        [0, top - 0x3000, 1],
        [top - 0x3000, 0x1000, 3],
        [top - 0x2000, 0x2000, 2],
        [4 * GIB, 2 * GIB, 1],
    ];
    assert_eq!(memory_map(&layout), expected);
}

#[test]
fn the_start_info_names_the_module_the_command_line_and_acpi() {
    let layout = pvh(64, 20 * MIB + 1, 12345).unwrap();
    let page = layout.start_info_page(b"quiet").unwrap();
    let inside = |pointer| field(&page, pointer, 8) - layout.start_info;
    assert_eq!([0, 4, 12].map(|offset| field(&page, offset, 4)), [0x336e_c578, 1, 1]);
    assert_eq!(
        [0, 8].map(|offset| field(&page, inside(16) + offset, 8)),
        [20 * MIB + 0x2000, 12345]
    );
    assert_eq!(&page[inside(24) as usize..][..6], b"quiet\0");
    assert_eq!(field(&page, 32, 8), layout.acpi);
}

#[test]
fn the_shim_hands_the_command_line_to_its_first_module() {
    let layout = Layout::new(Platform::Shim, 64, 10 * MIB, [5, 7]).unwrap();
    let page = layout.start_info_page(b"quiet").unwrap();
    let inside = |pointer| field(&page, pointer, 8) - layout.start_info;
    assert!(page[inside(24) as usize..].starts_with(b"pv-shim "));
    assert!(page[inside(inside(16) + 16) as usize..].starts_with(b"quiet\0"));
    assert_eq!(field(&page, 12, 4), 2);
    assert_eq!(layout.modules[1], 10 * MIB + 0x2000..10 * MIB + 0x2007);
}

#[test]
fn an_hvm_guest_leaves_room_for_what_qemu_adds() {
    let layout = Layout::new(Platform::Hvm, 5 << 10, 2 * MIB, [1, 0]).unwrap();
    let high = 2 * GIB - 17 * MIB;
    assert_eq!(memory_map(&layout), [[MIB, 3 * GIB - MIB, 1], [4 * GIB, high, 1]]);
    assert!(!layout.memory().iter().any(|range| range.contains(&0xb_8000)));
    assert_eq!(Layout::new(Platform::Hvm, 18, MIB, [1, 0]), Err(Error::TooLittleMemory(19)));
}

#[test]
fn limits_are_refused_with_their_cause() {
    assert_eq!(pvh(16, 60 * MIB, 4 * MIB), Err(Error::TooLittleMemory(65)));
    assert_eq!(pvh(1, 0x1000, 0), Err(Error::TooLittleMemory(2)));
    assert_eq!(pvh(u32::MAX, MIB, 0), Err(Error::TooMuchMemory));
    assert_eq!(pvh(8 << 10, MIB, 3 * GIB), Err(Error::ModuleTooLarge));
    assert_eq!(pvh(8 << 10, MIB, u64::MAX), Err(Error::ModuleTooLarge));
    let layout = pvh(8, MIB, 0).unwrap();
    assert_eq!(layout.start_info_page(&[b'x'; 2047]).unwrap()[4094..], *b"x\0");
    assert_eq!(layout.start_info_page(&[b'x'; 2048]), Err(Error::CommandLine));
    assert_eq!(layout.start_info_page(b"a\0b"), Err(Error::CommandLine));
}

proptest! {
    #[test]
    fn parts_stay_apart_and_the_rings_ignore_the_kernel(mib in 2..9000_u32, end in 1..GIB, module in 0..GIB) {
        let Ok(layout) = pvh(mib, end, module) else { return Ok(()) };
        prop_assert!(end <= layout.start_info && layout.start_info + 4096 <= layout.modules[0].start);
        prop_assert!(layout.modules[0].end <= layout.acpi && MIB <= layout.acpi);
        prop_assert_eq!(memory_map(&layout).iter().map(|entry| entry[1]).sum::<u64>(), u64::from(mib) * MIB);
        let other = pvh(mib, 1, 0).unwrap();
        prop_assert_eq!((layout.store, layout.console), (other.store, other.console));
    }
}
