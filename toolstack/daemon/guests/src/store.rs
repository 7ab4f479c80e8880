//! Connections to XenStore, and waits for its nodes. Guests and backends may have written anything
//! to the nodes that are read here, so every wait is bounded.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use xenstore_client::{Client, Errno, Event, Transport};

use crate::error::Result;
use crate::host::{Clock, StoreTransport, XenStore};

/// A wait looks again this often, because a domain's death fires no watch on its nodes.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

pub type Connection = Client<Wire>;

/// Lets the XenStore client run over any [`StoreTransport`].
pub struct Wire(Box<dyn StoreTransport>);

impl Transport for Wire {
    fn send(&mut self, message: &[u8]) -> std::result::Result<(), xenstore_client::Error> {
        self.0.send(message)
    }

    fn receive(
        &mut self,
        buffer: &mut [u8],
        wait: bool,
    ) -> std::result::Result<usize, xenstore_client::Error> {
        self.0.receive(buffer, wait)
    }
}

#[derive(Clone)]
pub struct Store {
    xenstore: Arc<dyn XenStore>,
    clock: Arc<dyn Clock>,
}

impl Store {
    pub fn new(xenstore: Arc<dyn XenStore>, clock: Arc<dyn Clock>) -> Self {
        Self { xenstore, clock }
    }

    pub fn connect(&self) -> Result<Connection> {
        Ok(Client::new(Wire(self.xenstore.connect()?)))
    }

    /// Calls `look` at each change under `path` until it finds something, or `timeout` has passed.
    pub fn wait_for<R>(
        &self,
        path: &str,
        timeout: Duration,
        mut look: impl FnMut(&mut Connection) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let (deadline, mut store) = (self.clock.now() + timeout, self.connect()?);
        // A new watch fires at once.
        store.watch(path, "wait")?;
        loop {
            next_event(&mut store, LOOK_AGAIN)?;
            let is_late = self.clock.now() >= deadline;
            match look(&mut store)? {
                None if !is_late => {}
                found => return Ok(found),
            }
        }
    }
}

/// Returns the connection's next event, or `None` if there is none within `timeout`.
pub fn next_event(store: &mut Connection, timeout: Duration) -> Result<Option<Event>> {
    if !store.has_events() {
        store.transport().0.wait(timeout)?;
    }
    Ok(store.poll_event()?)
}

/// Reads a node that another domain writes. One that is unreadable or malformed counts as absent.
pub fn read_foreign<V: FromStr>(store: &mut Connection, path: &str) -> Result<Option<V>> {
    match store.read_as(path) {
        Err(xenstore_client::Error::BadValue(_)) => Ok(None),
        Err(error) if error.errno() == Some(Errno::Denied) => Ok(None),
        other => Ok(other?),
    }
}
