//! The guests' lifecycle on a simulated host.

mod concurrency;
mod interruptions;
mod operations;
#[path = "../sim/mod.rs"]
mod sim;
