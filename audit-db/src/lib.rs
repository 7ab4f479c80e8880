//! The audit log, from Xen's ring to an analyst's answer.
//!
//! On the host, a [`shipper`] moves each [`Record`] to PostgreSQL, through a [`spool`] while the
//! database is away. There the SQL in `migrations/` chains it and keeps the periods that it
//! implies. Off the host, [`query`] and [`verify`] read them, and [`report`] prints the result.

mod database;
pub mod query;
mod record;
pub mod report;
pub mod schema;
pub mod shipper;
pub mod spool;
mod timeline;
pub mod verify;

pub use database::{Database, Error, Login, Route};
pub use record::{Kind, Party, Record};

/// Bytes as lower-case hexadecimal digits.
fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
