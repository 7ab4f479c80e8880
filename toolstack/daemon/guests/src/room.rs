//! Whether there is room for one more guest, on the host and within the Toolstack's limits.
//!
//! Xen enforces all of this. Asking first gives a better message, and no domain is made.

use xen_abi::{HostInfo, Info, PAGE_SIZE};

use crate::domain::mib;
use crate::error::{Error, Result};
use crate::reservations::Usage;

/// A limit of 0 is no limit.
#[derive(Clone, Copy, Default)]
pub struct Room<'a> {
    toolstack: &'a str,
    free_mib: u64,
    service_mib: u64,
    max_guests: u32,
    max_guest_mib: u64,
}

impl<'a> Room<'a> {
    pub fn new(toolstack: &'a Info, host: &HostInfo) -> Self {
        Self {
            toolstack: toolstack.name(),
            free_mib: mib(host.free_pages),
            service_mib: mib(host.service_pages + host.snapshot_pages),
            max_guests: toolstack.identity.max_guests,
            max_guest_mib: mib(toolstack.identity.max_guest_pages.into()),
        }
    }

    pub fn check(&self, others: Usage, guest: &str, asked_mib: u64, vcpus: u32) -> Result<()> {
        let Self { free_mib, service_mib, max_guests, max_guest_mib: limit_mib, .. } = *self;
        let (guest, toolstack, used_mib) = (guest.into(), self.toolstack.into(), others.memory_mib);
        if max_guests != 0 && others.guests >= max_guests as usize {
            return Err(Error::GuestLimit { toolstack, limit: max_guests });
        }
        if limit_mib != 0 && used_mib + asked_mib > limit_mib {
            return Err(Error::MemoryLimit { guest, toolstack, asked_mib, used_mib, limit_mib });
        }
        // This is libxl's estimate of what Xen needs beside a guest's own memory.
        let overhead_mib = u64::from(vcpus) + (asked_mib * PAGE_SIZE as u64).div_ceil(1 << 20);
        if asked_mib + overhead_mib > free_mib {
            return Err(Error::HostMemory {
                guest,
                asked_mib,
                overhead_mib,
                free_mib,
                service_mib,
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_refuses_just_past_its_edge_and_says_which_it_is() {
        let verdict = |room: Room, guests, mib| {
            room.check(Usage { guests, memory_mib: 64 }, "g", mib, 1).map_err(|it| it.to_string())
        };
        let host = Room { free_mib: 258, service_mib: 200, ..Room::default() };
        assert_eq!(verdict(host, 1, 256), Ok(()));
        assert!(
            verdict(host, 1, 257).unwrap_err().contains("258 MiB are free; service VMs hold 200")
        );

        let tenant = Room { max_guests: 2, max_guest_mib: 96, ..host };
        assert_eq!(verdict(tenant, 1, 32), Ok(()));
        assert!(verdict(tenant, 1, 33).unwrap_err().contains("64 of its limit of 96 MiB"));
        assert!(verdict(tenant, 2, 1).unwrap_err().contains("limit of 2 guests"));
    }
}
