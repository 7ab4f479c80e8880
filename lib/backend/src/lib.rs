//! What NetBack and BlkBack share, so that either can be rolled back under a frontend that never
//! reconnects: a [`Ring`] that can be taken up in any state, and a [`Bus`] that finds the devices
//! again.
//!
//! Neither needs the recovery box to be right, or to be there. The ring's journal is in the ring's
//! own pages, and the box only saves the time that it takes to read XenStore.
//!
//! Each also has [`Counters`] for its devices, which a [`Reporter`] shows to their Toolstacks.

mod bus;
mod cache;
mod counters;
mod directory;
mod driver;
mod report;
mod ring;
mod tasks;

pub use bus::Bus;
pub use cache::Cache;
pub use counters::{Counters, Meter};
pub use driver::{DeviceId, Driver, Nodes};
pub use report::{Question, Report, Reporter};
pub use ring::{Broken, Memory, Ring, Start};
