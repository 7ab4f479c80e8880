//! Ways to use XenStore that several parts need. Guests and backends may have written anything
//! to the nodes that are read here, so every wait is bounded.

mod counters;
mod dump;

use std::time::{Duration, Instant};

use xen_abi::DomId;
use xenstore_client::{Client, Errno, Transport};

use crate::error::{Result, refusal};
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

/// Returns once the store has made the home of a sealed domain.
pub fn introduce(store: &mut Client<impl Transport>, domid: DomId) -> Result<()> {
    store.introduce(domid).map_err(|error| match error.errno() {
        Some(Errno::NoMemory) => refusal!(
            Exhausted,
            "XenStore-State has no memory for another guest; stop one, or raise `memory` in the \
             host's xenstore-state.cfg by 1 MiB for every 6 more guests and boot a new image"
        ),
        _ => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use xenstore_harness::{HEAP, Host, domain};
    use xenstore_state::Role;

    #[test]
    fn a_full_store_names_the_setting_that_gives_it_room() {
        let host = Host::new(HEAP);
        let mut store = host.admit(1, Role::Toolstack { host: true }, &[]);
        let is_refused =
            |id: &u16| host.store().admit(domain(*id, Role::Guest { owner: 1 }, &[])).is_err();
        let refused = (2..).find(is_refused).unwrap();
        assert_eq!(super::introduce(&mut store, refused - 1), Ok(()));
        let error = super::introduce(&mut store, refused).unwrap_err();
        assert_eq!(error.kind(), xoar_api::ErrorKind::Exhausted);
        assert!(error.to_string().contains("raise `memory` in the host's xenstore-state.cfg"));
    }
}
