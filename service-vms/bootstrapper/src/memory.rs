//! Tells whether the machine has the memory for the plan, before any of it is built.

use domain_builder::PAGES_PER_MIB;
use host_plan::{Plan, Policy};
use nanos::XEN;

use crate::error::{Error, cannot};

/// What Xen needs for each VM's page tables and its own records, roughly.
const OVERHEAD_MIB: u64 = 2;

/// Xen keeps a part of the archive for the Builder.
pub fn check(plan: &Plan, archive_bytes: usize) -> Result<(), Error> {
    let copies = |policy| if policy == Policy::None { 1 } else { 2 };
    let vms = plan.vms.iter().map(|vm| copies(vm.policy) * u64::from(vm.memory_mib) + OVERHEAD_MIB);
    let needed = vms.sum::<u64>() + (archive_bytes as u64 >> 20);
    let host = XEN.host().map_err(cannot("inspect", "the host"))?;
    let free = host.free_pages / u64::from(PAGES_PER_MIB);
    if needed > free { Err(Error::Memory { needed, free }) } else { Ok(()) }
}
