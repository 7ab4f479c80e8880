//! Drives a NIC, or a bond of NICs, for a NetBack.
//!
//! A NetBack that has its NICs uses the [`Adapter`] itself. Otherwise a NIC VM does, and passes
//! frames to and from its NetBack through [`Pipes`] without looking into them.

mod adapter;
mod bond;
pub mod connection;
mod nics;
mod pipes;
mod relay;
mod service;
mod socket;

pub use adapter::{Adapter, LINK_TIMEOUT};
pub use pipes::Pipes;
pub use service::serve;
pub use socket::Socket;

/// The most threads that move frames in a NetBack or a NIC VM, and so the most queues of a vif.
pub const MAX_WORKERS: usize = 8;

/// One thread moves frames on each vCPU.
pub fn workers() -> std::io::Result<usize> {
    Ok(linux_agent::vcpus::count()?.min(MAX_WORKERS))
}

/// Sends the events of the next ports to that worker's vCPU.
pub fn steer_new_ports(worker: usize, workers: usize) -> std::io::Result<()> {
    if workers > 1 { linux_agent::vcpus::steer_new_ports(worker) } else { Ok(()) }
}
