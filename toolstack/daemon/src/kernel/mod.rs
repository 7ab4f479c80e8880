//! Kernels and ramdisks, on their way from a volume to the Builder.

pub mod cache;
pub mod confined;
mod footprint;
pub mod image;
