//! The Intel lab: a host's image booted in Bochs, which emulates VT-x and has no IOMMU.
//!
//! The host has no devices, and shows only its serial line. This is no part of the `xoar`
//! command, so that nothing which users get can boot a Xen without an IOMMU. It trusts the built
//! parts and its own folder.

mod bochs;
mod disc;

pub use bochs::Bochs;
pub use disc::Disc;
