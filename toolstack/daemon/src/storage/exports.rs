//! Sends a volume as it is at one instant, while its guest goes on.

use std::io;
use std::sync::Arc;

use xoar_api::body::Download;
use xoar_api::stream::MAX_RUN;
use xoar_api::{ExportQuery, JobKind, extents};

use super::catalog::{Catalog, Located};
use super::jobs::{Jobs, Running};
use super::reading::{Frozen, Reader, Walk};
use crate::error::{Error, Result};

pub struct Exports {
    catalog: Arc<Catalog>,
    reader: Arc<Reader>,
    jobs: Arc<Jobs>,
}

/// The parts of an answer that a job produces. Its fields are dropped in this order, so the volume
/// is detached before its snapshot goes, and the job is listed until both are done.
pub struct Parts<F, K> {
    work: Option<(F, K)>,
    job: Running,
}

impl<F, K> Parts<F, K> {
    pub fn new(next: F, kept: K, job: Running) -> Self {
        Self { work: Some((next, kept)), job }
    }
}

impl<T, F: FnMut(&Running) -> Result<Option<T>>, K> Iterator for Parts<F, K> {
    type Item = io::Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        let part = (self.work.as_mut()?.0)(&self.job).inspect_err(|error| {
            // Whoever sees the job's error can rely on its snapshots being gone.
            self.work = None;
            self.job.fail(error);
        });
        part.map_err(|error| io::Error::other(error.to_string())).transpose()
    }
}

impl Exports {
    pub fn new(catalog: &Arc<Catalog>, reader: &Arc<Reader>, jobs: &Arc<Jobs>) -> Self {
        Self { catalog: catalog.clone(), reader: reader.clone(), jobs: jobs.clone() }
    }

    pub fn export(&self, name: &str, query: &ExportQuery) -> Result<Download> {
        let is_stream = query.stream || query.since.is_some();
        if is_stream && query.extents {
            return Err(Error::TwoFormats);
        }
        let located = self.catalog.finished(name, query.backend.as_deref())?;
        let since = query.since.as_deref().map(|since| self.base(&located, since)).transpose()?;
        let job = self.jobs.begin(JobKind::Export, name);
        let frozen = self.reader.freeze(&located)?;
        let base = since.as_ref().map(|since| self.reader.summary(since, &job)).transpose()?;
        let size = frozen.located().volume.bytes;
        job.expect(size);
        if is_stream {
            let mut stream = self.reader.stream(frozen.located(), since.as_ref().zip(base))?;
            let parts = Parts::new(move |job: &Running| stream.part(job), frozen, job);
            return Ok(Download::new(None, parts));
        }
        let pieces = pieces(self.reader.walk(frozen.located(), None)?, frozen, job);
        Ok(match query.extents {
            true => Download::reading(extents::Encoder::new(size, pieces)),
            false => Download::new(Some(size), with_zeros(size, pieces)),
        })
    }

    fn base(&self, Located { backend, volume }: &Located, name: &str) -> Result<Located> {
        let base = self.catalog.snapshot(name, backend)?;
        if base.volume.bytes > volume.bytes {
            return Err(Error::LargerBase { name: volume.name.clone(), base: name.into() });
        }
        Ok(base)
    }
}

fn pieces(
    mut walk: Walk,
    frozen: Frozen,
    job: Running,
) -> impl Iterator<Item = io::Result<extents::Piece>> {
    let next = move |job: &Running| Ok(walk.step(job)?.map(|(at, bytes)| (at.start, bytes.into())));
    Parts::new(next, frozen, job)
}

/// Puts zeros between the pieces, and after them up to `size`.
fn with_zeros(
    size: u64,
    pieces: impl Iterator<Item = io::Result<extents::Piece>>,
) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let (mut pieces, mut position) = (pieces.peekable(), 0);
    std::iter::from_fn(move || {
        let gap = match pieces.peek() {
            Some(Ok((offset, _))) => offset - position,
            Some(Err(_)) => 0,
            None => size - position,
        };
        let part = match gap.min(MAX_RUN as u64) {
            0 => pieces.next()?.map(|(_, bytes)| bytes),
            zeros => Ok(vec![0; zeros as usize]),
        };
        Some(part.inspect(|part| position += part.len() as u64))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_raw_export_has_its_zeros() {
        let pieces = [(2, vec![1]), (3, vec![2]), (3 << 20, vec![3])];
        let parts: io::Result<Vec<_>> = with_zeros(4 << 20, pieces.map(Ok).into_iter()).collect();
        let mut expected = vec![0; 4 << 20];
        (expected[2], expected[3], expected[3 << 20]) = (1, 2, 3);
        assert!(parts.unwrap().concat() == expected);
    }
}
