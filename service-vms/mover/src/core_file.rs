//! The headers of an ELF core, as QEMU's `dump-guest-memory` writes them: a segment for each run of
//! physical memory, and two notes for each vCPU. `crash` finds a randomised kernel by the second.

use alloc::vec::Vec;
use core::ops::Range;

use xen_abi::PAGE_SIZE;

/// An ELF header counts its segments in 16 bits, and one of them has the notes.
pub const MAX_RUNS: usize = 0xfffd;

const ELF_HEADER: u64 = 64;
const SEGMENT_HEADER: u64 = 56;
const PT_LOAD: u64 = 1;
const PT_NOTE: u64 = 4;
const NT_PRSTATUS: u32 = 1;
const QEMU_STATE_SIZE: u64 = 440;

/// The type of Xen's record of a vCPU, which is a `struct hvm_hw_cpu`.
const CPU_RECORD: u16 = 2;
/// Its `shadow_gs` is the last field that is read here.
const SHADOW_GS: usize = 944;

/// The registers of a vCPU, by their places in that structure.
struct Cpu<'a>(&'a [u8]);

#[derive(Clone, Copy)]
#[rustfmt::skip]
enum Register {
    Rax, Rbx, Rcx, Rdx, Rbp, Rsi, Rdi, Rsp, R8, R9, R10, R11, R12, R13, R14, R15,
    Rip, Rflags, Cr0, Cr2, Cr3, Cr4,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
#[rustfmt::skip]
enum Segment { Cs, Ds, Es, Fs, Gs, Ss, Tr, Ldtr, Idtr, Gdtr }

impl Cpu<'_> {
    fn number(&self, at: usize, size: usize) -> u64 {
        self.0[at..][..size].iter().rfold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    fn register(&self, register: Register) -> u64 {
        self.number(512 + 8 * register as usize, 8)
    }

    /// The two descriptor tables have neither a selector nor attributes.
    fn short_field(&self, array: usize, segment: Segment) -> u64 {
        if segment < Segment::Idtr { self.number(array + 4 * segment as usize, 4) } else { 0 }
    }

    fn selector(&self, segment: Segment) -> u64 {
        self.short_field(736, segment)
    }

    fn base(&self, segment: Segment) -> u64 {
        self.number(808 + 8 * segment as usize, 8)
    }

    /// Linux's `struct elf_prstatus`.
    fn status(&self, vcpu: u64) -> Vec<u64> {
        use {Register::*, Segment::*};
        let mut words = Vec::from([0, 0, 0, 0, vcpu + 1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        let saved =
            [R15, R14, R13, R12, Rbp, Rbx, R11, R10, R9, R8, Rax, Rcx, Rdx, Rsi, Rdi, Rax, Rip];
        words.extend(saved.map(|register| self.register(register)));
        words.extend([self.selector(Cs), self.register(Rflags), self.register(Rsp)]);
        words.extend([self.selector(Ss), self.base(Fs), self.base(Gs)]);
        words.extend([Ds, Es, Fs, Gs].map(|segment| self.selector(segment)).into_iter().chain([0]));
        words
    }

    /// QEMU's `QEMUCPUState`, in its version 1.
    fn qemu_state(&self) -> Vec<u64> {
        use {Register::*, Segment::*};
        let mut words = Vec::from([QEMU_STATE_SIZE << 32 | 1]);
        let general =
            [Rax, Rbx, Rcx, Rdx, Rsi, Rdi, Rsp, Rbp, R8, R9, R10, R11, R12, R13, R14, R15];
        words.extend(general.into_iter().chain([Rip, Rflags]).map(|it| self.register(it)));
        for segment in [Cs, Ds, Es, Fs, Gs, Ss, Ldtr, Tr, Gdtr, Idtr] {
            let (limit, packed) =
                (self.number(768 + 4 * segment as usize, 4), self.short_field(888, segment));
            // Xen packs the attributes, and QEMU has them where a descriptor does.
            let attributes = (packed & 0xff) << 8 | (packed & 0xf00) << 12;
            words.extend([limit << 32 | self.selector(segment), attributes, self.base(segment)]);
        }
        words.extend(
            [self.register(Cr0), 0].into_iter().chain([Cr2, Cr3, Cr4].map(|it| self.register(it))),
        );
        words.push(self.number(SHADOW_GS, 8));
        words
    }
}

/// `context` is Xen's, and so is trusted. It has no record of a vCPU that is offline.
fn cpus(mut context: &[u8]) -> Vec<(u64, Cpu<'_>)> {
    let mut cpus = Vec::new();
    while let Some((&[a, b, c, d, ref length @ ..], rest)) = context.split_first_chunk::<8>() {
        let body;
        (body, context) = rest.split_at(u32::from_le_bytes(*length) as usize);
        if u16::from_le_bytes([a, b]) == CPU_RECORD && body.len() >= SHADOW_GS + 8 {
            cpus.push((u16::from_le_bytes([c, d]).into(), Cpu(body)));
        }
    }
    cpus
}

fn bytes(words: impl IntoIterator<Item = u64>) -> impl Iterator<Item = u8> {
    words.into_iter().flat_map(u64::to_le_bytes)
}

fn note(name: &[u8; 4], kind: u32, words: Vec<u64>) -> impl Iterator<Item = u8> {
    let header = [5, 8 * words.len() as u32, kind, u32::from_le_bytes(*name), 0];
    header.into_iter().flat_map(u32::to_le_bytes).chain(bytes(words))
}

/// Returns all that comes before the pages of the `runs`, which follow in that order.
pub fn head(runs: &[Range<u64>], context: &[u8]) -> Vec<u8> {
    let (cpus, page, count) = (cpus(context), PAGE_SIZE as u64, 1 + runs.len() as u64);
    let statuses =
        cpus.iter().flat_map(|(vcpu, cpu)| note(b"CORE", NT_PRSTATUS, cpu.status(*vcpu)));
    let states = cpus.iter().flat_map(|(_, cpu)| note(b"QEMU", 0, cpu.qemu_state()));
    let notes = Vec::from_iter(statuses.chain(states));
    let (notes_at, notes_size) = (ELF_HEADER + count * SEGMENT_HEADER, notes.len() as u64);
    let start = (notes_at + notes_size).next_multiple_of(page);

    // It is a 64-bit, little-endian core of x86-64, with no sections.
    let mut head = Vec::from(*b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x04\0\x3e\0\x01\0\0\0");
    head.extend(bytes([0, ELF_HEADER, 0, SEGMENT_HEADER << 48 | ELF_HEADER << 32, count]));
    head.extend(bytes([PT_NOTE, notes_at, 0, 0, notes_size, notes_size, 0]));
    let mut offset = start;
    for run in runs {
        let (address, size) = (run.start * page, (run.end - run.start) * page);
        head.extend(bytes([PT_LOAD, offset, address, address, size, size, 0]));
        offset += size;
    }
    head.extend(notes);
    head.resize(start as usize, 0);
    head
}
