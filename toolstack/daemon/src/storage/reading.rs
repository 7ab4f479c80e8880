//! Reads a volume as it is at one instant, and only the ranges that BlkBack says may matter.
//!
//! It also remembers the fingerprints of contents that it has seen whole. BlkBack is trusted to
//! give volumes the same stamp only if they have the same bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use volumes::Stamp;
use xoar_api::stream::{Buffer, Encoder, Fingerprint, Header, MAX_RUN, Summary};
use xoar_guests::sync::Monitor;

use super::catalog::{Catalog, Located};
use super::direct::DirectDisk;
use super::jobs::Running;
use super::unfinished::{Draft, Unfinished};
use crate::error::Result;

const MAX_FINGERPRINTS: usize = 4096;

pub struct Reader {
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
    /// The oldest comes first.
    fingerprints: Monitor<VecDeque<(Stamp, Fingerprint)>>,
}

/// A volume whose content does not change while it is read.
pub enum Frozen {
    Snapshot(Located),
    Temporary(Draft),
}

/// Goes through a volume from its start to its end, and counts that as a job's progress.
pub struct Walk {
    disk: DirectDisk,
    buffer: Buffer,
    client: volumes::Client,
    volume: volumes::Volume,
    since: Option<volumes::Volume>,
    ranges: VecDeque<volumes::protocol::Range>,
    next_page: Option<u64>,
    position: u64,
}

/// A volume's stream, whole or as a difference.
pub struct Stream {
    reader: Arc<Reader>,
    walk: Walk,
    base: Option<(DirectDisk, Buffer)>,
    encoder: Option<Encoder>,
}

impl Frozen {
    pub fn located(&self) -> &Located {
        match self {
            Self::Snapshot(located) | Self::Temporary(Draft { located, .. }) => located,
        }
    }
}

impl Reader {
    pub fn new(catalog: &Arc<Catalog>, unfinished: &Arc<Unfinished>) -> Self {
        let (catalog, unfinished) = (catalog.clone(), unfinished.clone());
        Self { catalog, unfinished, fingerprints: Monitor::default() }
    }

    pub fn freeze(&self, located: &Located) -> Result<Frozen> {
        Ok(match located.volume.read_only {
            true => Frozen::Snapshot(located.clone()),
            false => Frozen::Temporary(self.unfinished.snapshot(located)?),
        })
    }

    /// Attaches a snapshot. With `since`, the walk leaves out what the two surely have in common.
    pub fn walk(&self, snapshot: &Located, since: Option<&Located>) -> Result<Walk> {
        Ok(Walk {
            disk: DirectDisk::attach(&self.catalog, snapshot, false)?,
            buffer: Buffer::default(),
            client: self.catalog.ask(snapshot.backend.domain.id)?,
            volume: snapshot.volume.clone(),
            since: since.map(|since| since.volume.clone()),
            ranges: VecDeque::new(),
            next_page: Some(0),
            position: 0,
        })
    }

    /// The base is another snapshot on the same BlkBack, with its content.
    pub fn stream(
        self: &Arc<Self>,
        snapshot: &Located,
        base: Option<(&Located, Summary)>,
    ) -> Result<Stream> {
        let (since, content) = base.unzip();
        let attach = |since| DirectDisk::attach(&self.catalog, since, false);
        Ok(Stream {
            reader: self.clone(),
            walk: self.walk(snapshot, since)?,
            base: since.map(attach).transpose()?.map(|disk| (disk, Buffer::default())),
            encoder: Some(Encoder::new(Header { size: snapshot.volume.bytes, base: content })),
        })
    }

    /// Reads all of a snapshot, unless its content has been seen since this VM's last restart.
    pub fn summary(&self, snapshot: &Located, job: &Running) -> Result<Summary> {
        let volumes::Volume { bytes: size_bytes, stamp, .. } = snapshot.volume;
        let known = self.fingerprints.lock().iter().find(|it| Some(it.0) == stamp).copied();
        let mut fingerprint = known.map(|(_, fingerprint)| fingerprint).unwrap_or_default();
        if known.is_none() {
            job.expect(size_bytes);
            let mut walk = self.walk(snapshot, None)?;
            while let Some((range, bytes)) = walk.step(job)? {
                fingerprint = fingerprint + Fingerprint::of(range.start, bytes);
            }
            self.remember(stamp, fingerprint);
        }
        Ok(Summary { size_bytes, fingerprint })
    }

    pub fn remember(&self, stamp: Option<Stamp>, fingerprint: Fingerprint) {
        let mut known = self.fingerprints.lock();
        known.retain(|it| Some(it.0) != stamp);
        if known.len() == MAX_FINGERPRINTS {
            known.pop_front();
        }
        known.extend(stamp.map(|stamp| (stamp, fingerprint)));
    }
}

impl Walk {
    /// Returns the next range, of at most [`MAX_RUN`] bytes, and what the volume has there.
    pub fn step(&mut self, job: &Running) -> Result<Option<(Range<u64>, &[u8])>> {
        while self.ranges.is_empty()
            && let Some(from) = self.next_page
        {
            job.advance(0)?;
            let page = self.client.ranges(&self.volume, self.since.as_ref(), from)?;
            (self.ranges, self.next_page) = (page.items.into(), page.next);
        }
        let Some(first) = self.ranges.front_mut() else {
            let rest = self.volume.bytes - std::mem::replace(&mut self.position, self.volume.bytes);
            return job.advance(rest).map(|()| None);
        };
        let (length, is_mapped) = (first.bytes.min(MAX_RUN as u64), first.mapped);
        let range = first.offset..first.offset + length;
        (first.offset, first.bytes) = (range.end, first.bytes - length);
        self.ranges.pop_front_if(|first| first.bytes == 0);
        job.advance(range.end - std::mem::replace(&mut self.position, range.end))?;
        if is_mapped {
            return Ok(Some((range.clone(), self.disk.read(&range, &mut self.buffer)?)));
        }
        let zeros = &mut self.buffer[..length as usize];
        zeros.fill(0);
        Ok(Some((range, zeros)))
    }
}

impl Stream {
    /// Returns the stream's next bytes. There may be none before its end.
    pub fn part(&mut self, job: &Running) -> Result<Option<Vec<u8>>> {
        let Some(mut encoder) = self.encoder.take() else { return Ok(None) };
        let Some((range, new)) = self.walk.step(job)? else {
            let (last, content) = encoder.finish();
            // A difference's fingerprint rests on its base's, which a client may have stated.
            if self.base.is_none() {
                self.reader.remember(self.walk.volume.stamp, content.fingerprint);
            }
            return Ok(Some(last));
        };
        let old = self.base.as_mut().map(|(disk, buffer)| disk.read(&range, buffer));
        encoder.change(range.start, old.transpose()?.unwrap_or_default(), new);
        Ok(Some(self.encoder.insert(encoder).take()))
    }
}
