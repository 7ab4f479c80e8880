//! Builds domains, for the Bootstrapper and the Builder, without mapping their memory.
//!
//! Kernels are a tenant's, so nothing in them is trusted. Only uncompressed ELF is read.
#![no_std]

mod acpi;
mod blueprint;
mod elf;
mod error;
mod fields;
mod hvm;
mod images;
mod layout;
mod machine;
mod platform;

pub use blueprint::{Blueprint, Rings};
pub use elf::{Kernel, Segment};
pub use error::Error;
pub use fields::{Reader, Writer};
pub use images::{Images, Part};
pub use layout::{EMULATED_MIB, HOLE, Layout};
pub use machine::{Machine, check_size, create, pool_pages, populate};
pub use platform::{
    Headroom, MAX_COMMAND_LINE, MAX_GROWTH, MAX_MEMORY_MIB, MAX_VCPUS, PAGES_PER_MIB, Platform,
};
