//! Starts stored guests, on request and at the host's boot, and says which of them run.

use std::collections::BTreeMap;
use std::sync::Arc;

use linux_agent::log;
use xoar_api::{CreateGuest, Created, DefineGuest, EventKind, StoredGuest};
use xoar_guests::Guests;
use xoar_guests::device::Device;
use xoar_guests::sync::Monitor;

use super::configs::StoredConfigs;
use super::definition::Definition;
use crate::error::Result;
use crate::events::Events;
use crate::state::volume::RETRY;
use crate::vm::{Trouble, Vm};

/// This node holds how many guests autostart has dealt with in this boot, or [`FINISHED`].
const PROGRESS: &str = "toolstack/autostart";
const FINISHED: usize = usize::MAX;

pub struct Starter {
    vm: Arc<Vm>,
    configs: Arc<StoredConfigs>,
    guests: Arc<Guests>,
    events: Arc<Events>,
    /// Why autostart failed, by guest.
    failures: Monitor<BTreeMap<String, String>>,
}

impl Starter {
    pub fn new(
        vm: &Arc<Vm>,
        configs: &Arc<StoredConfigs>,
        guests: &Arc<Guests>,
        events: &Arc<Events>,
    ) -> Self {
        let (vm, configs, guests) = (vm.clone(), configs.clone(), guests.clone());
        Self { vm, configs, guests, events: events.clone(), failures: Monitor::default() }
    }

    pub fn list(&self) -> Result<Vec<StoredGuest>> {
        Ok(self
            .configs
            .all()?
            .into_iter()
            .map(|(name, stored)| self.with_status(name, stored))
            .collect())
    }

    pub fn describe(&self, name: &str) -> Result<StoredGuest> {
        Ok(self.with_status(name.into(), self.configs.get(name)?))
    }

    /// The guest's volumes and bridges need not exist yet.
    pub fn define(&self, request: DefineGuest) -> Result<StoredGuest> {
        let name = self.configs.define(request, |name| {
            let devices = self.guests.get(name).map(|guest| guest.devices).unwrap_or_default();
            devices.iter().filter_map(Device::mac).map(Some).collect()
        })?;
        self.failures.lock().remove(&name);
        self.describe(&name)
    }

    pub fn start(&self, name: &str, paused: bool) -> Result<Created> {
        self.configs.edit(name, |stored| stored.fix_macs(&[]))?;
        let Definition { config, overrides, .. } = self.configs.get(name)?;
        Ok(self.guests.create(&CreateGuest { config, overrides, paused })?)
    }

    /// Tries each guest once in a boot, however often the Toolstack restarts.
    pub fn autostart(&self) {
        let mut trouble = Trouble::default();
        while let Err(error) = self.start_the_rest() {
            trouble.report(format!("cannot read the stored guests: {error}"));
            std::thread::sleep(RETRY);
        }
    }

    fn start_the_rest(&self) -> Result<()> {
        let mut store = self.vm.store().connect()?;
        let done = store.read_as(PROGRESS)?.unwrap_or(0);
        if done == FINISHED {
            return Ok(());
        }
        let due = self.configs.all()?.into_iter().filter(|(_, stored)| stored.autostart);
        if due.clone().next().is_some() {
            crate::network::bridges::await_restored(&self.vm)?;
        }
        for (count, (name, _)) in (1usize..).zip(due).skip(done) {
            match self.start(&name, false) {
                Ok(_) => log!("autostart: {name} runs"),
                // Somebody was quicker, or it was started before the Toolstack's restart.
                Err(_) if self.guests.domain(&name).is_some() => {}
                Err(error) => {
                    let error = xoar_api::Error::from(error);
                    log!("autostart: {name}: {error}");
                    self.failures.lock().insert(name.clone(), error.to_string());
                    self.events.announce(EventKind::AutostartFailed, &name, &error);
                }
            }
            store.write(PROGRESS, count.to_string())?;
        }
        Ok(store.write(PROGRESS, FINISHED.to_string())?)
    }

    fn with_status(&self, name: String, stored: Definition) -> StoredGuest {
        let Definition { config, overrides, autostart, order } = stored;
        let domid = self.guests.domain(&name).map(|domain| domain.id);
        let error = self.failures.lock().get(&name).filter(|_| domid.is_none()).cloned();
        StoredGuest { name, config, overrides, autostart, order, domid, error }
    }
}
