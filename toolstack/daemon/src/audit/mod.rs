//! The audit log, which the host's Toolstack ships to a database or keeps on its disk.

pub mod log;
mod spool;
