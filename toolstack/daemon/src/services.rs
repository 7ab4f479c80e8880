//! Service VMs: their status, restarts and logs. Xen decides which ones this Toolstack sees, and
//! which it may act on.
//!
//! Listing, holding and releasing need no XenStore, which may be the VM that is held.

use xen_abi::{Class, Errno, Info, Policy, sys};
use xenstore_client::path::home;
use xoar_api::{Denial, Privileges, RestartPolicy, Rollbacks, Service, ServiceAction, ServiceLogs};

use crate::error::{Error, Result, refusal};
use crate::{PATIENCE, Toolstack, is_called, is_driver, mib, store};

/// They are gone, and what they wrote is in Xen's log.
const BOOT_VMS: [&str; 2] = ["bootstrapper", "pciback"];

fn policy(info: &Info) -> RestartPolicy {
    match info.policy() {
        Policy::None => RestartPolicy::None,
        Policy::Timer => RestartPolicy::Timer,
        Policy::Event => RestartPolicy::Event,
    }
}

/// Why Xen would not act on a service VM.
pub fn explain(errno: Errno, info: &Info) -> Error {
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

    pub fn act_on_service(&self, info: &Info, action: ServiceAction) -> Result<Service> {
        let done = match action {
            ServiceAction::Restart => self.xen.rollback(info.domid),
            ServiceAction::Hold => self.xen.hold(info.domid),
            ServiceAction::Release => self.xen.release(info.domid),
        };
        done.map_err(|errno| explain(errno, info))?;
        if action == ServiceAction::Restart && is_driver(info) && !self.store_is_held()? {
            self.wait_until_serving(info)?;
        }
        Ok(self.describe_service(&self.xen.info(info.domid)?))
    }

    /// The API could not release a VM that it depends on.
    pub fn check_holdable(&self, info: &Info) -> Result<()> {
        if info.domid == self.domid || info.name() == self.settings.service.management.backend {
            return Err(refusal!(
                Conflict,
                "this Toolstack's API needs {}, so nothing could release it; \
                 hold it from the serial line, or from a Toolstack on another NetBack",
                info.name()
            ));
        }
        Ok(())
    }

    /// Waits until a driver VM has announced a later life than the one in `before`.
    fn wait_until_serving(&self, before: &Info) -> Result<()> {
        let path = format!("{}/status/ready", home(before.domid));
        let ready = store::wait_for(&path, PATIENCE, |store| {
            let life = store::read_foreign::<u64>(store, &path)?;
            Ok(life.filter(|life| *life > before.restarts.count))
        })?;
        ready.map(drop).ok_or_else(|| {
            refusal!(Timeout, "{0} has not come back; see `xoar service logs {0}`", before.name())
        })
    }

    /// Checks that this Toolstack can restart itself, and returns what does so.
    pub fn begin_own_restart(&self, info: &Info) -> Result<impl FnOnce() + '_> {
        self.require_open()?;
        if !info.is(sys::XOAR_STATE_snapshot) {
            return Err(explain(Errno::ENOENT, info));
        }
        Ok(|| {
            if let Err(errno) = self.xen.rollback(self.domid) {
                linux_agent::log!("Xen did not restart this Toolstack: {errno}");
            }
        })
    }

    /// A QemuVM's log is its guest's serial port, so it is given only `with_guests`.
    pub fn service_logs(&self, name: &str, with_guests: bool) -> Result<ServiceLogs> {
        if BOOT_VMS.contains(&name) && self.host_controls {
            return Ok(ServiceLogs { text: self.lines_in_dmesg(name)?, denials: Vec::new() });
        }
        let info = self.find_service(name)?;
        if info.class() == Class::Qemu && !with_guests {
            let why = "only an administrator's certificate reads that";
            return Err(refusal!(Forbidden, "the log of {name} is a guest's console; {why}"));
        }
        let denials = self.xen.denials(info.domid).map_err(|errno| explain(errno, &info))?;
        let denials = denials.map(|denial| Denial {
            permission: denial.permission().into(),
            count: denial.count,
            unrelated: denial.unrelated != 0,
            missing: flask_policy::missing_permit(denial.permission())
                .filter(|_| denial.unrelated == 0),
        });
        // A VM writes to its console ring, or to Xen's log, or to both.
        let mut text =
            if self.host_controls { self.lines_in_dmesg(info.name())? } else { String::new() };
        if let Some(console) = self.console.as_ref().filter(|_| info.console_port != 0) {
            text += &String::from_utf8_lossy(&console.history(info.serial)?);
        }
        Ok(ServiceLogs { text, denials: denials.collect() })
    }

    fn lines_in_dmesg(&self, name: &str) -> Result<String> {
        let (log, prefix) = (self.dmesg()?.text, format!("({name}) "));
        Ok(log.split_inclusive('\n').filter_map(|line| line.strip_prefix(&prefix)).collect())
    }

    pub fn privileges(&self) -> Result<Vec<Privileges>> {
        let mut rows = Vec::new();
        for info in self.service_domains()? {
            let service = self.describe_service(&info);
            let planned = self.settings.service.services.iter().find(|vm| match info.class() {
                Class::Qemu => vm.class == service.class,
                _ => vm.name == service.name,
            });
            let Some(planned) = planned else { continue };
            let named = |permitted: bool| {
                let chosen = planned
                    .privileges
                    .iter()
                    .filter(|p| p.reason.contains("serviceVM block") == permitted);
                chosen.map(|privilege| privilege.hypercall.clone()).collect()
            };
            rows.push(Privileges {
                name: service.name,
                class: service.class,
                class_operations: named(false),
                permitted_hypercalls: named(true),
                devices: service.devices,
                delegated_to: service.delegated_to,
                policy: service.policy,
                policy_ms: service.policy_ms,
            });
        }
        Ok(rows)
    }
}
