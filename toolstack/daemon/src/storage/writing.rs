//! Fills an unfinished volume with what a client sends, which is not trusted.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use xoar_api::stream::{BLOCK, Decoder, Extent, Runs, Summary};
use xoar_guests::services::ServiceVm;

use super::catalog::{Catalog, Located};
use super::direct::DirectDisk;
use super::jobs::Running;
use super::unfinished::{Draft, Unfinished};
use crate::error::{Error, Result};

/// A gap of this length covers none of the pool's blocks wholly, so filling it takes no room.
const FREE_GAP: u64 = volumes::BLOCK - BLOCK as u64;
/// With less room than this, a write that has failed has done so for lack of it.
const LITTLE_ROOM: u64 = 4 << 20;

pub struct Writer {
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
}

/// An attached draft. What it is given must ascend, and counts as its job's progress.
pub struct Filling<'a> {
    disk: DirectDisk,
    runs: Runs,
    position: u64,
    job: &'a Running,
}

impl Writer {
    pub fn new(catalog: &Arc<Catalog>, unfinished: &Arc<Unfinished>) -> Self {
        Self { catalog: catalog.clone(), unfinished: unfinished.clone() }
    }

    /// Makes a draft of zeros, and has `fill` write the rest.
    pub fn create<T>(
        &self,
        (backend, name, bytes): (&ServiceVm, &str, u64),
        job: &Running,
        fill: impl FnOnce(&mut Filling) -> Result<T>,
    ) -> Result<(Draft, T)> {
        let draft = self.unfinished.create(backend, name, bytes)?;
        self.fill(&draft.located, FREE_GAP, job, fill).map(|result| (draft, result))
    }

    /// Makes a draft of `bytes` that starts as a copy of `base`, and has `change` write to it.
    pub fn change<T>(
        &self,
        (base, bytes): (&Located, u64),
        job: &Running,
        change: impl FnOnce(&mut Filling) -> Result<T>,
    ) -> Result<(Draft, T)> {
        let mut draft = self.unfinished.clone_of(base)?;
        let Located { backend, volume } = &mut draft.located;
        if bytes > volume.bytes {
            *volume = self.catalog.change(backend.domain.id)?.resize(&volume.name, bytes)?;
        }
        self.fill(&draft.located, 0, job, change).map(|result| (draft, result))
    }

    fn fill<T>(
        &self,
        draft: &Located,
        max_gap: u64,
        job: &Running,
        fill: impl FnOnce(&mut Filling) -> Result<T>,
    ) -> Result<T> {
        let disk = DirectDisk::attach(&self.catalog, draft, true)?;
        let mut filling = Filling { disk, runs: Runs::new(max_gap), position: 0, job };
        let filled = fill(&mut filling).and_then(|result| filling.flush().map(|()| result));
        // A block device cannot say why a write has failed.
        if let Err(Error::Io(_)) = filled
            && let Ok(space) = self.catalog.ask(draft.backend.domain.id)?.space()
            && space.available < LITTLE_ROOM
        {
            return Err(Error::ShareFull { backend: draft.backend.name.clone(), space });
        }
        filled
    }
}

impl Filling<'_> {
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.runs.push(offset, bytes, |offset, run| self.disk.write(offset, run))?;
        self.reach(offset + bytes.len() as u64)
    }

    /// Says that nothing more comes below `offset`.
    pub fn reach(&mut self, offset: u64) -> Result<()> {
        self.job.advance(offset - std::mem::replace(&mut self.position, offset))
    }

    /// Writes all of a volume stream, and returns the content that it leads to.
    pub fn take(&mut self, stream: &mut Decoder<impl Read>) -> Result<Summary> {
        while let Some(Extent { range, bytes }) = stream.extent().map_err(Error::BadUpload)? {
            match bytes {
                Some(bytes) => self.write(range.start, bytes)?,
                None => self.zero(range)?,
            }
        }
        self.reach(stream.header().size)?;
        stream.finish().map_err(Error::BadUpload)
    }

    fn zero(&mut self, range: Range<u64>) -> Result<()> {
        if !range.is_empty() {
            self.disk.discard(range.clone())?;
        }
        self.reach(range.end)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.runs.flush(|offset, run| self.disk.write(offset, run))?)
    }
}
