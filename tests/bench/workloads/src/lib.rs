//! The benchmarks' workloads, which run alike on Xoar and on stock Xen, in the lab or on hardware.
//!
//! Each checks its own result and panics if that is wrong. None judges a time.

mod ab;
pub mod control;
mod figure;
mod guest;
mod peer;
mod sizes;

pub use ab::{Load, ab};
pub use figure::{Better, Figure, Recorder, median, number_after};
pub use guest::Bench;
pub use peer::{Network, Peer};
pub use sizes::Sizes;
