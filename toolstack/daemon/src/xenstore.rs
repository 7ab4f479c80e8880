//! Shows XenStore to the API's clients: a part of its tree, and the counters that XenStore-State
//! publishes about itself. Guests have written the tree, so the walk is bounded.

use xenstore_client::Errno;
use xenstore_client::path::{COUNTERS, home};
use xoar_api::{StoreCounters, StoreNode};
use xoar_guests::store::read_foreign;

use crate::error::{Error, Result};
use crate::vm::Vm;

const MAX_DUMP_BYTES: usize = 4 << 20;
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

pub fn counters(vm: &Vm) -> Result<StoreCounters> {
    let totals = TOTALS.iter().map(|(name, _)| name.to_string()).zip(totals(vm)?);
    let named = |it: QuotaRefusal| (format!("refusals/{}/{}", it.vm, it.quota), it.count);
    Ok(totals.chain(quota_refusals(vm)?.into_iter().map(named)).collect())
}

/// Returns them in the order of [`TOTALS`]. A Toolstack without the host-wide controls gets none.
pub fn totals(vm: &Vm) -> Result<Vec<u64>> {
    let shown = TOTALS.iter().filter(|_| vm.has_host_controls());
    shown.map(|(name, _)| Ok(total(vm, name)?.unwrap_or(0))).collect()
}

pub fn total(vm: &Vm, name: &str) -> Result<Option<u64>> {
    Ok(read_foreign(&mut vm.store().connect()?, &format!("{COUNTERS}/{name}"))?)
}

pub fn quota_refusals(vm: &Vm) -> Result<Vec<QuotaRefusal>> {
    let node = vm.store().connect()?.read(&format!("{COUNTERS}/refusals"))?;
    let lines = node.map(|lines| lines.opaque()).unwrap_or_default();
    let read = |line: &str| {
        let (domid, rest) = line.split_once(' ')?;
        let (count, quota) = rest.split_once(' ')?;
        let vm = vm.xen().info(domid.parse().ok()?).ok()?.name().into();
        Some(QuotaRefusal { vm, quota: quota.into(), count: count.parse().ok()? })
    };
    Ok(String::from_utf8_lossy(&lines).lines().filter_map(read).collect())
}

/// Returns the subtree at `root`, or else everything that this Toolstack may read.
pub fn dump(vm: &Vm, root: Option<String>) -> Result<Vec<StoreNode>> {
    let asked = root.filter(|root| root != "/");
    let mut todo = match &asked {
        Some(root) => vec![root.trim_end_matches('/').to_owned()],
        None => readable_roots(vm)?,
    };
    let (mut store, mut nodes, mut bytes) = (vm.store().connect()?, Vec::new(), 0);
    while let Some(path) = todo.pop() {
        let value = match store.read(&path) {
            Ok(Some(value)) => String::from_utf8_lossy(&value.opaque()).into_owned(),
            Ok(None) => continue,
            Err(error) => match error.errno() {
                Some(Errno::Denied) if asked.as_ref() != Some(&path) => continue,
                Some(Errno::Denied) => return Err(Error::NodeDenied(error)),
                Some(Errno::Invalid) => return Err(Error::BadStorePath(path)),
                _ => return Err(error.into()),
            },
        };
        bytes += size_of::<StoreNode>() + path.len() + value.len();
        if bytes > MAX_DUMP_BYTES {
            return Err(Error::DumpTooLarge(MAX_DUMP_BYTES));
        }
        let mut children = store.directory(&path)?;
        children.sort();
        todo.extend(children.iter().rev().map(|child| format!("{path}/{child}")));
        nodes.push(StoreNode { path, value });
    }
    match asked {
        Some(root) if nodes.is_empty() => Err(Error::NoSuchNode(root)),
        _ => Ok(nodes),
    }
}

/// Returns them in falling order.
fn readable_roots(vm: &Vm) -> Result<Vec<String>> {
    let mut roots = Vec::new();
    for domain in vm.all_domains()?.iter().rev() {
        let home = home(domain.domid);
        if domain.domid == vm.id() || domain.owner() == Some(vm.id()) {
            roots.push(home);
        } else {
            roots.extend([format!("{home}/status"), format!("{home}/backend")]);
        }
    }
    Ok(roots)
}
