//! Builds domains, for the Bootstrapper and the Builder, without mapping their memory.
//!
//! Kernels are a tenant's, so nothing in them is trusted. Only uncompressed ELF is read.
#![no_std]

mod acpi;
mod build;
mod elf;
mod error;
mod hvm;
mod layout;

pub use build::{Blueprint, Images, Machine, Part, Rings, create};
pub use elf::{Kernel, Segment};
pub use error::Error;
pub use layout::{EMULATED_MIB, HOLE, Layout};

/// What a domain's kernel expects to start in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// Its module, if any, is a ramdisk.
    Pvh,
    /// The kernel is Xen's PV shim. Its modules are a PV kernel and that one's ramdisk.
    Shim,
    /// A PC. The kernel is hvmloader, and its module is the BIOS.
    Hvm,
}

pub const MAX_VCPUS: u32 = 128;
/// One tebibyte.
pub const MAX_MEMORY_MIB: u32 = 1 << 20;
/// Linux's limit, without the NUL.
pub const MAX_COMMAND_LINE: usize = 2047;
pub const PAGES_PER_MIB: u32 = 256;

const PAGE: u64 = xen_abi::PAGE_SIZE as u64;
const MIB: u64 = 1 << 20;

/// Writes little-endian fields one after the other.
pub struct Writer<'a>(pub &'a mut [u8]);

impl Writer<'_> {
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let (field, rest) = core::mem::take(&mut self.0).split_at_mut(bytes.len());
        field.copy_from_slice(bytes);
        self.0 = rest;
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }
}

/// Reads little-endian fields one after the other. Each gives `None` past the end.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn number(&mut self, size: usize) -> Option<u64> {
        Some(self.bytes(size)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.number(4).map(|number| number as u32)
    }
}
