//! Keeps the records in memory and their copy in XenStore in step, and tells those who wait.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use xoar_api::{EventKind, Exit, word};

use crate::error::{Error, Result};
use crate::host::Observer;
use crate::lifecycle::{Phase, Record};
use crate::records;
use crate::store::Store;
use crate::sync::Monitor;
use crate::table::Table;

pub struct Registry {
    store: Store,
    observer: Arc<dyn Observer>,
    /// No call to the host is made while this is locked.
    table: Monitor<Table>,
    /// Is held while the exits are saved, so that the newest list is the one that stays.
    saving_exits: Monitor<()>,
    /// Wakes the threads that wait for a run, and no others. The key is the run's serial number.
    waiters: Monitor<BTreeMap<u64, Arc<Monitor<()>>>>,
}

impl Registry {
    pub fn load(store: Store, observer: Arc<dyn Observer>) -> Result<Self> {
        let (records, exits) = records::load(&mut store.connect()?)?;
        let mut table = Table::default();
        records.into_iter().for_each(|record| _ = table.put(record));
        exits.into_iter().for_each(|exit| _ = table.exits.add(exit, None));
        let (saving_exits, waiters) = Default::default();
        Ok(Self { store, observer, table: Monitor::new(table), saving_exits, waiters })
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    /// Returns the newest run of the guest with that name or domain id.
    pub fn find(&self, guest: &str) -> Result<Record> {
        self.table().find(guest).cloned().ok_or_else(|| Error::NoSuchGuest(guest.into()))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let (phase, domain) = (record.run.phase, record.run.domain);
        match records::save(&mut self.store.connect()?, record) {
            // A full quota must not keep a guest from ending, which is what makes room. After a
            // restart, the state of its domain would show that it has stopped.
            Err(Error::RecordsFull) if !phase.runs() => {}
            saved => saved?,
        }
        let old = self.table().put(record.clone());
        if phase == Phase::Running && old.is_none_or(|old| old.run.phase != Phase::Running) {
            self.observer.event(EventKind::GuestStarted, record.name(), &domain.id.to_string());
        }
        self.wake(domain.serial);
        Ok(())
    }

    pub fn note_exit(&self, record: &Record, exit: Exit) -> Result<()> {
        let (reason, _turn) = (word(exit.reason), self.saving_exits.lock());
        if self.table().exits.add(exit, record.serial_port()) {
            self.observer.event(EventKind::GuestEnded, record.name(), &reason);
        }
        let encoded = records::encode_exits(self.table().exits.latest());
        match records::save_exits(&mut self.store.connect()?, &encoded) {
            Err(Error::RecordsFull) => Ok(()),
            saved => saved,
        }
    }

    pub fn forget(&self, record: &Record) -> Result<()> {
        let serial = record.run.domain.serial;
        records::erase(&mut self.store.connect()?, serial)?;
        self.table().remove(serial);
        self.observer.forgotten();
        self.wake(serial);
        Ok(())
    }

    /// Calls `look` at each change to a run's record until it finds something, or the deadline.
    pub fn wait_for<R>(
        &self,
        serial: u64,
        deadline: Instant,
        look: impl Fn(&Table) -> Option<R>,
    ) -> Option<R> {
        let signal = self.waiters.lock().entry(serial).or_default().clone();
        let found = signal.wait_for(deadline, |()| look(&self.table()));
        let mut waiters = self.waiters.lock();
        drop(signal);
        if waiters.get(&serial).is_some_and(|signal| Arc::strong_count(signal) == 1) {
            waiters.remove(&serial);
        }
        found
    }

    fn wake(&self, serial: u64) {
        if let Some(signal) = self.waiters.lock().get(&serial) {
            signal.update(|()| ());
        }
    }
}
