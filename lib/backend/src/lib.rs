//! What NetBack and BlkBack share, so that either can be rolled back under a frontend that never
//! reconnects: a [`Ring`] that can be taken up in any state, and a [`Bus`] that finds the devices
//! again.
//!
//! Neither needs the recovery box to be right, or to be there. The ring's journal is in the ring's
//! own pages, and the box only saves the time that it takes to read XenStore.

mod bus;
mod cache;
mod directory;
mod driver;
mod ring;
mod tasks;

pub use bus::Bus;
pub use cache::Cache;
pub use driver::{DeviceId, Driver, Nodes};
pub use ring::{Broken, Memory, Ring, Start};
