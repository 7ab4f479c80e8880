//! The counters that XenStore-State publishes about itself.

use xoar_api::StoreCounters;

use super::{Store, read_foreign};
use crate::Toolstack;
use crate::error::Result;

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

impl Toolstack {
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
