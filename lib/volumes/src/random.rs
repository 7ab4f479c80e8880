//! Random ids for disks and requests, from the kernel.

use crate::Error;

pub fn random_id() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    getrandom::getrandom(&mut bytes).map_err(|error| Error::Io(error.to_string()))?;
    Ok(u64::from_le_bytes(bytes))
}
