//! What the store tells Toolstacks about itself, in nodes that are made up when they are read.

use crate::domain::Role;
use crate::notice::Reason;
use crate::rights::Viewer;
use crate::store::Store;
use alloc::{format, string::String, string::ToString};
use xenstore_wire::{DomId, PAYLOAD_MAX, path::COUNTERS};

impl Store {
    /// The value at `path`, if that is a counter which `reader` may see. The totals are the
    /// host's Toolstack's: the requests handed to Logic so far, and what all clients hold now.
    pub(crate) fn counter(&self, reader: DomId, path: &str) -> Option<String> {
        let name = path.strip_prefix(COUNTERS)?.strip_prefix('/')?;
        let Role::Toolstack { host } = self.clients.get(&reader)?.domain.role else { return None };
        let total = match name {
            "refusals" => return Some(self.refusals(&Viewer::new(&self.clients, reader)?, host)),
            _ if !host => return None,
            "requests" => return Some(self.requests.to_string()),
            "clients" => self.clients.len(),
            "nodes" => self.tree.count(),
            "watches" => self.watches.count(),
            "transactions" => self.clients.values().map(|client| client.transactions.len()).sum(),
            _ => return None,
        };
        Some(total.to_string())
    }

    /// A line `DOMID COUNT QUOTA` for each quota that has stopped one of the viewer's guests, or
    /// for the host's Toolstack a service VM. Lines that do not fit one reply are left out.
    fn refusals(&self, viewer: &Viewer, is_host: bool) -> String {
        let mut lines = String::new();
        for (&id, client) in &self.clients {
            let is_shown = viewer.manages(id) || is_host && !client.domain.is_guest();
            for (reason, count) in client.reported.iter().filter(|_| is_shown) {
                let Reason::Over(quota) = reason else { continue };
                let line = format!("{id} {count} {quota}\n");
                if lines.len() + line.len() < PAYLOAD_MAX {
                    lines += &line;
                }
            }
        }
        lines
    }
}
