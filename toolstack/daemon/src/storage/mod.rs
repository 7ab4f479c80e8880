//! Volumes, through the BlkBacks that are delegated to this Toolstack. BlkBack decides whose each
//! volume is.

pub mod admin;
pub mod backup_names;
pub mod backups;
pub mod catalog;
pub mod direct;
pub mod disks;
pub mod editions;
pub mod exports;
pub mod for_guests;
pub mod imports;
mod instant;
pub mod jobs;
mod lookups;
pub mod metrics;
pub mod needs;
pub mod parts;
pub mod pools;
pub mod provisioner;
pub mod reading;
pub mod recovery;
mod reverts;
pub mod unfinished;
pub mod waiting;
pub mod writing;
