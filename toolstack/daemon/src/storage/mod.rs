//! Volumes, through the BlkBacks that are delegated to this Toolstack. BlkBack decides whose
//! each one is.

mod disks;
mod import;
mod lookups;
mod paths;
mod stored;
mod unfinished;

use std::io::Read;
use std::os::unix::fs::FileExt;

use xen_abi::{Class, Info};
use xoar_api::extents::{self, Encoder};
use xoar_api::{CreateVolume, DeleteQuery, Volume};

pub use lookups::Lookups;

use crate::Toolstack;
use crate::builder::Source;
use crate::devices::OwnDisk;
use crate::error::{Error, Result, refusal};

/// A volume and the BlkBack that holds it.
pub struct Located {
    pub backend: Info,
    pub volume: volumes::Volume,
}

/// A volume's content, to its exact length.
pub struct Content<'a> {
    pub disk: OwnDisk<'a>,
    length: u64,
    position: u64,
}

impl<'a> Content<'a> {
    pub fn extents(self) -> impl Read + 'a {
        Encoder::new(self.length, extents::pieces(self))
    }
}

impl Source for Content<'_> {
    fn size(&self) -> u64 {
        self.length
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        Ok(self.disk.file.read_exact_at(buffer, offset)?)
    }
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let wanted = (self.length - self.position).min(buffer.len() as u64) as usize;
        self.disk.file.read_exact_at(&mut buffer[..wanted], self.position)?;
        self.position += wanted as u64;
        Ok(wanted)
    }
}

impl Toolstack {
    fn volume_client(&self, backend: &Info) -> Result<volumes::Client> {
        Ok(volumes::Client::open(backend.domid, self.domid)?)
    }

    pub fn first_blkback(&self, name: Option<&str>) -> Result<Info> {
        Ok(self.backends(Class::BlkBack, name)?[0])
    }

    /// Every whole volume of the one name that `path` means. The result is never empty.
    pub fn holders(&self, path: &str, backend: Option<&str>) -> Result<Vec<Located>> {
        let mut holders = self.search(&volumes::names_for(path), backend)?;
        let name = holders[0].volume.name.clone();
        holders.retain(|located| located.volume.complete);
        if holders.is_empty() {
            return Err(volumes::Error::Incomplete(name).into());
        }
        Ok(holders)
    }

    /// The holders of the first of `names` that has any.
    fn search(&self, names: &[String], backend: Option<&str>) -> Result<Vec<Located>> {
        let (backends, mut holders) = (self.backends(Class::BlkBack, backend)?, Vec::new());
        for name in names {
            for &backend in &backends {
                holders.extend(
                    self.find_volume(&backend, name)?.map(|volume| Located { backend, volume }),
                );
            }
            if !holders.is_empty() {
                return Ok(holders);
            }
        }
        // Whoever tries again asks the BlkBacks themselves.
        self.lookups.lock().forget();
        let names = Vec::from_iter(names.iter().rev().map(String::as_str)).join("` or `");
        let searched = Vec::from_iter(backends.iter().map(Info::name)).join(" or ");
        Err(refusal!(
            NotFound,
            "there is no volume `{names}` on {searched}; add it with `xoar volume import`"
        ))
    }

    fn sole_holder(&self, name: &str, backend: Option<&str>) -> Result<Located> {
        let mut holders = self.search(&[name.into()], backend)?;
        if holders.len() > 1 {
            let names =
                Vec::from_iter(holders.iter().map(|located| located.backend.name())).join(" and ");
            return Err(refusal!(Conflict, "{names} each hold a volume `{name}`; name a backend"));
        }
        Ok(holders.remove(0))
    }

    fn describe_volume(&self, backend: &Info, volume: volumes::Volume) -> Volume {
        self.describe_with(self.stored_needs().ok().as_deref(), backend, volume)
    }

    /// There are no `needs` while the stored guests cannot be read.
    fn describe_with(
        &self,
        needs: Option<&[stored::Need]>,
        backend: &Info,
        volume: volumes::Volume,
    ) -> Volume {
        let users = self.ledger.lock().users(backend.domid, &volume.name);
        Volume {
            used_by: users.into_iter().map(|(guest, _)| guest).collect(),
            stored_by: needs.and_then(|needs| self.stored_users(needs, backend, &volume.name).ok()),
            name: volume.name,
            backend: backend.name().into(),
            size_bytes: volume.bytes,
        }
    }

    pub fn volumes(&self, backend: Option<&str>) -> Result<Vec<Volume>> {
        let mut all = Vec::new();
        let backends = self.backends(Class::BlkBack, backend)?;
        for backend in &backends {
            let volumes = match self.volume_client(backend)?.list() {
                Err(volumes::Error::Blank | volumes::Error::Foreign) if backends.len() > 1 => {
                    continue;
                }
                other => other.map_err(|error| Error::from(error).about(backend.name()))?,
            };
            all.extend(volumes.into_iter().filter(|it| it.complete).map(|it| (backend, it)));
        }
        let needs = self.stored_needs().ok();
        let describe = |(backend, volume)| self.describe_with(needs.as_deref(), backend, volume);
        Ok(all.into_iter().map(describe).collect())
    }

    pub fn create_volume(&self, request: &CreateVolume) -> Result<Volume> {
        let backend = self.first_blkback(request.backend.as_deref())?;
        let volume = self.change_volumes(&backend)?.create(&request.name, request.size_bytes)?;
        Ok(self.describe_volume(&backend, volume))
    }

    pub fn clone_volume(&self, source: &str, backend: Option<&str>, name: &str) -> Result<Volume> {
        let Located { backend, .. } = self.sole_holder(source, backend)?;
        let volume = self.change_volumes(&backend)?.clone_volume(source, name)?;
        Ok(self.describe_volume(&backend, volume))
    }

    pub fn resize_volume(&self, name: &str, backend: Option<&str>, bytes: u64) -> Result<Volume> {
        let Located { backend, .. } = self.sole_holder(name, backend)?;
        let volume = self.change_volumes(&backend)?.resize(name, bytes)?;
        Ok(self.describe_volume(&backend, volume))
    }

    pub fn delete_volume(&self, name: &str, query: &DeleteQuery) -> Result<()> {
        let Located { backend, volume } = self.sole_holder(name, query.backend.as_deref())?;
        let is_attached = !self.ledger.lock().users(backend.domid, name).is_empty();
        // The stored guests' own volume must be able to go when it cannot be read.
        if !query.force && volume.complete && name != crate::kept::VOLUME {
            let guests = self.stored_needs().and_then(|it| self.stored_users(&it, &backend, name));
            let guests = guests.map_err(|error| {
                error.about("without --force, the stored guests must be read first")
            })?;
            if !guests.is_empty() {
                let state = if is_attached { "is in use, and is needed" } else { "is needed" };
                return Err(refusal!(
                    Conflict,
                    "volume `{name}` {state} by the stored guest {}; \
                     forget that guest, or delete the volume with --force",
                    guests.join(" and the stored guest ")
                ));
            }
        }
        let deleted = self.change_volumes(&backend)?.delete(&volume);
        if !matches!(deleted, Ok(()) | Err(volumes::Error::InUse(_))) {
            unfinished::expect_leftovers();
        }
        Ok(deleted?)
    }

    pub fn read_volume(&self, Located { backend, volume }: &Located) -> Result<Content<'_>> {
        let disk = self.attach_own(backend.domid, &volume.name, false)?;
        Ok(Content { disk, length: volume.bytes, position: 0 })
    }

    pub fn export_volume(&self, name: &str, backend: Option<&str>) -> Result<Content<'_>> {
        let located = self.sole_holder(name, backend)?;
        if !located.volume.complete {
            return Err(volumes::Error::Incomplete(name.into()).into());
        }
        self.read_volume(&located)
    }

    /// Attaches a volume that the Toolstack keeps for itself, and makes it first if need be.
    pub fn own_volume(&self, name: &str, bytes: u64) -> Result<OwnDisk<'_>> {
        let backend = self.first_blkback(None)?;
        match self.change_volumes(&backend)?.create(name, bytes) {
            Ok(_) | Err(volumes::Error::Exists(_)) => self.attach_own(backend.domid, name, true),
            Err(error) => Err(error.into()),
        }
    }

    /// As [`Self::own_volume`], but a new volume appears only once it starts with `content`.
    pub fn own_volume_holding(
        &self,
        name: &str,
        bytes: u64,
        content: &[u8],
    ) -> Result<OwnDisk<'_>> {
        let backend = self.first_blkback(None)?;
        if !self.find_volume(&backend, name)?.is_some_and(|volume| volume.complete) {
            let mut pieces = extents::pieces(content);
            self.fill_volume(&backend, name, bytes, Default::default(), || {
                Ok(pieces.next().transpose()?)
            })?;
        }
        self.attach_own(backend.domid, name, true)
    }
}
