//! The host's orderly end: every Toolstack's guests, then the audit log, then the power.
//! BlkBack flushes a disk when its guest goes.
//!
//! The host's Toolstack cannot touch other tenants' guests, so it asks their Toolstacks through
//! XenStore. They trust that request, and it waits for them only so long.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use linux_agent::log;
use xen_abi::{Class, Info, sys};
use xenstore_client::{Permission, path::home};
use xoar_api::{Power, PowerAction};

use crate::Toolstack;
use crate::error::{Result, refusal};
use crate::store::{self, Store, read_foreign};

const DEFAULT_GRACE: Duration = Duration::from_secs(60);
const MAX_GRACE: Duration = Duration::from_secs(3600);
/// How long another Toolstack has after the grace, to destroy the guests that are left.
const CLEARING_UP: Duration = Duration::from_secs(20);
/// In the home of the host's Toolstack: empty, or the guests' grace in milliseconds.
const REQUEST: &str = "control/host-shutdown";
/// In another Toolstack's home: 1 once its guests are gone.
const DONE: &str = "status/guests-stopped";

impl Toolstack {
    fn other_toolstacks(&self) -> Result<Vec<Info>> {
        let mut domains = self.domains()?;
        domains.retain(|info| info.class() == Class::Toolstack && info.domid != self.domid);
        Ok(domains)
    }

    /// Sets up this Toolstack's end of the request.
    pub fn prepare_for_power_off(&'static self) -> Result<()> {
        if !self.host_controls {
            return crate::spawn_vital(|| self.follow_host());
        }
        let readers = self.other_toolstacks()?.into_iter().map(|info| Permission::read(info.domid));
        let rights = Vec::from_iter([Permission::owner(self.domid)].into_iter().chain(readers));
        let mut store = Store::open()?;
        store.write(REQUEST, "")?;
        Ok(store.set_permissions(REQUEST, &rights)?)
    }

    fn follow_host(&self) -> Result<Infallible> {
        let request = format!("{}/{REQUEST}", home(self.settings.service.host_toolstack));
        let mut store = Store::open()?;
        store.watch(&request, "power")?;
        loop {
            store.wait_event()?;
            let grace = read_foreign(&mut store, &request)?.map(Duration::from_millis);
            self.closing.store(grace.is_some(), Ordering::SeqCst);
            if let Some(grace) = grace {
                self.stop_guests(grace.min(MAX_GRACE));
            }
            store.write(DONE, if grace.is_some() { "1" } else { "0" })?;
        }
    }

    /// Stops new work, and returns what ends the host.
    pub fn begin_power(&self, request: Power) -> Result<impl FnOnce() + '_> {
        self.require_host_controls("power the host off")?;
        if let Some(held) = self.domains()?.iter().find(|info| info.is(sys::XOAR_STATE_held)) {
            return Err(refusal!(
                Conflict,
                "{} is held, and guests may need it to shut down; release it first",
                held.name()
            ));
        }
        if !request.force {
            self.require_room_to_close_audit()?;
        }
        if self.closing.swap(true, Ordering::SeqCst) {
            return Err(refusal!(Conflict, "the host is shutting down already"));
        }
        let grace = request.grace_ms.map_or(DEFAULT_GRACE, Duration::from_millis).min(MAX_GRACE);
        let reason = match request.action {
            PowerAction::Poweroff => sys::SHUTDOWN_poweroff,
            PowerAction::Reboot => sys::SHUTDOWN_reboot,
        };
        Ok(move || {
            log!("xoar: the host is shutting down");
            if let Err(error) = self.stop_all_guests(grace) {
                log!("cannot stop every guest: {error}");
            }
            self.close_audit();
            if let Err(errno) = self.xen.power(reason) {
                linux_agent::crash(&anyhow::anyhow!("Xen did not end the host: {errno}"));
            }
        })
    }

    fn stop_all_guests(&self, grace: Duration) -> Result<()> {
        let deadline = Instant::now() + grace + CLEARING_UP;
        Store::open()?.write(REQUEST, grace.as_millis().to_string())?;
        self.stop_guests(grace);
        for other in self.other_toolstacks()? {
            let path = format!("{}/{DONE}", home(other.domid));
            let done =
                |store: &mut Store| Ok(read_foreign::<u8>(store, &path)?.filter(|n| *n == 1));
            if store::wait_for(&path, deadline.saturating_duration_since(Instant::now()), done)?
                .is_none()
            {
                log!("{} has not stopped its guests", other.name());
            }
        }
        Ok(())
    }
}
