//! Runs a fleet of Xoar hosts under Kubernetes. `docs/fleet.md` is the manual.
//!
//! The controller trusts the cluster's administrator, who writes Hosts and Images, and trusts no
//! tenant, who writes Guests. It keeps nothing of its own but a cache of images: before it changes
//! a host it notes its intent in the Guest's status, and each change can be repeated.

mod cluster;
mod controller;
mod files;
mod fleet;
mod groups;
mod guest;
mod host;
mod images;
mod leader;
mod line;
pub mod metrics;
pub mod names;
mod peer;
pub mod resources;
pub mod toolstack;
mod watches;

pub use controller::{Stopped, run};
pub use fleet::Options;

/// Writes a line to the log. Tenants and hosts chose parts of it, so it has no control characters.
fn log(line: impl std::fmt::Display) {
    eprintln!("{}", line.to_string().replace(char::is_control, " "));
}
