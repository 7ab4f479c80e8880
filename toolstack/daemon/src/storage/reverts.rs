//! Gives volumes other contents, which only those may get that no guest has.

use std::sync::Arc;

use volumes::Volume;
use volumes::protocol::Pair;
use xoar_guests::Guests;
use xoar_guests::services::ServiceVm;

use super::catalog::{Catalog, Located};
use crate::error::{Error, Result};
use crate::kernel::cache::ImageCache;
use crate::transactions::holds::Holds;

pub struct Reverts {
    catalog: Arc<Catalog>,
    images: Arc<ImageCache>,
    guests: Arc<Guests>,
    holds: Arc<Holds>,
}

impl Reverts {
    pub fn new(
        catalog: &Arc<Catalog>,
        images: &Arc<ImageCache>,
        guests: &Arc<Guests>,
        holds: &Arc<Holds>,
    ) -> Self {
        Self {
            catalog: catalog.clone(),
            images: images.clone(),
            guests: guests.clone(),
            holds: holds.clone(),
        }
    }

    pub fn require_no_transaction(&self, backend: &ServiceVm, name: &str) -> Result<()> {
        self.holds.require_free(&backend.name, name, None)
    }

    /// BlkBack refuses a volume that is attached, but does not know of a guest between two runs.
    pub fn require_unused(&self, Located { backend, volume }: &Located) -> Result<()> {
        self.require_no_transaction(backend, &volume.name)?;
        match self.guests.users_of(backend.domain.id, &volume.name).pop() {
            Some(guest) => Err(Error::VolumeRunning { name: volume.name.clone(), guest }),
            None => Ok(()),
        }
    }

    /// Refuses a volume whose content may not be replaced.
    pub fn require_writable(&self, located: &Located) -> Result<()> {
        match located.volume.read_only {
            true => Err(volumes::Error::ReadOnly(located.volume.name.clone()).into()),
            false => self.require_unused(located),
        }
    }

    /// Each pair is a source and its target. They are on one BlkBack, and change together.
    pub fn revert(&self, pairs: &[(&Located, &Located)]) -> Result<Vec<Volume>> {
        let Some(backend) = pairs.first().map(|(_, target)| target.backend.domain.id) else {
            return Ok(Vec::new());
        };
        pairs.iter().try_for_each(|(_, target)| self.require_writable(target))?;
        let names = pairs.iter().map(|(from, to)| Pair::new(&from.volume.name, &to.volume.name));
        let reverted = self.catalog.change(backend)?.revert(names.collect(), false);
        // A request that has timed out may still have been carried out.
        pairs.iter().for_each(|(_, target)| self.images.forget(backend, &target.volume.name));
        Ok(reverted?)
    }
}
