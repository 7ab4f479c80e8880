//! Volumes: the GPT partitions that hold guests' disks, kernels and initrds.
//!
//! [`Table`] keeps them on any [`Medium`], in BlkBack or in a disk file. A Toolstack asks
//! BlkBack for changes through a [`Client`]. `docs/storage.md` describes the format.

mod client;
mod error;
mod gpt;
mod medium;
pub mod protocol;
mod requests;
mod table;

pub use client::Client;
pub use error::Error;
pub use medium::{Image, Medium};
pub use protocol::{Space, Volume};
pub use requests::{Host, Progress, Use};
pub use table::{Extent, Owner, Table};

/// The longest name, which is what a GPT entry holds.
pub const MAX_NAME: usize = 36;
/// The most volumes on one disk. One more GPT entry is kept for a volume that is being filled.
pub const MAX_VOLUMES: usize = gpt::ENTRIES - 1;

/// Refuses what cannot be a volume's name.
pub fn check_name(name: &str) -> Result<(), Error> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._+-".contains(c);
    if (1..=MAX_NAME).contains(&name.len())
        && name.chars().all(allowed)
        && !name.starts_with(['.', '-'])
    {
        Ok(())
    } else {
        Err(Error::BadName(name.chars().take(2 * MAX_NAME).collect()))
    }
}

fn random_id() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    getrandom::getrandom(&mut bytes).map_err(|error| Error::Io(error.to_string()))?;
    Ok(u64::from_le_bytes(bytes))
}
