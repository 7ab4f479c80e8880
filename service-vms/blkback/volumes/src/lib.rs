//! Volumes: the GPT partitions that hold guests' disks, kernels and initrds.
//!
//! [`Table`] keeps them on any [`Medium`], in BlkBack or in a disk file. A Toolstack asks
//! BlkBack for changes through a [`Client`]. `docs/storage.md` describes the format.

mod client;
mod controller;
mod error;
mod gpt;
mod marks;
mod medium;
mod names;
mod offline;
mod origin;
pub mod protocol;
mod requests;
mod table;

pub use client::Client;
pub use controller::Controller;
pub use error::Error;
pub use medium::{Image, Medium};
pub use names::{check_name, names_for};
pub use origin::Origin;
pub use protocol::Volume;
pub use requests::{Host, Progress, Use};
pub use table::{Extent, Owner, Space, Table};

/// The longest name, which is what a GPT entry holds.
pub const MAX_NAME: usize = 36;
/// The most volumes on one disk. One more GPT entry is kept for a volume that is being filled.
pub const MAX_VOLUMES: usize = gpt::ENTRIES - 1;

fn random_id() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    getrandom::getrandom(&mut bytes).map_err(|error| Error::Io(error.to_string()))?;
    Ok(u64::from_le_bytes(bytes))
}
