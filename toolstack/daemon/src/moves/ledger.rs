//! The migrations that are not over, in the volume that also has the stored guests.

use std::sync::Arc;

use xoar_api::{MoveState, StoredMigrant};
use xoar_guests::Result;
use xoar_guests::handover::{Entry, NotedVolume};

use crate::state::file::State;
use crate::state::volume::StateVolume;
use crate::storage::catalog::{Catalog, Located};
use crate::stored::definition::Definition;

pub struct Ledger {
    state: Arc<StateVolume>,
    catalog: Arc<Catalog>,
}

pub fn noted(Located { backend, volume }: &Located) -> NotedVolume {
    NotedVolume { backend: backend.name.clone(), name: volume.name.clone(), id: volume.id }
}

pub fn definition(
    StoredMigrant { config, overrides, autostart, order, .. }: StoredMigrant,
) -> Definition {
    Definition { config, overrides, autostart, order }
}

impl Ledger {
    pub fn new(state: &Arc<StateVolume>, catalog: &Arc<Catalog>) -> Self {
        Self { state: state.clone(), catalog: catalog.clone() }
    }

    /// Removes the entry `id`, and makes another change in the same write.
    fn replace(&self, id: &str, change: impl FnOnce(&mut State)) -> Result<()> {
        Ok(self.state.change(|state| {
            state.migrations.retain(|entry| entry.id != id);
            change(state);
            Ok(())
        })?)
    }
}

impl xoar_guests::host::Ledger for Ledger {
    fn entries(&self) -> Result<Vec<Entry>> {
        Ok(self.state.read(|state| state.migrations.clone())?)
    }

    fn put(&self, entry: &Entry) -> Result<()> {
        self.replace(&entry.id, |state| {
            let mut entry = entry.clone();
            if let Some(stored) = entry.stored.take_if(|_| entry.state == MoveState::Arrived) {
                state.guests.insert(entry.guest.clone(), definition(stored));
            }
            state.migrations.push(entry);
        })
    }

    fn remove(&self, id: &str) -> Result<()> {
        self.replace(id, |_| ())
    }

    fn remove_with_guest(&self, entry: &Entry) -> Result<()> {
        self.replace(&entry.id, |state| _ = state.guests.remove(&entry.guest))
    }

    fn delete_volume(&self, noted: &NotedVolume) -> Result<()> {
        let backend = self.catalog.first_backend(Some(&noted.backend))?.domain.id;
        let found = self.catalog.find(backend, &noted.name)?.filter(|volume| volume.id == noted.id);
        Ok(found.map_or(Ok(()), |volume| self.catalog.delete_once_free(backend, &volume))?)
    }
}
