//! Volumes, through the BlkBacks that are delegated to this Toolstack. BlkBack decides whose each
//! volume is.

pub mod admin;
pub mod catalog;
pub mod disks;
pub mod for_guests;
pub mod imports;
mod lookups;
pub mod needs;
pub mod provisioner;
