//! The guests' lifecycle on a simulated host.

mod concurrency;
mod interruptions;
mod manifests;
mod moves;
mod operations;
mod private;
mod provisioning;
mod shares;
#[path = "../sim/mod.rs"]
mod sim;
mod spares;
