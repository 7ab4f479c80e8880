//! What the ELF reader accepts and refuses.

use std::ops::Range;

use domain_builder::{Blueprint, Error, Images, Kernel, Part, Platform::Pvh, Segment, Writer};
use proptest::prelude::*;
use tainted::Tainted;

const MIB: u64 = 1 << 20;
const NOTES: u64 = 0x800;

/// Slicing panics if the reader ever asks for bytes that the file lacks.
struct File<'a>(&'a [u8]);

impl Images for File<'_> {
    fn size(&self, part: Part) -> u64 {
        if part == Part::Kernel { self.0.len() as u64 } else { 0 }
    }

    fn read_kernel<'a>(
        &mut self,
        offset: u64,
        to: &'a mut [u8],
    ) -> Result<Tainted<&'a [u8]>, Error> {
        to.copy_from_slice(&self.0[offset as usize..][..to.len()]);
        Ok(Tainted::new(to))
    }

    fn copy_in(&mut self, _: Part, _: Range<u64>, _: u16, _: u64) -> Result<(), Error> {
        unreachable!("checking a kernel loads nothing")
    }
}

fn segment(offset: u64, address: u64, file_size: u64, memory_size: u64) -> Segment {
    Segment { offset, address, file_size, memory_size }
}

fn usual() -> [Segment; 2] {
    [segment(0x1000, MIB, 0x800, 0x800), segment(0x1800, 2 * MIB, 0x800, 0x3000)]
}

/// A file of 8 KiB with addresses of `word` bytes.
fn elf(word: usize, segments: &[Segment], entry: u64) -> Vec<u8> {
    let mut file = vec![0; 0x2000];
    let address = |value: u64| value.to_le_bytes()[..word].to_vec();
    let mut out = Writer(&mut file);
    out.bytes(b"\x7fELF").bytes(&[word as u8 / 4, 1, 1]).bytes(&[0; 9]);
    out.bytes(&[2, 0, if word == 8 { 62 } else { 3 }, 0]).u32(1);
    out.bytes(&address(0)).bytes(&address(64)).bytes(&address(0)).u32(0);
    out.bytes(&[64, 0, 8 + 6 * word as u8, 0, segments.len() as u8 + 1, 0]);
    let mut out = Writer(&mut file[64..]);
    for (kind, s) in segments.iter().map(|s| (1, *s)).chain([(4, segment(NOTES, 0, 48, 0))]) {
        for field in [kind, s.offset, 0xdead, s.address, s.file_size, s.memory_size, 0] {
            out.bytes(&address(field));
        }
        out.bytes(&[0; 4][..8 - word]);
    }
    let mut notes = Writer(&mut file[NOTES as usize..]);
    notes.u32(6).u32(1).u32(18).bytes(b"Linux\0\0\0").u32(9);
    notes.u32(4).u32(word as u32).u32(18).bytes(b"Xen\0").bytes(&address(entry));
    file
}

fn refusal(file: &[u8]) -> Error {
    Kernel::read(&mut File(file), Pvh).expect_err("the kernel is bad")
}

#[test]
fn reads_32_and_64_bit_kernels() {
    for word in [4, 8] {
        let kernel = Kernel::read(&mut File(&elf(word, &usual(), MIB + 4)), Pvh).unwrap();
        assert_eq!((kernel.entry, kernel.segments()), (0x10_0004, &usual()[..]));
        assert_eq!(kernel.end(), 2 * MIB + 0x3000);
    }
}

#[test]
fn refuses_files_that_are_no_x86_kernel() {
    assert_eq!(refusal(b""), Error::NotElf);
    assert_eq!(refusal(b"#!/bin/sh\n"), Error::NotElf);
    for (offset, byte, error) in [
        (5, 2, Error::NotX86),
        (18, 183, Error::NotX86),
        (54, 57, Error::NotElf),
        (56, 33, Error::TooManySegments),
        (NOTES as usize + 32, 17, Error::NotPvh),
        (NOTES as usize + 3, 0xff, Error::NotPvh),
    ] {
        let mut file = elf(8, &usual(), MIB);
        file[offset] = byte;
        assert_eq!(refusal(&file), error, "byte {offset}");
    }
}

#[test]
fn refuses_a_file_cut_anywhere() {
    let file = elf(8, &usual(), MIB);
    (4..file.len()).for_each(|size| assert_eq!(refusal(&file[..size]), Error::Truncated, "{size}"));
}

#[test]
fn refuses_segments_that_overlap_wrap_or_overflow() {
    for (second, error) in [
        (segment(0, MIB + 0x7ff, 1, 1), Error::BadSegment(1)),
        (segment(0, 0, 0, 4 * MIB), Error::BadSegment(1)),
        (segment(0, u64::MAX - 1, 1, 16), Error::BadSegment(1)),
        (segment(0, 2 * MIB, 1, u64::MAX), Error::BadSegment(1)),
        (segment(0, 1 << 30, 1, 1), Error::BadSegment(1)),
        (segment(0, 2 * MIB, 2, 1), Error::BadSegment(1)),
        (segment(u64::MAX, 2 * MIB, 2, 2), Error::Truncated),
    ] {
        assert_eq!(refusal(&elf(8, &[usual()[0], second], MIB)), error, "{second:x?}");
    }
}

#[test]
fn the_entry_point_lies_in_loaded_content() {
    for entry in [0, MIB + 0x800, 2 * MIB + 0x1000, (1 << 32) + MIB] {
        assert_eq!(refusal(&elf(8, &usual(), entry)), Error::BadEntry, "{entry:#x}");
    }
}

#[test]
fn a_blueprint_has_1_to_128_vcpus() {
    let file = elf(8, &usual(), MIB);
    let refusals = [0, 1, 128, 129].map(|n| Blueprint::new(&mut File(&file), Pvh, 8, n, b"").err());
    assert_eq!(refusals, [Some(Error::Vcpus), None, None, Some(Error::Vcpus)]);
}

#[test]
fn headroom_is_bounded_and_holds_no_content() {
    let file = elf(8, &usual(), MIB);
    let plan = |has, memory_mib, vcpus| {
        let headroom = domain_builder::Headroom { memory_mib, vcpus };
        let blueprint = Blueprint::with_headroom(&mut File(&file), Pvh, has, 2, headroom, b"");
        blueprint.map(|blueprint| blueprint.layout.low_end / MIB)
    };
    assert_eq!(plan(8, 248, 1), Ok(256));
    assert_eq!([249, u32::MAX].map(|mib| plan(8, mib, 0)), [Err(Error::TooMuchHeadroom); 2]);
    assert_eq!(plan(8, 0, 2), Err(Error::Vcpus));
    assert!(matches!(plan(1, 31, 0), Err(Error::TooLittleMemory(_))));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_damaged_kernel_is_refused_or_fits(
        word in prop_oneof![Just(4), Just(8)],
        damage in prop::collection::vec((prop_oneof![0..232_usize, 0x800..0x830_usize], any::<u8>()), 1..6),
    ) {
        let mut file = elf(word, &usual(), MIB);
        damage.into_iter().for_each(|(offset, byte)| file[offset] = byte);
        if let Ok(blueprint) = Blueprint::new(&mut File(&file), Pvh, 64, 1, b"") {
            for segment in blueprint.kernel.segments() {
                prop_assert!(segment.file_size == 0 || segment.offset + segment.file_size <= 0x2000);
                prop_assert!(segment.address + segment.memory_size <= blueprint.layout.start_info);
            }
            prop_assert!(blueprint.layout.start_info < blueprint.layout.acpi);
        }
    }
}
