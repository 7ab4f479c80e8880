//! The host plan, which says what the Bootstrapper builds, and the boot archive that carries it.
//!
//! `xoar image` writes the archive, so its content is trusted as much as Xen's own image. The
//! reader still reports a damaged or newer one.
#![no_std]

extern crate alloc;

mod archive;
mod devices;
mod plan;

pub use archive::{Archive, ArchiveError, ArchiveWriter, KEY_OPTION, Key};
pub use devices::{DeviceId, DeviceMatch, DevicePlan, DeviceRequest, Driver, REPORT};
pub use plan::{Blob, Firmware, Link, Movers, Plan, Qemu, Vm};
pub use xen_abi::{Class, DomId, Policy};
