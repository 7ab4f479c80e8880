//! Makes and deletes the volumes that guests get as they start: clones, UEFI variables and seeds.
//! BlkBack is trusted to store them.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use linux_agent::log;
use volumes::names_for;
use xen_abi::DomId;
use xoar_config::Disk;
use xoar_guests::device::is_temporary;
use xoar_guests::sync::Monitor;
use xoar_guests::{Guests, host};

use super::catalog::Catalog;
use super::unfinished::Unfinished;
use crate::error::{Error, Result};

/// No seed is larger.
const MAX_READ: u64 = 2 << 20;
const RETRY: Duration = Duration::from_secs(15);

pub struct Provisioner {
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
    /// Whether there may be a temporary volume that no guest has.
    has_leftovers: Monitor<bool>,
}

impl Provisioner {
    pub fn new(catalog: &Arc<Catalog>, unfinished: &Arc<Unfinished>) -> Self {
        let (catalog, unfinished) = (catalog.clone(), unfinished.clone());
        Self { catalog, unfinished, has_leftovers: Monitor::new(true) }
    }

    /// Deletes the temporary volumes that a power cut, a restart of the Toolstack or a failure has left.
    pub fn tend(&self, guests: &Guests) {
        loop {
            *self.has_leftovers.lock_when(|has| *has) = false;
            if self.sweep(guests).is_err() {
                *self.has_leftovers.lock() = true;
                std::thread::sleep(RETRY);
            }
        }
    }

    fn sweep(&self, guests: &Guests) -> Result<()> {
        let mut outcome = Ok(());
        for backend in self.catalog.backends(None).unwrap_or_default() {
            let id = backend.domain.id;
            let volumes = match self.catalog.ask(id)?.list() {
                Err(volumes::Error::Blank | volumes::Error::Foreign) => continue,
                Err(error) => {
                    outcome = Err(error.into());
                    continue;
                }
                Ok(volumes) => volumes,
            };
            for volume in volumes.iter().filter(|it| it.complete && is_temporary(&it.name)) {
                if guests.users_of(id, &volume.name).is_empty() {
                    outcome = self.delete(id, &volume.name).and(outcome);
                }
            }
        }
        outcome
    }

    fn delete(&self, backend: DomId, name: &str) -> Result<()> {
        let volume = self.catalog.find(backend, name)?;
        volume.map_or(Ok(()), |volume| self.catalog.delete_once_free(backend, &volume))
    }

    /// The target has the first name that its path can mean. By the second it could be the base.
    fn clone_missing(&self, disk: &Disk, base: &str) -> Result<Option<(DomId, String)>> {
        let (name, wanted) = (names_for(&disk.target).remove(0), disk.backend.as_deref());
        if self.catalog.has(&name, wanted)? {
            return Ok(None);
        }
        let source =
            self.catalog.locate(base, wanted).map_err(|it| it.about("its base"))?.remove(0);
        let backend = source.backend.domain.id;
        self.catalog.change(backend)?.clone_volume(&source.volume.name, &name)?;
        Ok(Some((backend, name)))
    }

    fn create_with(&self, backend: DomId, name: &str, content: &[u8]) -> Result<()> {
        let mut backends = self.catalog.backends(None)?.into_iter();
        let backend =
            backends.find(|it| it.domain.id == backend).ok_or(volumes::Error::Protocol)?;
        self.unfinished.create_with(backend, name, content.len() as u64, content)
    }

    fn read_whole(&self, backend: DomId, name: &str) -> Result<Vec<u8>> {
        let mut found = self.catalog.locate(name, None)?.into_iter();
        let missing = || Error::from(volumes::Error::NotFound(name.into()));
        let located = found.find(|it| it.backend.domain.id == backend).ok_or_else(missing)?;
        let mut content = Vec::new();
        self.catalog.read(&located)?.take(MAX_READ).read_to_end(&mut content)?;
        Ok(content)
    }
}

impl host::Provisioner for Provisioner {
    fn clone_base(&self, disk: &Disk, base: &str) -> xoar_guests::Result<Option<(DomId, String)>> {
        let made = self.clone_missing(disk, base);
        Ok(made
            .inspect_err(|_| self.has_leftovers.update(|has| *has |= is_temporary(&disk.target)))?)
    }

    fn look_up(&self, backend: DomId, path: &str) -> xoar_guests::Result<(String, Option<u64>)> {
        let mut names = names_for(path);
        for name in &names {
            if let Some(volume) = self.catalog.find(backend, name)?.filter(|it| it.complete) {
                return Ok((volume.name, Some(volume.bytes)));
            }
        }
        Ok((names.remove(0), None))
    }

    fn create(&self, backend: DomId, volume: &str, content: &[u8]) -> xoar_guests::Result<()> {
        let made = self.create_with(backend, volume, content);
        // Only BlkBack's answer may have been lost.
        made.inspect_err(|_| self.has_leftovers.update(|has| *has = true))?;
        Ok(())
    }

    fn read(&self, backend: DomId, volume: &str) -> xoar_guests::Result<Vec<u8>> {
        Ok(self.read_whole(backend, volume)?)
    }

    fn discard(&self, backend: DomId, volume: &str) {
        if let Err(error) = self.delete(backend, volume) {
            log!("cannot delete the volume {volume}: {error}");
            self.has_leftovers.update(|has| *has = true);
        }
    }
}
