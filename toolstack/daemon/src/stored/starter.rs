//! Starts stored guests, on request and at the host's boot, and says which of them run.

use std::collections::BTreeMap;
use std::sync::Arc;

use linux_agent::log;
use xoar_api::{
    CreateGuest, Created, DefineGuest, EventKind, Role, StoredGuest, UpdateGuest, Updated,
};
use xoar_guests::Guests;
use xoar_guests::host::StoredGuests;
use xoar_guests::sync::Monitor;
use xoar_transactions::Transactions;

use super::configs::StoredConfigs;
use super::definition::{Definition, Identity};
use crate::error::{Error, Result};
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
    transactions: Arc<Transactions>,
    /// Why autostart failed, by guest.
    failures: Monitor<BTreeMap<String, String>>,
}

impl Starter {
    pub fn new(
        vm: &Arc<Vm>,
        configs: &Arc<StoredConfigs>,
        guests: &Arc<Guests>,
        events: &Arc<Events>,
        transactions: &Arc<Transactions>,
    ) -> Self {
        let (vm, configs, guests) = (vm.clone(), configs.clone(), guests.clone());
        let (events, transactions) = (events.clone(), transactions.clone());
        Self { vm, configs, guests, events, transactions, failures: Monitor::default() }
    }

    /// Creates a guest, in a transaction if its config says so.
    pub fn create(&self, request: &CreateGuest) -> Result<Created> {
        let (config, warnings) = Guests::read(request)?;
        if config.transaction.is_none() {
            return Ok(Created {
                guest: self.guests.create_from(config, request.paused)?,
                warnings,
            });
        }
        let begun = self.transactions.begin(&config, request.paused)?;
        Ok(Created { warnings: [warnings, begun.warnings].concat(), ..begun })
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
        let config = Definition::new(request.clone()).parse()?;
        self.guests.require_still(&config.name)?;
        let running = |name: &str| self.guests.get(name).as_ref().map(Identity::from);
        let name = self.configs.define(request, |name| running(name).unwrap_or_default())?;
        self.failures.lock().remove(&name);
        self.guests.renew_spares(&name);
        self.guests.close_private_files(&config)?;
        self.describe(&name)
    }

    /// A guest that runs and is not stored yet is stored first, as it is.
    pub fn update(
        &self,
        guest: &str,
        UpdateGuest { config, overrides }: UpdateGuest,
    ) -> Result<Updated> {
        let running = self.guests.get(guest).map(|guest| guest.config.name);
        let name = running.as_deref().unwrap_or(guest);
        self.guests.require_still(name)?;
        let is_stored = self.configs.contains(name)?;
        if !is_stored && running.is_none() {
            return Err(Error::NotStored(name.into()));
        }
        if config.is_none() && is_stored {
            self.configs.edit(name, |stored| stored.amend(name, &overrides))?;
            self.failures.lock().remove(name);
            self.guests.close_private_files(&self.configs.get(name)?.parse()?)?;
        } else {
            let config = config.map_or_else(|| self.guests.config(name), Ok)?;
            let new = Definition::new(DefineGuest { config, overrides });
            new.check(name)?;
            self.define(DefineGuest { config: new.config, overrides: new.overrides })?;
        }
        match self.guests.mark_outdated(name) {
            Err(xoar_guests::Error::NoSuchGuest(_)) => {}
            marked => marked?,
        }
        let stored = self.configs.get(name)?;
        Ok(Updated { warnings: stored.warnings()?, guest: self.with_status(name.into(), stored) })
    }

    pub fn start(&self, name: &str, paused: bool) -> Result<Created> {
        self.configs.edit(name, |stored| stored.keep(&Identity::default()))?;
        let Definition { config, overrides, .. } = self.configs.get(name)?;
        self.create(&CreateGuest { config, overrides, paused })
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

/// Only an administrator sees a guest's secrets.
pub fn shown_to(role: Role, mut guest: StoredGuest) -> StoredGuest {
    if role != Role::Admin {
        xoar_config::hide_secrets(&mut guest.config, &mut guest.overrides);
    }
    guest
}
