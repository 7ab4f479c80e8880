//! The guests' records in memory, with the indexes that find one without a search.

use std::collections::{BTreeMap, BTreeSet};

use xen_abi::DomId;
use xoar_config::SPARE_PREFIX;

use crate::domain::Domain;
use crate::exits::Exits;
use crate::lifecycle::Record;
use crate::reservations::Reservations;

#[derive(Default)]
pub struct Table {
    /// The key is the serial number of the guest's domain.
    records: BTreeMap<u64, Box<Record>>,
    /// A name has two runs while a reboot replaces one with the other.
    by_name: BTreeMap<String, BTreeSet<u64>>,
    by_id: BTreeSet<(DomId, u64)>,
    /// The domains of all records, with their QemuVMs.
    domains: BTreeSet<Domain>,
    pub reservations: Reservations,
    pub exits: Exits,
}

impl Table {
    /// Adds or replaces a record, and returns the one that it replaces.
    pub fn put(&mut self, record: Record) -> Option<Box<Record>> {
        let Domain { id, serial } = record.run.domain;
        let (old, name) = (self.remove(serial), record.name().to_owned());
        self.by_name.entry(name.clone()).or_default().insert(serial);
        self.by_id.insert((id, serial));
        self.domains.extend(record.domains());
        self.records.insert(serial, record.into());
        self.reset_reservations(&name);
        old
    }

    pub fn remove(&mut self, serial: u64) -> Option<Box<Record>> {
        let record = self.records.remove(&serial)?;
        self.by_id.remove(&(record.run.domain.id, serial));
        record.domains().iter().for_each(|domain| _ = self.domains.remove(domain));
        if let Some(runs) = self.by_name.get_mut(record.name()) {
            runs.remove(&serial);
            if runs.is_empty() {
                self.by_name.remove(record.name());
            }
        }
        self.reset_reservations(record.name());
        Some(record)
    }

    /// Leaves a guest with exactly the reservations that its newest record needs.
    pub fn reset_reservations(&mut self, name: &str) {
        self.reservations.release(name);
        let newest = self.by_name.get(name).and_then(|runs| self.records.get(runs.last()?));
        if let Some(record) = newest {
            self.reservations.set_memory(name, record.run.memory_mib);
            for (device, backend) in record.devices() {
                self.reservations.add_device(name, device, backend);
            }
            for volume in record.run.private.iter().flat_map(|vm| &vm.volumes) {
                self.reservations.keep_private(name, volume);
            }
        }
    }

    pub fn get(&self, serial: u64) -> Option<&Record> {
        self.records.get(&serial).map(Box::as_ref)
    }

    pub fn has_domain(&self, domain: Domain) -> bool {
        self.domains.contains(&domain)
    }

    /// Returns the runs of the guest called `name`, oldest first.
    pub fn runs(&self, name: &str) -> impl DoubleEndedIterator<Item = &Record> {
        self.by_name.get(name).into_iter().flatten().filter_map(|serial| self.get(*serial))
    }

    /// Returns the newest run of the guest with that name or domain id.
    pub fn find(&self, guest: &str) -> Option<&Record> {
        self.runs(guest).next_back().or_else(|| {
            let id = guest.parse().ok()?;
            self.get(self.by_id.range((id, 0)..=(id, u64::MAX)).next_back()?.1)
        })
    }

    /// Returns the run that has replaced this one.
    pub fn successor(&self, record: &Record) -> Option<&Record> {
        self.runs(record.name()).find(|next| next.run.replaces == Some(record.run.domain.serial))
    }

    /// Returns the newest run of each guest.
    pub fn newest(&self) -> impl Iterator<Item = &Record> {
        self.by_name.values().filter_map(|runs| self.get(*runs.last()?))
    }

    /// Returns the spares of all stored guests, with no search through the other guests.
    pub fn spares(&self) -> impl Iterator<Item = &Record> {
        let named = self.by_name.range(SPARE_PREFIX.to_owned()..);
        let runs = named.take_while(|(name, _)| name.starts_with(SPARE_PREFIX)).flat_map(|it| it.1);
        runs.filter_map(|serial| self.get(*serial)).filter(|record| record.run.spare.is_some())
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }

    /// Returns the serial number of a guest's newest run, also if that has ended.
    pub fn find_run(&self, guest: &str) -> Option<u64> {
        let current = self.find(guest).map(|record| record.run.domain.serial);
        current.or_else(|| self.exits.find_before(guest, u64::MAX))
    }

    /// Returns the serial number of the run before that one.
    pub fn find_previous_run(&self, guest: &str) -> Option<u64> {
        let current = self.find(guest);
        let (name, newest) = (current.map_or(guest, Record::name), self.find_run(guest)?);
        current.and_then(|it| it.run.replaces).or_else(|| self.exits.find_before(name, newest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::tests::record;

    fn table() -> Table {
        let mut table = Table::default();
        table.put(record("oak", 40));
        for (name, serial) in [("oak", 31), ("oak", 30), ("elm", 35)] {
            table.exits.add(record(name, serial).exit(xoar_api::ExitReason::Crash), None);
        }
        table
    }

    #[test]
    fn a_name_or_an_id_means_the_newest_run() {
        let mut table = table();
        let found = ["oak", "40", "elm", "ash"].map(|guest| table.find_run(guest));
        assert_eq!(found, [Some(40), Some(40), Some(35), None]);
        table.remove(40);
        assert_eq!(["oak", "40"].map(|guest| table.find_run(guest)), [Some(31), None]);
    }

    #[test]
    fn the_previous_run_is_the_newest_that_ended_before_the_latest() {
        let mut table = table();
        let found = ["oak", "40", "elm"].map(|guest| table.find_previous_run(guest));
        assert_eq!(found, [Some(31), Some(31), None]);
        table.remove(40);
        assert_eq!(table.find_previous_run("oak"), Some(30));
    }
}
