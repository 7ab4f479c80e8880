//! The kinds of machine that can be built, and the limits that all of them share.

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

/// What a guest can grow into while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headroom {
    /// How much more memory it sees than it has. With any, its memory is populated on demand.
    pub memory_mib: u32,
    /// How many of its vCPUs a PC's firmware does not start.
    pub vcpus: u32,
}

/// A guest sees at most this many times the memory that it has. The page tables for all that it
/// sees count toward nobody's limit.
pub const MAX_GROWTH: u32 = 32;
pub const MAX_VCPUS: u32 = 128;
/// One tebibyte.
pub const MAX_MEMORY_MIB: u32 = 1 << 20;
/// Linux's limit, without the NUL.
pub const MAX_COMMAND_LINE: usize = 2047;
pub const PAGES_PER_MIB: u32 = 256;

pub const PAGE: u64 = xen_abi::PAGE_SIZE as u64;
pub const MIB: u64 = 1 << 20;
