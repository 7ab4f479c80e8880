//! The lifecycle of a Toolstack's guests: creating, rebooting, resizing, hot-plugging and destroying them,
//! and taking up unfinished work after the Toolstack itself has been restarted.
//!
//! [`Guests`] is the interface, and its state is private. It reaches the outside only through the
//! traits in [`host`], so it builds and runs without Xen. The daemon implements those traits for a
//! real host, and this crate's tests implement them for a simulated one.
//!
//! To learn how it works, read these files in order:
//!
//! | File | Holds |
//! |---|---|
//! | `guest.rs` | What a guest is. Nothing in it refers to this host |
//! | `lifecycle.rs` | A guest's run on this host: its states, and the step that each calls for |
//! | `launch.rs`, `steps.rs`, `hotplug.rs`, `shares.rs` | The code that carries those steps out |
//! | `manager.rs` | The operations that users ask for |
//! | `manifests.rs`, `gate.rs`, `traffic.rs` | What a guest may reach, and what it has tried |
//! | `private.rs` | The applications that keep secrets from it |
//! | `spares.rs`, `take.rs` | Booted copies of a stored guest, and how one is handed out |
//! | `departure.rs`, `arrival.rs`, `handover.rs` | A guest that is saved, restored or migrated |
//!
//! The library trusts Xen, XenStore and the Builder. It trusts backends and the Console only with
//! their own jobs, and guests with nothing. Its own checks exist to give good messages, because
//! Xen decides what a Toolstack may do.

mod arrival;
mod cd;
mod changes;
mod context;
mod departure;
pub mod device;
pub mod domain;
mod enforcer;
mod error;
mod exits;
mod frontends;
mod gate;
pub mod guest;
pub mod handover;
pub mod host;
mod hotplug;
mod launch;
mod lifecycle;
mod link;
mod manager;
mod manifests;
mod monitor;
mod movers;
mod placement;
mod private;
mod provision;
mod qemu;
mod records;
mod registry;
mod reservations;
mod resolve;
mod room;
pub mod services;
mod shares;
mod shim;
mod spare_version;
mod spares;
mod steps;
pub mod store;
pub mod sync;
mod table;
mod take;
mod traffic;
mod unbootable;
mod view;
mod writeback;
pub mod xenbus;

pub use arrival::Arrival;
pub use context::Settings;
pub use departure::Description;
pub use error::{Error, Result};
pub use frontends::Frontends;
pub use host::PATIENCE;
pub use manager::Guests;
pub use movers::MoverVm;
pub use resolve::{bridges_of, find_bridge};
pub use spares::Keeper;
pub use view::RunConsole;
