//! The format that `xl save` writes for a PVH guest: xl's header with a config, and then libxl's
//! stream around libxc's. Xen's `docs/specs/` describe those two. No byte of a stream is trusted.
#![no_std]

extern crate alloc;

mod read;
pub mod write;

pub use read::{Item, MAX_RECORD, Parser};

/// Every stream starts with this.
pub const MAGIC: &[u8; 32] = b"Xen saved domain, xl format\n \0 \r";
/// The bits of a frame's number that say what it holds. With none set, its page follows.
pub const FRAME_KIND: u64 = 0xf << 60;
/// The frame is no part of the guest's memory.
pub const HOLE: u64 = 0xf << 60;
/// The frame is memory, and has only zeros.
pub const ZEROS: u64 = 0xe << 60;
pub const MAX_CONFIG: usize = 256 << 10;

const PAGE: usize = 4096;
const BYTE_ORDER: u32 = 0x0102_0304;
const CONFIG_IS_JSON: u32 = 1;
const STREAM_V2: u32 = 2;
const LIBXL_HEADER: &[u8; 12] = b"LibxlFmt\0\0\0\x02";
const LIBXC_MARKER: &[u8; 12] = b"\xff\xff\xff\xff\xff\xff\xff\xffXENF";
/// libxc's type for both PVH and HVM guests.
const X86_HVM: u32 = 2;

// The types of records. The first is both streams', the second libxl's, and the rest libxc's.
const END: u32 = 0;
const LIBXC_CONTEXT: u32 = 1;
const PAGE_DATA: u32 = 1;
const STATIC_DATA_END: u32 = 0x10;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub enum Error {
    #[error("it is no saved guest")]
    NotSaved,
    #[error("its format is not that of Xen 4.10 to 4.20")]
    Version,
    #[error("it is a classic PV guest's, which has to be booted afresh")]
    ClassicPv,
    #[error("it is an HVM guest's from stock Xen, which has to be booted afresh")]
    Hvm,
    #[error("it is damaged, or has a record that no guest here needs")]
    Damaged,
    #[error("it is cut short")]
    CutShort,
}
