//! Ways to use XenStore that several parts need. Guests and backends may have written anything
//! to the nodes that are read here, so every wait and every walk is bounded.

use std::time::{Duration, Instant};

use xenstore_client::{Errno, path::home};
use xoar_api::{StoreCounters, StoreNode};

use crate::Toolstack;
use crate::error::{Result, refusal};

pub type Store = xenstore_client::Client<xenstore_client::Xenbus>;

/// A wait looks again this often, since a domain's death fires no watch on its nodes.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
const MAX_DUMP_BYTES: usize = 4 << 20;
const COUNTERS: &str = "/tool/xenstored";
/// The nodes there that the host's Toolstack reads, and what they count.
pub const TOTALS: [(&str, &str); 5] = [
    ("requests", "Requests served"),
    ("clients", "Domains with a connection"),
    ("nodes", "Nodes"),
    ("watches", "Watches"),
    ("transactions", "Open transactions"),
];

/// How often one of XenStore's quotas has stopped a VM.
pub struct QuotaRefusal {
    pub vm: String,
    pub quota: String,
    pub count: u64,
}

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

impl Toolstack {
    /// The subtree at `root`, or everything that this Toolstack may read.
    pub fn dump_store(&self, root: Option<String>) -> Result<Vec<StoreNode>> {
        let asked = root.filter(|root| root != "/");
        let mut todo = match &asked {
            Some(root) => vec![root.trim_end_matches('/').to_owned()],
            None => self.readable_roots()?,
        };
        let (mut store, mut nodes, mut bytes) = (Store::open()?, Vec::new(), 0);
        while let Some(path) = todo.pop() {
            let value = match store.read(&path) {
                Ok(Some(value)) => String::from_utf8_lossy(&value.opaque()).into_owned(),
                Ok(None) => continue,
                Err(error) if error.errno() == Some(Errno::Denied) => {
                    if asked.as_ref() == Some(&path) {
                        return Err(refusal!(Forbidden, "{error}"));
                    }
                    continue;
                }
                Err(error) if error.errno() == Some(Errno::Invalid) => {
                    return Err(refusal!(Invalid, "{path:?} is not a XenStore path"));
                }
                Err(error) => return Err(error.into()),
            };
            bytes += size_of::<StoreNode>() + path.len() + value.len();
            if bytes > MAX_DUMP_BYTES {
                return Err(refusal!(TooLarge, "over {MAX_DUMP_BYTES} bytes; name a subtree"));
            }
            let mut children = store.directory(&path)?;
            children.sort();
            todo.extend(children.iter().rev().map(|child| format!("{path}/{child}")));
            nodes.push(StoreNode { path, value });
        }
        match asked {
            Some(root) if nodes.is_empty() => {
                Err(refusal!(NotFound, "there is no node {root:?} that this Toolstack may read"))
            }
            _ => Ok(nodes),
        }
    }

    /// In falling order.
    fn readable_roots(&self) -> Result<Vec<String>> {
        let mut roots = Vec::new();
        for domain in self.domains()?.iter().rev() {
            let home = home(domain.domid);
            if domain.domid == self.domid || domain.owner() == Some(self.domid) {
                roots.push(home);
            } else {
                roots.extend([format!("{home}/status"), format!("{home}/backend")]);
            }
        }
        Ok(roots)
    }

    pub fn store_counters(&self) -> Result<StoreCounters> {
        let totals = TOTALS.iter().map(|(name, _)| name.to_string()).zip(self.store_totals()?);
        let refusals = self.quota_refusals()?.into_iter();
        let named = |it: QuotaRefusal| (format!("refusals/{}/{}", it.vm, it.quota), it.count);
        Ok(totals.chain(refusals.map(named)).collect())
    }

    /// In the order of [`TOTALS`]. A Toolstack without the host-wide controls gets none.
    pub fn store_totals(&self) -> Result<Vec<u64>> {
        let shown = TOTALS.iter().filter(|_| self.host_controls);
        shown.map(|(name, _)| Ok(self.store_total(name)?.unwrap_or(0))).collect()
    }

    pub fn store_total(&self, name: &str) -> Result<Option<u64>> {
        read_foreign(&mut Store::open()?, &format!("{COUNTERS}/{name}"))
    }

    pub fn quota_refusals(&self) -> Result<Vec<QuotaRefusal>> {
        let node = Store::open()?.read(&format!("{COUNTERS}/refusals"))?;
        let lines = node.map(|lines| lines.opaque()).unwrap_or_default();
        let read = |line: &str| {
            let (domid, rest) = line.split_once(' ')?;
            let (count, quota) = rest.split_once(' ')?;
            let vm = self.xen.info(domid.parse().ok()?).ok()?.name().into();
            Some(QuotaRefusal { vm, quota: quota.into(), count: count.parse().ok()? })
        };
        Ok(String::from_utf8_lossy(&lines).lines().filter_map(read).collect())
    }
}
