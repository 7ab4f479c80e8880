//! The host's orderly end: first every Toolstack's guests, then the audit log, then the power.
//! BlkBack flushes a disk when its guest goes.
//!
//! The host's Toolstack cannot touch other tenants' guests, so it asks their Toolstacks through
//! XenStore. They trust that request, and it waits for them only so long.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_agent::log;
use xen_abi::{Class, sys};
use xenstore_client::{Permission, path::home};
use xoar_api::PowerAction;
use xoar_guests::Guests;
use xoar_guests::services::ServiceVm;
use xoar_guests::store::read_foreign;

use crate::audit::log::AuditLog;
use crate::error::{Error, Result};
use crate::vm::{Vm, spawn_vital};

pub const DEFAULT_GRACE: Duration = Duration::from_secs(60);
const MAX_GRACE: Duration = Duration::from_secs(3600);
/// How long another Toolstack has after the grace, to destroy the guests that are left.
const CLEARING_UP: Duration = Duration::from_secs(20);
/// This node of the host's Toolstack is empty, or holds the guests' grace in milliseconds.
const REQUEST: &str = "control/host-shutdown";
/// This node of any other Toolstack holds 1 once its guests are gone.
const DONE: &str = "status/guests-stopped";

pub struct Power {
    vm: Arc<Vm>,
    guests: Arc<Guests>,
    audit: Arc<AuditLog>,
}

impl Power {
    /// Sets up this Toolstack's end of the request.
    pub fn start(vm: &Arc<Vm>, guests: &Arc<Guests>, audit: &Arc<AuditLog>) -> Result<Arc<Self>> {
        let power = Arc::new(Self { vm: vm.clone(), guests: guests.clone(), audit: audit.clone() });
        if vm.has_host_controls() {
            let readers = power.other_toolstacks().map(|other| Permission::read(other.domain.id));
            let rights = Vec::from_iter([Permission::owner(vm.id())].into_iter().chain(readers));
            let mut store = vm.store().connect()?;
            store.write(REQUEST, "")?;
            store.set_permissions(REQUEST, &rights)?;
        } else {
            spawn_vital(&power, |power| power.follow_host())?;
        }
        Ok(power)
    }

    /// Stops new work, and returns what ends the host.
    pub fn begin(self: &Arc<Self>, request: xoar_api::Power) -> Result<impl FnOnce() + use<>> {
        self.vm.require_host_controls("power the host off")?;
        let domains = self.vm.all_domains()?;
        if let Some(held) = domains.iter().find(|info| info.is(sys::XOAR_STATE_held)) {
            return Err(Error::HeldAtPowerOff(held.name().into()));
        }
        if !request.force {
            self.audit.require_room_to_close(domains.len())?;
        }
        if self.guests.set_shutting_down(true) {
            return Err(Error::ShuttingDownAlready);
        }
        let grace = request.grace_ms.map_or(DEFAULT_GRACE, Duration::from_millis).min(MAX_GRACE);
        let reason = match request.action {
            PowerAction::Poweroff => sys::SHUTDOWN_poweroff,
            PowerAction::Reboot => sys::SHUTDOWN_reboot,
        };
        let power = self.clone();
        Ok(move || {
            log!("xoar: the host is shutting down");
            if let Err(error) = power.stop_all_guests(grace) {
                log!("cannot stop every guest: {error}");
            }
            power.audit.close();
            if let Err(errno) = power.vm.xen().power(reason) {
                linux_agent::crash(&anyhow::anyhow!("Xen did not end the host: {errno}"));
            }
        })
    }

    fn other_toolstacks(&self) -> impl Iterator<Item = &ServiceVm> {
        let all = self.vm.services().all().iter();
        all.filter(|other| other.class == Class::Toolstack && other.domain.id != self.vm.id())
    }

    fn follow_host(&self) -> Result<Infallible> {
        let request = format!("{}/{REQUEST}", home(self.vm.settings().host_toolstack));
        let mut store = self.vm.store().connect()?;
        store.watch(&request, "power")?;
        loop {
            store.wait_event()?;
            let grace = read_foreign(&mut store, &request)?.map(Duration::from_millis);
            self.guests.set_shutting_down(grace.is_some());
            if let Some(grace) = grace {
                self.guests.stop_all(grace.min(MAX_GRACE));
            }
            store.write(DONE, if grace.is_some() { "1" } else { "0" })?;
        }
    }

    fn stop_all_guests(&self, grace: Duration) -> Result<()> {
        let (store, deadline) = (self.vm.store(), Instant::now() + grace + CLEARING_UP);
        store.connect()?.write(REQUEST, grace.as_millis().to_string())?;
        self.guests.stop_all(grace);
        for other in self.other_toolstacks() {
            let path = format!("{}/{DONE}", home(other.domain.id));
            let left = deadline.saturating_duration_since(Instant::now());
            let done = store.wait_for(&path, left, |store| {
                Ok(read_foreign::<u8>(store, &path)?.filter(|done| *done == 1))
            })?;
            if done.is_none() {
                log!("{} has not stopped its guests", other.name);
            }
        }
        Ok(())
    }
}
