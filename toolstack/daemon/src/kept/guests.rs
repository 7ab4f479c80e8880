//! Stored guests: configs as their users wrote them, which are read again at each start.

use serde::{Deserialize, Serialize};
use xoar_api::{Autostart, CreateGuest, Created, DefineGuest, StoredGuest};
use xoar_config::Source;

use crate::Toolstack;
use crate::error::{Error, Result, refusal};

const DEFAULT_ORDER: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub config: String,
    pub overrides: Vec<String>,
    pub autostart: bool,
    pub order: u32,
}

fn not_stored(name: &str) -> Error {
    refusal!(NotFound, "there is no stored guest `{name}`; `xoar define` stores one")
}

impl Toolstack {
    /// In the order in which they start.
    pub fn stored_guests(&self) -> Result<Vec<StoredGuest>> {
        let all = self.with_kept(|kept| kept.guests.clone())?.into_iter();
        let mut all = Vec::from_iter(all.map(|(name, stored)| self.describe_stored(name, stored)));
        all.sort_by_key(|guest| guest.order);
        Ok(all)
    }

    pub fn stored_guest(&self, name: &str) -> Result<StoredGuest> {
        let stored = self.with_kept(|kept| kept.guests.get(name).cloned())?;
        Ok(self.describe_stored(name.into(), stored.ok_or_else(|| not_stored(name))?))
    }

    fn describe_stored(&self, name: String, stored: Definition) -> StoredGuest {
        let Definition { config, overrides, autostart, order } = stored;
        let domid = self.ledger.lock().find(&name).map(|record| record.domid);
        let error = self.keeper.failures.lock().get(&name).filter(|_| domid.is_none()).cloned();
        StoredGuest { name, config, overrides, autostart, order, domid, error }
    }

    /// Its volumes and bridges need not exist yet.
    pub fn define_guest(&self, request: DefineGuest) -> Result<StoredGuest> {
        let DefineGuest { config, overrides } = request;
        let guest = xoar_config::Guest::parse(&Source::new("config", &config), &overrides)?.value;
        guest.runnable()?;
        let running = self.ledger.lock().find(&guest.name).map(|record| record.macs());
        self.change_kept(|kept| {
            let old = kept.guests.get(&guest.name);
            let (autostart, order) =
                old.map_or((false, DEFAULT_ORDER), |old| (old.autostart, old.order));
            let macs = old.map(Definition::macs).or(running).unwrap_or_default();
            let mut new = Definition { config, overrides, autostart, order };
            new.fix_macs(&macs)?;
            kept.guests.insert(guest.name.clone(), new);
            Ok(())
        })?;
        self.keeper.failures.lock().remove(&guest.name);
        self.stored_guest(&guest.name)
    }

    pub fn forget_guest(&self, name: &str) -> Result<()> {
        self.change_kept(|kept| kept.guests.remove(name).map(drop).ok_or_else(|| not_stored(name)))
    }

    pub fn set_autostart(&self, name: &str, setting: Autostart) -> Result<StoredGuest> {
        self.change_kept(|kept| {
            let stored = kept.guests.get_mut(name).ok_or_else(|| not_stored(name))?;
            stored.autostart = setting.autostart;
            stored.order = setting.order.unwrap_or(stored.order);
            Ok(())
        })?;
        self.stored_guest(name)
    }

    /// Only refuses a name that is taken, if no guest is stored as `old`.
    pub fn rename_stored(&self, old: &str, new: &str) -> Result<()> {
        let [is_stored, is_taken] =
            self.with_kept(|kept| [old, new].map(|it| kept.guests.contains_key(it)))?;
        let taken = || refusal!(Conflict, "a stored guest is called `{new}`; forget it first");
        if !is_stored {
            return if is_taken { Err(taken()) } else { Ok(()) };
        }
        self.change_kept(|kept| {
            let mut stored = kept.guests.remove(old).ok_or_else(|| not_stored(old))?;
            stored.overrides.push(format!("name={}", crate::guests::quoted(new)));
            kept.guests.insert(new.into(), stored).map_or(Ok(()), |_| Err(taken()))
        })
    }

    /// Makes a change to the stored guest of that name, if there is one and it differs.
    pub fn edit_stored(
        &self,
        name: &str,
        edit: impl Fn(&mut Definition) -> Result<()>,
    ) -> Result<()> {
        let Some(before) = self.with_kept(|kept| kept.guests.get(name).cloned())? else {
            return Ok(());
        };
        let mut after = before.clone();
        edit(&mut after)?;
        if after == before {
            return Ok(());
        }
        self.change_kept(|kept| kept.guests.get_mut(name).map_or(Ok(()), edit))
    }

    pub fn start_stored(&self, name: &str, paused: bool) -> Result<Created> {
        self.edit_stored(name, |stored| stored.fix_macs(&[]))?;
        let StoredGuest { config, overrides, .. } = self.stored_guest(name)?;
        self.create_guest(&CreateGuest { config, overrides, paused })
    }
}
