//! The volume that holds the [`State`], on the Toolstack's first BlkBack. It is made when there is
//! first something to save, which as a rule is the list of revocations.

use std::sync::Arc;
use std::time::Duration;

use xoar_api::{ErrorKind, EventKind, Fault};
use xoar_guests::sync::Monitor;

use super::file::{self, State, StateFile, VOLUME};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::storage::catalog::Catalog;
use crate::storage::unfinished::Unfinished;

/// How long a thread that needs the volume waits after a failure.
pub const RETRY: Duration = Duration::from_secs(15);

pub struct StateVolume {
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
    events: Arc<Events>,
    /// Is locked while the disk is read or written.
    file: Monitor<Option<StateFile>>,
    /// This is `None` until the disk has been read.
    state: Monitor<Option<State>>,
}

impl StateVolume {
    pub fn new(catalog: &Arc<Catalog>, unfinished: &Arc<Unfinished>, events: &Arc<Events>) -> Self {
        let (file, state) = Default::default();
        Self {
            catalog: catalog.clone(),
            unfinished: unfinished.clone(),
            events: events.clone(),
            file,
            state,
        }
    }

    /// Waits for the disk only if it has not been read yet.
    pub fn read<R>(&self, look: impl FnOnce(&State) -> R) -> Result<R> {
        if self.state.lock().is_none() {
            let mut file = self.file.lock();
            if self.state.lock().is_none() {
                self.load(&mut file)?;
            }
        }
        Ok(look(self.state.lock().get_or_insert_default()))
    }

    /// A change takes effect only once it is on the disk.
    pub fn change<R>(&self, change: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        let mut slot = self.file.lock();
        // The volume may have been imported since the boot.
        self.load(&mut slot)?;
        let mut state = self.state.lock().get_or_insert_default().clone();
        let result = change(&mut state)?;
        let file = match &mut *slot {
            Some(file) => file,
            None => slot.insert(self.open()?.0),
        };
        file.save(&state)?;
        self.state.update(|known| *known = Some(state));
        Ok(result)
    }

    /// Returns once a change has left the state so.
    pub fn wait_until(&self, holds: impl Fn(&State) -> bool) {
        drop(self.state.lock_when(|state| state.as_ref().is_some_and(&holds)));
    }

    /// Reads the volume, if there is one and it is not open yet. The state is known afterwards.
    fn load(&self, slot: &mut Option<StateFile>) -> Result<()> {
        if slot.is_none() && self.exists()? {
            let (file, state) = self.open()?;
            (*slot, *self.state.lock()) = (Some(file), Some(state));
        }
        self.state.lock().get_or_insert_default();
        Ok(())
    }

    fn exists(&self) -> Result<bool> {
        let backend = self.catalog.first_backend(None);
        match backend.and_then(|backend| self.catalog.locate(VOLUME, Some(&backend.name))) {
            Ok(found) if found[0].volume.bytes == file::BYTES => Ok(true),
            Ok(_) => Err(Error::StateForeign(VOLUME)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn open(&self) -> Result<(StateFile, State)> {
        let open = || {
            let disk = self.unfinished.attach_or_fill(VOLUME, file::BYTES, &file::empty()?)?;
            let (file, state) = StateFile::open(disk.file().try_clone()?)?;
            if let Some(part) = file.repaired() {
                self.events.announce(EventKind::DiskRepaired, VOLUME, part);
            }
            // While it is attached, BlkBack lets nobody delete it or write to it.
            disk.keep_attached();
            Result::Ok((file, state))
        };
        open().map_err(|error| error.about(format_args!("volume {VOLUME}")))
    }
}
