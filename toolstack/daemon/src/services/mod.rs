//! Service VMs: which there are, and their status. Xen decides which ones this Toolstack sees, and
//! which it may act on.
//!
//! Listing, holding and releasing need no XenStore, which may be the VM that is held.

mod control;
mod logs;
mod privileges;
mod upgrade;

use xen_abi::{Class, Errno, Info, Policy, sys};
use xoar_api::{RestartPolicy, Rollbacks, Service};

use crate::error::{Error, Result, refusal};
use crate::{Toolstack, is_called, mib};

fn policy(info: &Info) -> RestartPolicy {
    match info.policy() {
        Policy::None => RestartPolicy::None,
        Policy::Timer => RestartPolicy::Timer,
        Policy::Event => RestartPolicy::Event,
    }
}

/// Why Xen would not act on a service VM.
fn explain(errno: Errno, info: &Info) -> Error {
    let name = info.name();
    match errno {
        Errno::ESRCH | Errno::EPERM | Errno::EACCES => refusal!(
            Forbidden,
            "only the host's Toolstack, or one that has {name} to itself, may do that to it"
        ),
        Errno::ENOENT if info.policy() == Policy::None => {
            refusal!(Conflict, "{name} has no snapshot; give it a restart_policy")
        }
        Errno::ENOENT => refusal!(Conflict, "{name} has not taken its snapshot yet; try again"),
        Errno::EBUSY if info.is(sys::XOAR_STATE_held) => {
            refusal!(Conflict, "{name} is held; `xoar service release {name}` lets it go on")
        }
        Errno::EBUSY => refusal!(Conflict, "{name} is being restarted or upgraded; try again"),
        _ => Error::from(errno).about(name),
    }
}

impl Toolstack {
    fn service_domains(&self) -> Result<Vec<Info>> {
        let mut domains = self.domains()?;
        domains.retain(|info| info.class() != Class::Guest);
        Ok(domains)
    }

    pub fn find_service(&self, name: &str) -> Result<Info> {
        let all = self.service_domains()?;
        all.iter().copied().find(|info| is_called(info, name)).ok_or_else(|| {
            let known = Vec::from_iter(all.iter().map(Info::name)).join(", ");
            refusal!(NotFound, "there is no service VM `{name}`; there are: {known}")
        })
    }

    pub fn describe_service(&self, info: &Info) -> Service {
        let name_of = |&domid| {
            self.xen.info(domid).map_or_else(|_| format!("{domid}"), |info| info.name().into())
        };
        let restarts = &info.restarts;
        Service {
            name: info.name().into(),
            domid: info.domid,
            serial: info.serial,
            class: info.class().name().into(),
            memory_mib: mib(info.identity.memory_pages.into()),
            vcpus: info.vcpus,
            state: crate::domain::state(info),
            cpu_ns: info.cpu_ns,
            version: info.version().into(),
            image_hash: hex::encode(info.identity.image_hash),
            policy: policy(info),
            policy_ms: info.identity.policy_ms,
            has_snapshot: info.is(sys::XOAR_STATE_snapshot),
            restarts: restarts.count,
            rollbacks: Rollbacks {
                crashes: restarts.crashes,
                last_cause: info.last_cause().name().into(),
                last_downtime_ns: restarts.last_ns,
                total_downtime_ns: restarts.total_ns,
                last_pages: restarts.last_pages,
                pages_restored: restarts.pages_restored,
                retained_pages: restarts.retained_pages,
                reserved_pages: restarts.reserved_pages,
            },
            requests: None,
            constraint_group: info.group().map(String::from),
            linked_guests: info.linked_guests,
            delegated_to: info.delegates().iter().map(name_of).collect(),
            devices: info.devices().map(|device| device.to_string()).collect(),
        }
    }

    pub fn services(&self) -> Result<Vec<Service>> {
        Ok(self.service_domains()?.iter().map(|info| self.describe_service(info)).collect())
    }

    pub fn service(&self, name: &str) -> Result<Service> {
        let info = self.find_service(name)?;
        let mut service = self.describe_service(&info);
        if info.class() == Class::XenstoreLogic && self.host_controls && !self.store_is_held()? {
            service.requests = self.store_total("requests")?;
        }
        Ok(service)
    }

    pub fn store_is_held(&self) -> Result<bool> {
        let is_store =
            |info: &Info| matches!(info.class(), Class::XenstoreLogic | Class::XenstoreState);
        Ok(self.domains()?.iter().any(|info| is_store(info) && info.is(sys::XOAR_STATE_held)))
    }
}
