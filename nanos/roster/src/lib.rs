//! The domains that a service VM sees, kept up to date without asking Xen about every guest.
//! Trusts Xen. A domain can have only one, since a refresh takes Xen's list of changes.
#![no_std]

extern crate alloc;

use alloc::collections::{BTreeMap, BTreeSet};

use xen_abi::{DomId, Errno, Hypercall, Info, Result, Xen, sys};

/// A guest is described as at its last `VIRQ_DOM_EXC`: its sealing, a link, a rename or its end.
/// So its CPU time and whether it is paused are stale. Service VMs are read at every refresh.
#[derive(Default)]
pub struct Roster(Option<BTreeMap<DomId, Info>>);

impl Roster {
    /// Returns the domains by rising id. The first call lists them all, as does one after an error.
    pub fn refresh(&mut self, xen: &Xen<impl Hypercall>) -> Result<&BTreeMap<DomId, Info>> {
        let known = self.0.take();
        let mut due = xen.take_changed().collect::<Result<BTreeSet<_>>>()?;
        let Some(mut known) = known else {
            let all = xen.domains().map(|info| info.map(|info| (info.domid, info)));
            return Ok(self.0.insert(all.collect::<Result<_>>()?));
        };
        // Only its owner hears that a dying domain has gone.
        let unannounced = |info: &&Info| info.owner().is_none() || info.is(sys::XOAR_STATE_dying);
        due.extend(known.values().filter(unannounced).map(|info| info.domid));
        for domid in due {
            match xen.info(domid) {
                Ok(info) => known.insert(domid, info),
                Err(Errno::ESRCH) => known.remove(&domid),
                Err(errno) => return Err(errno),
            };
        }
        Ok(self.0.insert(known))
    }
}
