//! Renames a guest: its stored config, its record, and then its domains in Xen.

use linux_agent::log;
use xoar_api::EventKind;
use xoar_config::QEMU_PREFIX;

use super::ledger::Record;
use crate::Toolstack;
use crate::error::{Result, refusal};

impl Toolstack {
    pub fn rename_guest(&self, guest: &str, name: &str) -> Result<()> {
        let invalid = |refusal| refusal!(Invalid, "{refusal}");
        xoar_config::check_name(name).map_err(invalid)?;
        let taken = || super::name_taken(name);
        let running = self.record(guest).is_ok().then(|| self.claim_guest(guest)).transpose()?;
        // Waiting for a second claim could meet a rename in the other direction.
        let _new = self.claims.try_claim(name).ok_or_else(taken)?;
        if self.ledger.lock().find(name).is_some() {
            return Err(taken());
        }
        let Some((_old, before)) = running else {
            self.stored_guest(guest).map_err(|_| super::no_such_guest(guest))?;
            return self.rename_stored(guest, name);
        };

        let (former, mut record) = (&before.config.name, before.clone());
        record.config.name = name.into();
        record.config.runnable().map_err(invalid)?;
        self.rename_stored(former, name)?;
        self.save(&record)?;
        if let Err(error) = self.name_domains(&record) {
            self.save(&before).and_then(|()| self.name_domains(&before))?;
            return self.rename_stored(name, former).and(Err(error));
        }
        self.announce(EventKind::GuestRenamed, name, former);
        Ok(())
    }

    /// Gives a run's domains the name in its record.
    fn name_domains(&self, record: &Record) -> Result<()> {
        for (domain, prefix) in record.domains().into_iter().zip(["", QEMU_PREFIX]) {
            let name = format!("{prefix}{}", record.config.name);
            let info = self.xen.info(domain.domid);
            if info.is_ok_and(|info| info.serial == domain.serial && info.name() != name) {
                self.xen.rename(domain.domid, &name)?;
            }
        }
        Ok(())
    }

    /// Completes those that a restart of the Toolstack has cut short.
    pub(super) fn finish_renames(&self) {
        let records = self.ledger.lock().records.clone();
        for record in records.values() {
            if let Err(error) = self.name_domains(record) {
                log!("cannot finish renaming {}: {error}", record.config.name);
            }
        }
    }
}
