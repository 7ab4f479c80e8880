//! Finds the service VMs, and waits for them.

use core::time::Duration;

use nanos::abi::Info;
use nanos::{Errno, XEN, time};

/// Long enough for a nanOS VM to finish its work and be rolled back.
pub const NAP: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Xen(#[from] Errno),
    #[error(transparent)]
    Store(#[from] xenstore_client::Error),
}

pub fn find(name: &str) -> Result<Info, Errno> {
    XEN.domains().flatten().find(|vm| vm.name() == name).ok_or(Errno::ESRCH)
}

/// Asks `probe` until it has a value.
pub fn wait_for<T>(mut probe: impl FnMut() -> Result<Option<T>, Error>) -> Result<T, Error> {
    loop {
        match probe()? {
            Some(value) => return Ok(value),
            None => time::sleep(NAP),
        }
    }
}
