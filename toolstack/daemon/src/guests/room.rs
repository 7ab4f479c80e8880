//! Whether there is room for one more guest, on the host and within this Toolstack's limits.

use xen_abi::{Class, DomId, PAGE_SIZE};

use crate::error::{Result, refusal};
use crate::{Toolstack, mib};

impl Toolstack {
    /// Xen enforces all of this. Asking first gives a better message, and no domain is made.
    pub fn check_room(&self, config: &xoar_config::Guest) -> Result<()> {
        self.require_open()?;
        let (toolstack, host) = (self.xen.info(self.domid)?, self.xen.host()?);
        let owned = |domid: Option<DomId>| domid == Some(self.domid);
        // Only the limits need the list, and the roster lacks guests that are being built.
        let limited = toolstack.identity.max_guests != 0 || toolstack.identity.max_guest_pages != 0;
        let domains = if limited { self.domains()? } else { Vec::new() };
        let guests = domains.iter().filter(|info| owned(info.owner()));
        let room = Room {
            free_mib: mib(host.free_pages),
            service_mib: mib(host.service_pages + host.snapshot_pages),
            guests: guests.clone().filter(|info| info.class() == Class::Guest).count() as u32,
            guest_mib: mib(guests.map(|info| u64::from(info.identity.memory_pages)).sum()),
            max_guests: toolstack.identity.max_guests,
            max_guest_mib: mib(toolstack.identity.max_guest_pages.into()),
        };
        let asked = u64::from(config.memory()) + u64::from(self.qemu_memory(config)?);
        room.check(&self.settings.name, &config.name, asked, config.vcpu_count())
    }
}

/// What there is for one more guest. A limit of 0 is none.
#[derive(Default)]
struct Room {
    free_mib: u64,
    service_mib: u64,
    guests: u32,
    guest_mib: u64,
    max_guests: u32,
    max_guest_mib: u64,
}

impl Room {
    fn check(&self, toolstack: &str, guest: &str, asked: u64, vcpus: u32) -> Result<()> {
        let Self { free_mib, service_mib, guests, guest_mib, max_guests, max_guest_mib } = *self;
        if max_guests != 0 && guests >= max_guests {
            return Err(refusal!(
                Exhausted,
                "{toolstack} has reached its limit of {max_guests} guests; \
                 stop one, or raise max_guests"
            ));
        }
        if max_guest_mib != 0 && guest_mib + asked > max_guest_mib {
            return Err(refusal!(
                Exhausted,
                "{guest} asks for {asked} MiB, and {toolstack}'s guests have {guest_mib} of its \
                 limit of {max_guest_mib} MiB; stop one, or raise max_guest_memory"
            ));
        }
        // libxl's estimate of what Xen needs beside a guest's own memory.
        let overhead = u64::from(vcpus) + (asked * PAGE_SIZE as u64).div_ceil(1 << 20);
        if asked + overhead > free_mib {
            return Err(refusal!(
                Exhausted,
                "not enough memory: {guest} asks for {asked} MiB and Xen needs {overhead} more \
                 for it, but {free_mib} MiB are free; service VMs hold {service_mib} MiB"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_refuses_just_past_its_edge_and_says_which_it_is() {
        let host = Room { free_mib: 258, service_mib: 200, ..Room::default() };
        let refusal = |room: &Room, mib| room.check("t", "g", mib, 1).unwrap_err().to_string();
        assert!(host.check("t", "g", 256, 1).is_ok());
        assert!(refusal(&host, 257).contains("258 MiB are free; service VMs hold 200 MiB"));

        let tenant = Room { guests: 1, guest_mib: 64, max_guests: 2, max_guest_mib: 96, ..host };
        assert!(tenant.check("t", "g", 32, 1).is_ok());
        assert!(refusal(&tenant, 33).contains("64 of its limit of 96 MiB"));
        assert!(refusal(&Room { guests: 2, ..tenant }, 1).contains("limit of 2 guests"));
    }
}
