//! Reads and changes the stored guests' configs on the disk. It knows nothing of running guests.

use std::sync::Arc;

use xoar_api::{Autostart, DefineGuest};
use xoar_guests::device::{Device, is_temporary};
use xoar_guests::guest::Config;
use xoar_guests::host::StoredGuests;

use super::definition::{Definition, Identity};
use crate::error::{Error, Result};
use crate::state::volume::StateVolume;

pub struct StoredConfigs(Arc<StateVolume>);

impl StoredConfigs {
    pub fn new(state: &Arc<StateVolume>) -> Self {
        Self(state.clone())
    }

    /// Returns them in the order in which they start.
    pub fn all(&self) -> Result<Vec<(String, Definition)>> {
        let mut all = Vec::from_iter(self.0.read(|state| state.guests.clone())?);
        all.sort_by_key(|(_, definition)| definition.order);
        Ok(all)
    }

    pub fn matching(&self, is_meant: fn(&Definition) -> bool) -> Result<Vec<Definition>> {
        self.0.read(|state| state.guests.values().filter(|it| is_meant(it)).cloned().collect())
    }

    pub fn await_any(&self, is_meant: fn(&Definition) -> bool) {
        self.0.wait_until(|state| state.guests.values().any(is_meant));
    }

    pub fn get(&self, name: &str) -> Result<Definition> {
        self.find(name)?.ok_or_else(|| Error::NotStored(name.into()))
    }

    fn find(&self, name: &str) -> Result<Option<Definition>> {
        self.0.read(|state| state.guests.get(name).cloned())
    }

    /// Stores a config, and returns its guest's name. The guest keeps the identity that it was
    /// stored with before, or else the one that `running` has for that name.
    pub fn define(
        &self,
        request: DefineGuest,
        running: impl FnOnce(&str) -> Identity,
    ) -> Result<String> {
        let mut new = Definition::new(request);
        let guest = new.parse()?;
        guest.runnable()?;
        if guest.disks.iter().any(|disk| is_temporary(&disk.target)) {
            return Err(xoar_guests::Error::HasScratch(guest.name).into());
        }
        let mut identity = running(&guest.name);
        self.0.change(|state| {
            if let Some(old) = state.guests.get(&guest.name) {
                (new.autostart, new.order, identity) = (old.autostart, old.order, old.identity());
            }
            new.keep(&identity)?;
            state.guests.insert(guest.name.clone(), new);
            Ok(guest.name)
        })
    }

    /// Stores a guest as a backup has it.
    pub fn restore(&self, name: &str, definition: Definition, replace: bool) -> Result<()> {
        self.0.change(|state| match state.guests.insert(name.into(), definition) {
            Some(_) if !replace => Err(Error::RecoverStored(name.into())),
            _ => Ok(()),
        })
    }

    /// Changes all of the guests that are named, or none.
    pub fn edit_together(
        &self,
        names: &[&str],
        edit: impl Fn(&str, &mut Definition) -> Result<()>,
    ) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.0.change(|state| {
            let mut named = state.guests.iter_mut().filter(|(name, _)| names.contains(&&***name));
            named.try_for_each(|(name, definition)| edit(name, definition))
        })
    }

    pub fn forget(&self, name: &str) -> Result<()> {
        let missing = || Error::NotStored(name.into());
        self.0.change(|state| state.guests.remove(name).map(drop).ok_or_else(missing))
    }

    pub fn set_autostart(&self, name: &str, setting: Autostart) -> Result<()> {
        self.0.change(|state| {
            let stored = state.guests.get_mut(name).ok_or_else(|| Error::NotStored(name.into()))?;
            stored.autostart = setting.autostart;
            stored.order = setting.order.unwrap_or(stored.order);
            Ok(())
        })
    }

    /// Makes a change to the stored guest of that name, if there is one and it differs.
    pub fn edit(&self, name: &str, edit: impl Fn(&mut Definition) -> Result<()>) -> Result<()> {
        let Some(before) = self.find(name)? else { return Ok(()) };
        let mut after = before.clone();
        edit(&mut after)?;
        if after == before {
            return Ok(());
        }
        self.0.change(|state| state.guests.get_mut(name).map_or(Ok(()), edit))
    }
}

impl StoredGuests for StoredConfigs {
    fn contains(&self, name: &str) -> xoar_guests::Result<bool> {
        Ok(self.0.read(|state| state.guests.contains_key(name))?)
    }

    fn config(&self, name: &str) -> xoar_guests::Result<Option<Config>> {
        Ok(self.find(name)?.map(|stored| stored.check(name)).transpose()?)
    }

    fn add_device(&self, name: &str, device: &Device, spec: &str) -> xoar_guests::Result<()> {
        Ok(self.edit(name, |stored| stored.attach(device, spec))?)
    }

    fn remove_device(&self, name: &str, device: &Device) -> xoar_guests::Result<()> {
        Ok(self.edit(name, |stored| stored.detach(device))?)
    }

    fn change_rules(
        &self,
        name: &str,
        manifest: &str,
        change: &manifest::Change,
    ) -> xoar_guests::Result<()> {
        Ok(self.edit(name, |stored| stored.change_rules(manifest, change))?)
    }

    fn rename(&self, old: &str, new: &str) -> xoar_guests::Result<()> {
        let taken = || Error::StoredNameTaken(new.into());
        if !self.contains(old)? {
            return if self.contains(new)? { Err(taken().into()) } else { Ok(()) };
        }
        Ok(self.0.change(|state| {
            let mut stored =
                state.guests.remove(old).ok_or_else(|| Error::NotStored(old.into()))?;
            stored.rename(new);
            state.guests.insert(new.into(), stored).map_or(Ok(()), |_| Err(taken()))
        })?)
    }
}
