//! The areas that a VM registers by physical address, which Xen then keeps mapped and writes.

use core::time::Duration;

use nanos::abi::sys;
use nanos::{Errno, PAGE_SIZE, XEN, memory, time};

/// Where each area is in its page.
const RUNSTATE: usize = 0;
const TIME: usize = 1024;
const VCPU_INFO: usize = 2048;

/// A page of ordinary memory, whose address is also its physical address.
pub struct Areas(*const u8);

fn register(command: u32, argument: [usize; 2]) -> Result<(), Errno> {
    let arguments = [command as usize, 0, argument.as_ptr().expose_provenance()];
    // SAFETY: each caller gives no address, or one in a page that holds no Rust value.
    unsafe { XEN.raw(sys::__HYPERVISOR_vcpu_op, arguments) }.map(drop)
}

impl Areas {
    pub fn new() -> Result<Self, Errno> {
        Ok(Self(memory::allocate(1)?.as_ptr()))
    }

    pub fn register(&self) -> Result<(), Errno> {
        let page = self.0.expose_provenance();
        register(sys::VCPUOP_register_runstate_phys_area, [page + RUNSTATE, 0])?;
        register(sys::VCPUOP_register_vcpu_time_phys_area, [page + TIME, 0])
    }

    /// nanOS hears of no event after this.
    pub fn register_vcpu_info(&self) -> Result<(), Errno> {
        register(sys::VCPUOP_register_vcpu_info, [self.0.addr() / PAGE_SIZE, VCPU_INFO])
    }

    /// Whether Xen writes the runstate, the time and the `vcpu_info` here when they change.
    pub fn written(&self) -> Result<[bool; 3], Errno> {
        let read = || {
            // SAFETY: all three are inside the page.
            [RUNSTATE, TIME, VCPU_INFO]
                .map(|at| unsafe { self.0.add(at).cast::<[u8; 64]>().read_volatile() })
        };
        let before = read();
        time::sleep(Duration::from_millis(20));
        // Giving up the time area at a virtual address makes Xen write the time everywhere.
        register(sys::VCPUOP_register_vcpu_time_memory_area, [0; 2])?;
        let after = read();
        Ok([0, 1, 2].map(|area| before[area] != after[area]))
    }
}
