//! What the API's clients do with volumes. The content that they send is not trusted.

use std::sync::Arc;

use ring::digest::{Context, SHA256};
use volumes::Origin;
use xoar_api::body::Body;
use xoar_api::extents::{self, Decoder, Encoder};
use xoar_api::{CreateVolume, DeleteQuery, ExportQuery, ImportQuery, Volume};
use xoar_guests::Guests;
use xoar_guests::services::ServiceVm;

use super::catalog::{Catalog, Located};
use super::imports::Imports;
use super::needs::{Need, Needs};
use crate::error::{Error, Result};
use crate::state::file::VOLUME as STATE_VOLUME;

pub struct VolumeAdmin {
    catalog: Arc<Catalog>,
    imports: Arc<Imports>,
    needs: Arc<Needs>,
    guests: Arc<Guests>,
}

impl VolumeAdmin {
    pub fn new(
        catalog: &Arc<Catalog>,
        imports: &Arc<Imports>,
        needs: &Arc<Needs>,
        guests: &Arc<Guests>,
    ) -> Self {
        let (catalog, imports) = (catalog.clone(), imports.clone());
        Self { catalog, imports, needs: needs.clone(), guests: guests.clone() }
    }

    pub fn list(&self, backend: Option<&str>) -> Result<Vec<Volume>> {
        let (backends, mut all) = (self.catalog.backends(backend)?, Vec::new());
        for &backend in &backends {
            let volumes = match self.catalog.ask(backend.domain.id)?.list() {
                Err(volumes::Error::Blank | volumes::Error::Foreign) if backends.len() > 1 => {
                    continue;
                }
                other => other.map_err(|error| Error::from(error).about(&backend.name))?,
            };
            all.extend(volumes.into_iter().filter(|it| it.complete).map(|it| (backend, it)));
        }
        let needs = self.needs.all().ok();
        let describe = |(backend, volume)| self.describe_with(needs.as_deref(), backend, volume);
        Ok(all.into_iter().map(describe).collect())
    }

    pub fn create(&self, request: &CreateVolume) -> Result<Volume> {
        let backend = self.catalog.first_backend(request.backend.as_deref())?;
        let volume =
            self.catalog.change(backend.domain.id)?.create(&request.name, request.size_bytes)?;
        Ok(self.describe(backend, volume))
    }

    pub fn copy(&self, source: &str, backend: Option<&str>, name: &str) -> Result<Volume> {
        let Located { backend, .. } = self.catalog.named(source, backend)?;
        let volume = self.catalog.change(backend.domain.id)?.clone_volume(source, name)?;
        Ok(self.describe(&backend, volume))
    }

    pub fn resize(&self, name: &str, backend: Option<&str>, bytes: u64) -> Result<Volume> {
        let Located { backend, .. } = self.catalog.named(name, backend)?;
        let volume = self.catalog.change(backend.domain.id)?.resize(name, bytes)?;
        Ok(self.describe(&backend, volume))
    }

    pub fn delete(&self, name: &str, query: &DeleteQuery) -> Result<()> {
        let Located { backend, volume } = self.catalog.named(name, query.backend.as_deref())?;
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
        let deleted = self.catalog.change(backend.domain.id)?.delete(&volume);
        if !matches!(deleted, Ok(()) | Err(volumes::Error::InUse(_))) {
            self.imports.expect_leftovers();
        }
        Ok(deleted?)
    }

    pub fn import(&self, name: &str, query: &ImportQuery, body: Body) -> Result<Volume> {
        let backend = self.catalog.first_backend(query.backend.as_deref())?;
        let origin = query.path.as_deref().map(Origin::imported).unwrap_or_default();
        let fill = |size, next: &mut dyn FnMut() -> _| {
            let volume = self.imports.fill(backend.domain.id, name, size, origin, next)?;
            Ok(self.describe(backend, volume))
        };
        if query.extents {
            if query.sha256.is_some() {
                return Err(Error::ChecksumWithExtents);
            }
            let mut stream = Decoder::new(body.bytes).map_err(Error::BadUpload)?;
            return fill(stream.size(), &mut || stream.extent().map_err(Error::BadUpload));
        }
        let (mut pieces, mut hash) = (extents::pieces(body.bytes), Context::new(&SHA256));
        fill(body.length.ok_or(Error::NoLength)?, &mut || {
            if let Some(piece) = pieces.next().transpose().map_err(Error::BadUpload)? {
                hash.update(&piece.1);
                return Ok(Some(piece));
            }
            match (hex::encode(hash.clone().finish()), query.sha256.clone()) {
                (found, Some(stated)) if !found.eq_ignore_ascii_case(&stated) => {
                    Err(Error::WrongChecksum { found, stated })
                }
                _ => Ok(None),
            }
        })
    }

    pub fn export(&self, name: &str, query: &ExportQuery) -> Result<Body> {
        let located = self.catalog.named(name, query.backend.as_deref())?;
        if !located.volume.complete {
            return Err(volumes::Error::Incomplete(name.into()).into());
        }
        let (size, content) = (located.volume.bytes, self.catalog.read(&located)?);
        Ok(match query.extents {
            true => {
                Body { length: None, bytes: Box::new(Encoder::new(size, extents::pieces(content))) }
            }
            false => Body { length: Some(size), bytes: Box::new(content) },
        })
    }

    fn describe(&self, backend: &ServiceVm, volume: volumes::Volume) -> Volume {
        self.describe_with(self.needs.all().ok().as_deref(), backend, volume)
    }

    /// There are no `needs` while the stored guests cannot be read.
    fn describe_with(
        &self,
        needs: Option<&[Need]>,
        backend: &ServiceVm,
        volume: volumes::Volume,
    ) -> Volume {
        Volume {
            used_by: self.guests.users_of(backend.domain.id, &volume.name),
            stored_by: needs.and_then(|needs| self.needs.guests(needs, backend, &volume.name).ok()),
            name: volume.name,
            backend: backend.name.clone(),
            size_bytes: volume.bytes,
        }
    }
}
