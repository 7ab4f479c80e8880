//! A tenant's kernel image, packed and unpacked.

use std::io::Read;
use std::ops::Range;

use domain_builder::{Blueprint, Error, Images, Part, Platform, Writer};
use kernel_unpack::{Payload, unpack};
use tainted::Tainted;

/// Slicing panics if the Builder asks for bytes that the file lacks.
struct File<'a> {
    kernel: &'a [u8],
    module_size: u64,
}

impl Images for File<'_> {
    fn size(&self, part: Part) -> u64 {
        match part {
            Part::Kernel => self.kernel.len() as u64,
            Part::Module => self.module_size,
            Part::SecondModule => 0,
        }
    }

    fn read_kernel<'a>(&mut self, at: u64, to: &'a mut [u8]) -> Result<Tainted<&'a [u8]>, Error> {
        to.copy_from_slice(&self.kernel[at as usize..][..to.len()]);
        Ok(Tainted::new(to))
    }

    fn copy_in(&mut self, _: Part, _: Range<u64>, _: u16, _: u64) -> Result<(), Error> {
        unreachable!("checking a kernel loads nothing")
    }
}

/// The guest's memory and its module's size come before the file. All that the Builder would write
/// lies within the file and the guest's memory, and nothing is written twice.
pub fn elf(input: &[u8]) {
    let (memory_mib, rest) = crate::input::split(input);
    let (module_size, kernel) = crate::input::split(rest);
    let mut file = File { kernel, module_size: u64::from_le_bytes(module_size) };
    let memory_mib = u32::from_le_bytes(memory_mib);
    let Ok(blueprint) = Blueprint::new(&mut file, Platform::Pvh, memory_mib, 1, b"") else {
        return;
    };
    let (layout, segments) = (&blueprint.layout, blueprint.kernel.segments());
    assert!(
        segments
            .iter()
            .all(|it| { it.file_size == 0 || it.offset + it.file_size <= kernel.len() as u64 })
    );
    let mut written =
        Vec::from_iter(segments.iter().map(|it| it.address..it.address + it.memory_size));
    assert!(written.iter().any(|range| range.contains(&blueprint.kernel.entry.into())));
    assert_eq!(layout.modules[0].end - layout.modules[0].start, file.module_size);
    written.push(layout.modules[0].clone());
    let pages = [layout.start_info, layout.acpi, layout.store, layout.console];
    written.extend(pages.map(|page| page..page + 4096));
    written.sort_by_key(|range| (range.start, range.end));
    assert!(written.is_sorted_by(|one, next| one.end <= next.start), "{written:x?}");
    assert!(written.iter().all(|range| range.end <= layout.low_end));
}

pub fn elf_seeds() -> Vec<Vec<u8>> {
    let seed = |word: usize| {
        let (mut bytes, address) =
            (vec![0; 300], |value: u64| value.to_le_bytes()[..word].to_vec());
        let mut out = Writer(&mut bytes);
        out.u32(64).u64(5000).bytes(b"\x7fELF").bytes(&[word as u8 / 4, 1, 1]).bytes(&[0; 9]);
        out.bytes(&[2, 0, 62, 0]).u32(1).bytes(&address(0)).bytes(&address(64)).bytes(&address(0));
        out.u32(0).bytes(&[64, 0, 8 + 6 * word as u8, 0, 3, 0]);
        let mut out = Writer(&mut bytes[12 + 64..]);
        for (kind, offset, at) in [(1, 0, 1 << 20), (1, 8, 2 << 20), (4, 240, 0)] {
            for field in [kind, offset, 0, at, 24, 4096, 0] {
                out.bytes(&address(field));
            }
            out.bytes(&[0; 4][..8 - word]);
        }
        Writer(&mut bytes[12 + 240..]).u32(4).u32(4).u32(18).bytes(b"Xen\0").u32(1 << 20);
        bytes
    };
    vec![seed(4), seed(8)]
}

/// The payload lies within the image, and unpacking it ends, with bytes or with an error.
pub fn packing(image: &[u8]) {
    let Ok(payload) = Payload::find(&crate::input::split(image).0, image.len() as u64) else {
        return;
    };
    let packed = &image[payload.offset as usize..][..payload.length as usize];
    if let Ok(unpacker) = unpack(packed) {
        let _ = std::io::copy(&mut unpacker.take(1 << 20), &mut std::io::sink());
    }
}

/// The packed ones are in `samples`. This is a bzImage around a bare ELF header.
pub fn packing_seeds() -> Vec<Vec<u8>> {
    let mut image = vec![0; 1024 + 64];
    image[0x1f1] = 1;
    Writer(&mut image[0x202..]).bytes(b"HdrS").u32(0x20f);
    Writer(&mut image[0x248..]).u32(0).u32(64);
    Writer(&mut image[1024..]).bytes(b"\x7fELF");
    vec![image]
}
