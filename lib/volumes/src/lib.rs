//! Volumes: guests' disks, kernels and initrds, in a thin pool over the disks of one controller.
//!
//! [`Pool`] keeps them on any [`Medium`], in BlkBack or in a disk file. A Toolstack asks BlkBack
//! for changes through a [`Client`]. `docs/pool.md` describes the format.

mod client;
mod controller;
mod disks;
mod error;
mod format1;
mod gpt;
mod guard;
mod layout;
mod limits;
mod marks;
mod medium;
mod names;
mod offline;
mod origin;
mod overlay;
mod owner;
mod pool;
pub mod protocol;
mod random;
mod stamp;
mod store;

pub use client::Client;
pub use controller::Controller;
pub use error::Error;
pub use gpt::FORMAT;
pub use guard::{Guard, Guarded, MAX_GUARDED};
pub use layout::UPDATES;
pub use limits::{BLOCK, MAX_BYTES, MAX_DISKS, MAX_NAME, MAX_TOGETHER, MAX_VOLUMES};
pub use medium::{Image, Medium, Operation};
pub use names::{check_name, names_for};
pub use origin::Origin;
pub use overlay::Overlay;
pub use owner::Owner;
pub use pool::{Extent, Host, Io, Key, Outcome, Policy, Pool, Progress, Use};
pub use protocol::Volume;
pub use stamp::Stamp;
