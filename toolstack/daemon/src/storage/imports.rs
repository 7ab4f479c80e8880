//! Fills new volumes, and frees those whose import or deletion was cut off, as by a power failure
//! or a restart of this Toolstack. No list shows such a volume, so nobody else would free it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use linux_agent::log;
use volumes::Error::{Io, Store, Timeout};
use volumes::{Origin, Volume};
use xen_abi::{DomId, PAGE_SIZE};
use xoar_api::extents::{self, Piece};
use xoar_guests::services::ServiceVm;
use xoar_guests::sync::Monitor;

use super::catalog::Catalog;
use crate::error::Result;
use crate::own_devices::{OwnDevices, OwnDisk};

/// This much of an import may wait in this VM's small memory.
const MAX_DIRTY: usize = 8 << 20;

pub struct Imports {
    catalog: Arc<Catalog>,
    devices: Arc<OwnDevices>,
    progress: Monitor<Progress>,
}

#[derive(Clone)]
struct Progress {
    /// The names of the volumes that are being filled.
    filling: Vec<String>,
    /// How many imports have begun since this VM's last rollback.
    begun: u64,
    may_have_leftovers: bool,
}

/// Keeps an unfinished volume of that name from being freed, until it is dropped.
struct Filling<'a>(&'a Monitor<Progress>, &'a str);

impl<'a> Filling<'a> {
    fn begin(progress: &'a Monitor<Progress>, name: &'a str) -> Self {
        progress.update(|progress| {
            progress.filling.push(name.into());
            progress.begun += 1;
        });
        Self(progress, name)
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        let names = &mut self.0.lock().filling;
        if let Some(index) = names.iter().position(|name| name == self.1) {
            names.remove(index);
        }
    }
}

impl Imports {
    pub fn new(catalog: &Arc<Catalog>, devices: &Arc<OwnDevices>) -> Self {
        let progress = Progress { filling: Vec::new(), begun: 0, may_have_leftovers: true };
        Self {
            catalog: catalog.clone(),
            devices: devices.clone(),
            progress: Monitor::new(progress),
        }
    }

    /// Makes a volume of the pieces that `next` returns. Until it is complete, no guest can use
    /// the volume, and the next import of that name replaces it.
    pub fn fill(
        &self,
        backend: DomId,
        name: &str,
        size: u64,
        origin: Origin,
        next: impl FnMut() -> Result<Option<Piece>>,
    ) -> Result<Volume> {
        let _filling = Filling::begin(&self.progress, name);
        let mut client = self.catalog.change(backend)?;
        let volume = client.begin_import(name, size).inspect_err(|_| self.expect_leftovers())?;
        let finish = || {
            write_pieces(self.devices.attach(backend, name, true)?.file(), next)?;
            if origin != Origin::default() {
                client.set_origin(&volume, origin)?;
            }
            Ok(client.finish_import(&volume)?)
        };
        // The first failure is the one to report.
        finish().inspect_err(|_| client.delete(&volume).unwrap_or_else(|_| self.expect_leftovers()))
    }

    /// Attaches a volume that the Toolstack keeps for itself. If there is none, it makes one that
    /// appears only once it starts with `content`.
    pub fn attach_or_fill(&self, name: &str, bytes: u64, content: &[u8]) -> Result<OwnDisk> {
        let backend = self.catalog.first_backend(None)?.domain.id;
        if !self.catalog.find(backend, name)?.is_some_and(|volume| volume.complete) {
            let mut pieces = extents::pieces(content);
            self.fill(backend, name, bytes, Origin::default(), || {
                Ok(pieces.next().transpose()?)
            })?;
        }
        self.devices.attach(backend, name, true)
    }

    /// Is called when BlkBack may have failed in the middle of a request.
    pub fn expect_leftovers(&self) {
        self.progress.lock().may_have_leftovers = true;
    }

    /// Asks the BlkBacks only if there may be something to free.
    pub fn free_unfinished(&self, backends: &[&ServiceVm]) {
        if std::mem::take(&mut self.progress.lock().may_have_leftovers) {
            for backend in backends {
                if !self.free_unfinished_on(backend).is_ok_and(|is_clean| is_clean) {
                    self.expect_leftovers();
                }
            }
        }
    }

    /// Says whether none is left.
    fn free_unfinished_on(&self, backend: &ServiceVm) -> Result<bool> {
        let Progress { filling, begun, .. } = self.progress.lock().clone();
        let mut unfinished = match self.catalog.ask(backend.domain.id)?.list() {
            Ok(volumes) => volumes,
            Err(Io(_) | Timeout(_) | Store(_)) => return Ok(false),
            // The disk has no table that can be used.
            Err(_) => return Ok(true),
        };
        unfinished.retain(|volume| !volume.complete);
        // An import that began meanwhile may be in the list.
        if self.progress.lock().begun != begun {
            return Ok(unfinished.is_empty());
        }
        for volume in unfinished.iter().filter(|volume| !filling.contains(&volume.name)) {
            self.catalog.change(backend.domain.id)?.delete(volume)?;
            log!("the unfinished volume {} on {} is freed", volume.name, backend.name);
        }
        Ok(unfinished.iter().all(|volume| !filling.contains(&volume.name)))
    }
}

/// Copies into a volume of zeros, skipping zeros.
fn write_pieces(volume: &File, mut next: impl FnMut() -> Result<Option<Piece>>) -> Result<()> {
    let mut dirty = 0;
    while let Some((offset, bytes)) = next()? {
        for (offset, data) in extents::nonzero(offset, &bytes) {
            volume.write_all_at(data, offset)?;
            dirty += data.len().next_multiple_of(PAGE_SIZE);
        }
        if dirty >= MAX_DIRTY {
            volume.sync_data()?;
            dirty = 0;
        }
    }
    Ok(volume.sync_data()?)
}
