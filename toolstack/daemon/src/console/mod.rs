//! Guests' consoles and screens, and the logs of service VMs.

mod followers;
pub mod reader;
pub mod screen;
