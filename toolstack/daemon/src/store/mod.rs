//! Ways to use XenStore that several parts need. Guests and backends may have written anything
//! to the nodes that are read here, so every wait is bounded.

mod counters;
mod dump;

use std::time::{Duration, Instant};

use xenstore_client::Errno;

use crate::error::Result;
pub use counters::{QuotaRefusal, TOTALS};

pub type Store = xenstore_client::Client<xenstore_client::Xenbus>;

/// A wait looks again this often, since a domain's death fires no watch on its nodes.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// What `look` finds once something under `path` has changed to its liking; `None` on timeout.
pub fn wait_for<R>(
    path: &str,
    timeout: Duration,
    mut look: impl FnMut(&mut Store) -> Result<Option<R>>,
) -> Result<Option<R>> {
    let deadline = Instant::now() + timeout;
    // Closing the connection removes the watch, which fires once at first.
    let mut store = Store::open()?;
    store.watch(path, "wait")?;
    loop {
        store.wait_event_for(LOOK_AGAIN)?;
        let late = Instant::now() >= deadline;
        match look(&mut store)? {
            None if !late => {}
            found => return Ok(found),
        }
    }
}

/// A node that another domain writes. One that is unreadable or malformed counts as absent.
pub fn read_foreign<V: std::str::FromStr>(store: &mut Store, path: &str) -> Result<Option<V>> {
    match store.read_as(path) {
        Err(xenstore_client::Error::BadValue(_)) => Ok(None),
        Err(error) if error.errno() == Some(Errno::Denied) => Ok(None),
        other => Ok(other?),
    }
}
