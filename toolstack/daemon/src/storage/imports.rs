//! Makes a volume of a request's body, or applies a difference to one. The body is not trusted, and
//! one that fails in any way changes nothing.

use std::io::{self, Read};
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use volumes::protocol::Finish;
use volumes::{Origin, Stamp};
use xoar_api::body::Body;
use xoar_api::stream::{Buffer, Decoder, Summary, expect_end};
use xoar_api::{ImportQuery, JobKind, extents};
use xoar_guests::sync::Monitor;

use super::catalog::{Catalog, Located};
use super::jobs::{Jobs, Running};
use super::reading::Reader;
use super::reverts::Reverts;
use super::unfinished::{Draft, Unfinished, random};
use super::writing::{Filling, Writer};
use crate::error::{Error, Result};

/// The name of a volume, and the origin that it has from its start.
type New<'a> = (&'a str, Origin);

pub struct Imports {
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
    reader: Arc<Reader>,
    writer: Arc<Writer>,
    reverts: Arc<Reverts>,
    jobs: Arc<Jobs>,
    /// Of two differences for the same base, only the first may find it unchanged.
    applying: Monitor<()>,
}

impl Imports {
    pub fn new(
        catalog: &Arc<Catalog>,
        unfinished: &Arc<Unfinished>,
        reader: &Arc<Reader>,
        writer: &Arc<Writer>,
        reverts: &Arc<Reverts>,
        jobs: &Arc<Jobs>,
    ) -> Self {
        Self {
            catalog: catalog.clone(),
            unfinished: unfinished.clone(),
            reader: reader.clone(),
            writer: writer.clone(),
            reverts: reverts.clone(),
            jobs: jobs.clone(),
            applying: Monitor::default(),
        }
    }

    pub fn import(&self, new: New, query: &ImportQuery, body: Body) -> Result<Located> {
        volumes::check_name(new.0)?;
        self.jobs.run(JobKind::Import, new.0, |job| match (query.stream, query.extents) {
            (true, true) => Err(Error::TwoFormats),
            (false, false) => self.import_raw(new, query, body, job),
            _ if query.sha256.is_some() => Err(Error::ChecksumWithExtents),
            (true, _) => self.import_stream(new, query, body.bytes, job),
            (_, true) => self.import_extents(new, query, body.bytes, job),
        })
    }

    fn import_stream(
        &self,
        new: New,
        query: &ImportQuery,
        body: impl Read,
        job: &Running,
    ) -> Result<Located> {
        let mut stream = Decoder::new(body).map_err(Error::BadUpload)?;
        let header = stream.header();
        let fill = |filling: &mut Filling| {
            job.expect(header.size);
            let content = filling.take(&mut stream)?;
            expect_end(stream.into_inner()).map_err(Error::BadUpload).map(|()| content)
        };
        if let Some(base) = header.base {
            return self.apply(new.0, query, (base, header.size), job, fill);
        }
        let (draft, content) = self.create(new, query, header.size, job, fill)?;
        let stamp = Some(Stamp(random()?));
        self.reader.remember(stamp, content.fingerprint);
        let finish = Finish { stamp, ..Finish::of(&draft.located.volume) };
        draft.finish(finish)
    }

    fn import_extents(
        &self,
        new: New,
        query: &ImportQuery,
        body: impl Read,
        job: &Running,
    ) -> Result<Located> {
        let mut stream = extents::Decoder::new(body).map_err(Error::BadUpload)?;
        job.expect(stream.size());
        let (draft, ()) = self.create(new, query, stream.size(), job, |filling| {
            while let Some((offset, bytes)) = stream.extent().map_err(Error::BadUpload)? {
                write_nonzero(filling, offset, &bytes)?;
            }
            Ok(())
        })?;
        let finish = Finish::of(&draft.located.volume);
        draft.finish(finish)
    }

    /// A body of unknown length goes into the largest volume, which is cut to that length at last.
    fn import_raw(
        &self,
        new: New,
        query: &ImportQuery,
        Body { length, mut bytes }: Body,
        job: &Running,
    ) -> Result<Located> {
        length.inspect(|length| job.expect(*length));
        let size = length.unwrap_or(volumes::MAX_BYTES);
        let mut hash = query.sha256.as_ref().map(|stated| (Context::new(&SHA256), stated));
        let (draft, length) = self.create(new, query, size, job, |filling| {
            let (mut buffer, mut offset) = (Buffer::default(), 0);
            while let count @ 1.. = fill(&mut bytes, &mut buffer).map_err(Error::BadUpload)? {
                hash.iter_mut().for_each(|(hash, _)| hash.update(&buffer[..count]));
                write_nonzero(filling, offset, &buffer[..count])?;
                offset += count as u64;
            }
            Ok(offset)
        })?;
        match hash.map(|(hash, stated)| (hex::encode(hash.finish()), stated.clone())) {
            Some((found, stated)) if !found.eq_ignore_ascii_case(&stated) => {
                Err(Error::WrongChecksum { found, stated })
            }
            _ if length == 0 => Err(volumes::Error::Empty.into()),
            _ if length > size => Err(volumes::Error::TooLarge.into()),
            _ => {
                let finish = Finish { bytes: Some(length), ..Finish::of(&draft.located.volume) };
                draft.finish(finish)
            }
        }
    }

    fn create<T>(
        &self,
        (name, origin): New,
        query: &ImportQuery,
        size: u64,
        job: &Running,
        fill: impl FnOnce(&mut Filling) -> Result<T>,
    ) -> Result<(Draft, T)> {
        let backend = self.catalog.first_backend(query.backend.as_deref())?;
        let (draft, result) = self.writer.create((backend, name, size), job, fill)?;
        draft.set_origin(origin)?;
        Ok((draft, result))
    }

    /// Changes a copy of the volume, and then gives the volume that copy's content in one step.
    fn apply(
        &self,
        name: &str,
        query: &ImportQuery,
        (base, size): (Summary, u64),
        job: &Running,
        change: impl FnOnce(&mut Filling) -> Result<Summary>,
    ) -> Result<Located> {
        let target = match self.catalog.finished(name, query.backend.as_deref()) {
            Err(Error::NoSuchVolume { .. }) => return Err(Error::NoBase(name.into())),
            found => found?,
        };
        self.reverts.require_writable(&target)?;
        let before = self.unfinished.snapshot(&target)?;
        let is_sized = before.located.volume.bytes == base.size_bytes;
        if !is_sized || self.reader.summary(&before.located, job)? != base {
            return Err(Error::WrongBase(name.into()));
        }
        let (copy, content) = self.writer.change((&before.located, size), job, change)?;
        // Only a snapshot has a stamp, by which the next difference's base is known unread.
        let after = self.unfinished.snapshot(&copy.located)?;
        self.reader.remember(after.located.volume.stamp, content.fingerprint);

        let _applying = self.applying.lock();
        let now = self.catalog.ask(target.backend.domain.id)?.find(name)?;
        let then = (target.volume.id, target.volume.origin, before.located.volume.stamp);
        if (now.id, now.origin, now.stamp) != then {
            return Err(Error::ChangedMeanwhile(name.into()));
        }
        let volume = self.reverts.revert(&[(&after.located, &target)])?.remove(0);
        Ok(Located { volume, ..target })
    }
}

fn write_nonzero(filling: &mut Filling, offset: u64, bytes: &[u8]) -> Result<()> {
    extents::nonzero(offset, bytes).try_for_each(|(offset, data)| filling.write(offset, data))?;
    filling.reach(offset + bytes.len() as u64)
}

/// Reads until the buffer is full or the body ends, and returns the count.
fn fill(body: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut count = 0;
    while let more @ 1.. = body.read(&mut buffer[count..])? {
        count += more;
        if count == buffer.len() {
            break;
        }
    }
    Ok(count)
}
