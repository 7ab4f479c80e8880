//! Restarts, holds and releases service VMs.

use xen_abi::{Errno, Info, sys};
use xenstore_client::path::home;
use xoar_api::{Service, ServiceAction};

use super::explain;
use crate::error::{Result, refusal};
use crate::{PATIENCE, Toolstack, is_driver, store};

impl Toolstack {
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
}
