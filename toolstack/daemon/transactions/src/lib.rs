//! Runs a guest as a transaction: it writes to overlays, which afterwards replace its volumes all
//! together, or are deleted.
//!
//! | File | Holds |
//! |---|---|
//! | `record.rs` | What the host's disk keeps of a transaction, and the names of its volumes |
//! | `begin.rs` | Making the overlays and the guards, and starting the guest and its scanner |
//! | `steps.rs` | The step that each state calls for |
//! | `inspect.rs` | Running an Inspector, and putting its report into words |
//! | `network.rs` | The guest's vif, its recorder, and the refusals of its manifest |
//! | `manager.rs` | The operations that users ask for |
//!
//! It reaches the outside only through [`Host`], so it builds and runs without Xen. It trusts
//! BlkBack with the volumes, and an Inspector with nothing but the verdict on its own disk.

mod begin;
mod diffs;
mod error;
mod host;
mod inspect;
mod manager;
mod network;
mod record;
mod steps;

pub use error::{Error, Result};
pub use host::{Breach, Fate, Found, Host, HostResult};
pub use inspect::KERNEL as INSPECTOR_KERNEL;
pub use manager::Transactions;
pub use record::{Record, require_free};
