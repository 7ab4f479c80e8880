//! The audit log, from Xen's ring to an analyst's answer.
//!
//! On the host, a [`shipper`] moves each [`Record`] to PostgreSQL, through a [`spool`] while the
//! database is away. On a host that has no database, a [`keeper`] leaves them in the spool. In the
//! database, the SQL in `migrations/` chains each record and keeps the times and periods that it
//! implies. Off the host, [`query`] and [`verify`] read them, and [`report`] prints the result.

mod append;
mod clock;
mod database;
mod error;
pub mod keeper;
pub mod query;
mod record;
pub mod report;
pub mod schema;
pub mod shipper;
pub mod spool;
mod timeline;
mod tls;
pub mod verify;

pub use database::{Database, Login, Route};
pub use error::Error;
pub use record::{Kind, Party, Record};
pub use tls::check_credentials;
