//! What the API's clients do with whole volumes, none of which moves their bytes.

use std::sync::Arc;

use volumes::Error::{Cancelled, Io, Store, Timeout};
use volumes::protocol::Pair;
use xoar_api::{CreateVolume, DeleteQuery, JobKind, RenameVolume, Volume};
use xoar_guests::Guests;
use xoar_guests::services::ServiceVm;

use super::catalog::{Catalog, Located, is_own};
use super::jobs::Jobs;
use super::needs::{Need, Needs};
use super::reverts::Reverts;
use super::unfinished::Unfinished;
use crate::error::{Error, Result};
use crate::state::file::VOLUME as STATE_VOLUME;

pub struct VolumeAdmin {
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
    needs: Arc<Needs>,
    reverts: Arc<Reverts>,
    guests: Arc<Guests>,
    jobs: Arc<Jobs>,
}

impl VolumeAdmin {
    pub fn new(
        catalog: &Arc<Catalog>,
        unfinished: &Arc<Unfinished>,
        needs: &Arc<Needs>,
        reverts: &Arc<Reverts>,
        guests: &Arc<Guests>,
        jobs: &Arc<Jobs>,
    ) -> Self {
        let (catalog, unfinished, needs) = (catalog.clone(), unfinished.clone(), needs.clone());
        let (reverts, guests, jobs) = (reverts.clone(), guests.clone(), jobs.clone());
        Self { catalog, unfinished, needs, reverts, guests, jobs }
    }

    pub fn list(&self, backend: Option<&str>) -> Result<Vec<Volume>> {
        let (all, needs) = (self.catalog.all(backend)?, self.needs.all().ok());
        Ok(all.into_iter().map(|located| self.describe_with(needs.as_deref(), located)).collect())
    }

    pub fn get(&self, name: &str, backend: Option<&str>) -> Result<Volume> {
        let Located { backend, .. } = self.catalog.finished(name, backend)?;
        // A remembered answer does not know what a guest has written since.
        let volume = self.catalog.ask(backend.domain.id)?.find(name)?;
        Ok(self.describe(Located { backend, volume }))
    }

    pub fn create(&self, request: &CreateVolume) -> Result<Volume> {
        let CreateVolume { name, size_bytes, reserved, backend } = request;
        let backend = self.catalog.first_backend(backend.as_deref())?.clone();
        let create = |client: &mut volumes::Client| client.make(name, *size_bytes, true, *reserved);
        let volume = self.as_job(JobKind::Create, name, &backend, create)?;
        self.introduce(Located { backend, volume })
    }

    /// Makes a snapshot, or else a clone.
    pub fn copy(
        &self,
        source: &str,
        backend: Option<&str>,
        name: &str,
        is_snapshot: bool,
    ) -> Result<Volume> {
        let Located { backend, .. } = self.not_own(source, backend)?;
        let (mut client, pairs) =
            (self.catalog.change(backend.domain.id)?, vec![Pair::new(source, name)]);
        let made = if is_snapshot {
            client.snapshot(pairs, true)
        } else {
            client.clone_volumes(pairs, true)
        };
        drop(client);
        self.introduce(Located { backend, volume: made?.remove(0) })
    }

    pub fn revert(&self, name: &str, backend: Option<&str>, snapshot: &str) -> Result<Volume> {
        let target = self.catalog.finished(name, backend)?;
        let snapshot = self.catalog.snapshot(snapshot, &target.backend)?;
        let volume = self.reverts.revert(&[(&snapshot, &target)])?.remove(0);
        Ok(self.describe(Located { volume, ..target }))
    }

    /// The stored guests that need the volume get its new name, or else it gets its old one back.
    pub fn rename(&self, name: &str, backend: Option<&str>, to: &RenameVolume) -> Result<Volume> {
        let old = self.catalog.finished(name, backend)?;
        self.reverts.require_unused(&old)?;
        self.require_unbooted(&old)?;
        let needs = if to.leave_stored { Vec::new() } else { self.needs.all()? };
        let followers = self.needs.leading_to(&needs, &old.backend, name)?;
        let id = old.backend.domain.id;
        let volume = self.catalog.change(id)?.rename(&old.volume, &to.name)?;
        if let Err(error) = self.needs.redirect(&followers, &old.backend, &to.name) {
            let mut client = self.catalog.change(id)?;
            let back = client.rename(&volume, name)?;
            client.set_origin(&back, old.volume.origin)?;
            return Err(error);
        }
        self.introduce(Located { volume, ..old })
    }

    pub fn resize(&self, name: &str, backend: Option<&str>, bytes: u64) -> Result<Volume> {
        let Located { backend, .. } = self.catalog.finished(name, backend)?;
        self.reverts.require_no_transaction(&backend, name)?;
        if is_own(name) && self.catalog.ask(backend.domain.id)?.find(name)?.attached {
            return Err(volumes::Error::InUse(name.into()).into());
        }
        let volume = self.as_job(JobKind::Resize, name, &backend, |it| it.resize(name, bytes))?;
        Ok(self.describe(Located { backend, volume }))
    }

    pub fn make_thin(&self, name: &str, backend: Option<&str>) -> Result<Volume> {
        let Located { backend, .. } = self.not_own(name, backend)?;
        let volume = self.catalog.change(backend.domain.id)?.unreserve(name)?;
        Ok(self.describe(Located { backend, volume }))
    }

    pub fn delete(&self, name: &str, query: &DeleteQuery) -> Result<()> {
        let Located { backend, volume } = self.catalog.named(name, query.backend.as_deref())?;
        self.reverts.require_no_transaction(&backend, name)?;
        // The stored guests' own volume must be able to go when it cannot be read.
        if !query.force && volume.complete && name != STATE_VOLUME {
            let guests =
                self.needs.all().and_then(|needs| self.needs.guests(&needs, &backend, name));
            let guests = guests.map_err(|error| {
                error.about("without --force, the stored guests must be read first")
            })?;
            if !guests.is_empty() {
                let is_attached = !self.guests.users_of(backend.domain.id, name).is_empty();
                return Err(Error::VolumeNeeded { name: name.into(), is_attached, guests });
            }
        }
        match self.as_job(JobKind::Delete, name, &backend, |client| client.delete(&volume)) {
            // The volume is gone, and BlkBack goes on to zero its blocks.
            Err(Error::Volume(Cancelled)) => Ok(()),
            other => other,
        }
    }

    /// Describes a volume that has just got its name. If a stored guest has that name for a private
    /// file, the volume is closed to guests first.
    pub fn introduce(&self, located: Located) -> Result<Volume> {
        let volume = self.describe(located);
        for guest in volume.stored_by.iter().flatten() {
            self.guests.close_private_files(&self.needs.config_of(guest)?)?;
        }
        Ok(volume)
    }

    fn describe(&self, located: Located) -> Volume {
        self.describe_with(self.needs.all().ok().as_deref(), located)
    }

    /// There are no `needs` while the stored guests cannot be read.
    fn describe_with(
        &self,
        needs: Option<&[Need]>,
        Located { backend, volume }: Located,
    ) -> Volume {
        Volume {
            used_by: self.guests.users_of(backend.domain.id, &volume.name),
            stored_by: needs
                .and_then(|needs| self.needs.guests(needs, &backend, &volume.name).ok()),
            name: volume.name,
            backend: backend.name,
            size_bytes: volume.bytes,
            used_bytes: volume.mapped_bytes,
            snapshot: volume.read_only,
            reserved: volume.reserved,
            created_s: volume.created,
        }
    }

    /// Makes a request for which BlkBack may have many blocks to zero.
    fn as_job<T>(
        &self,
        kind: JobKind,
        name: &str,
        backend: &ServiceVm,
        request: impl FnOnce(&mut volumes::Client) -> std::result::Result<T, volumes::Error>,
    ) -> Result<T> {
        let job = Arc::new(self.jobs.begin(kind, name));
        let mut client = self.catalog.change(backend.domain.id)?;
        client.observe(job.observer());
        // A reserved volume is unfinished until all of its blocks are zeroed.
        let held = self.unfinished.hold(name);
        let outcome = request(&mut client);
        if let Err(Cancelled | Io(_) | Timeout(_) | Store(_)) = outcome {
            drop(held);
            self.unfinished.expect_leftovers();
        }
        Ok(outcome?)
    }

    fn not_own(&self, name: &str, backend: Option<&str>) -> Result<Located> {
        let located = self.catalog.finished(name, backend)?;
        if is_own(name) { Err(Error::OwnVolume(name.into())) } else { Ok(located) }
    }

    /// A guest reads its kernel and its ramdisk again when it reboots.
    fn require_unbooted(&self, Located { volume, .. }: &Located) -> Result<()> {
        for guest in self.guests.list()?.iter().filter_map(|it| self.guests.get(&it.name)) {
            for path in guest.config.kernel.iter().chain(&guest.config.ramdisk) {
                if volumes::names_for(path).contains(&volume.name)
                    && self.catalog.locate(path, None)?[0].volume.id == volume.id
                {
                    let (name, guest) = (volume.name.clone(), guest.config.name.clone());
                    return Err(Error::VolumeRunning { name, guest });
                }
            }
        }
        Ok(())
    }
}
