//! Keeps a thread and its events on one vCPU, so that no event has to cross to another.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Counts the vCPUs that Linux runs on. Call it from a thread that is not pinned.
pub fn count() -> io::Result<usize> {
    Ok(sched_getaffinity(None)?.count() as usize)
}

/// Keeps the calling thread, and those that it starts, on one vCPU.
pub fn pin(vcpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(vcpu);
    Ok(sched_setaffinity(None, &set)?)
}

/// Sends the events of all ports that are bound from now on to one vCPU.
pub fn steer_new_ports(vcpu: usize) -> io::Result<()> {
    match fs::write("/proc/irq/default_smp_affinity", format!("{:x}", 1_u32 << vcpu)) {
        // The kernel for one vCPU has no such file.
        Err(error) if vcpu == 0 && error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
