//! Volumes: the GPT partitions that hold guests' disks, kernels and initrds.
//!
//! [`Table`] keeps them on any [`Medium`], in BlkBack or in a disk file. A Toolstack asks
//! BlkBack for changes through a [`Client`]. `docs/storage.md` describes the format.

mod client;
mod controller;
mod error;
mod gpt;
mod limits;
mod marks;
mod medium;
mod names;
mod offline;
mod origin;
pub mod protocol;
mod random;
mod requests;
mod table;

pub use client::Client;
pub use controller::Controller;
pub use error::Error;
pub use gpt::VERSION as FORMAT;
pub use limits::{MAX_NAME, MAX_VOLUMES};
pub use medium::{Image, Medium};
pub use names::{UPDATES, check_name, names_for};
pub use origin::Origin;
pub use protocol::Volume;
pub use requests::{Host, Progress, Use};
pub use table::{Extent, Owner, Space, Table};
