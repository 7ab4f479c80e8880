//! Carries out requests on a table. Trusts the caller for who is asking, and nothing in a request.
//!
//! An entry only ever covers bytes that were zeroed or copied for it, so no volume shows what was
//! there before. A long request therefore grows an entry step by step, and the entry is all the
//! record of progress that a rollback needs. A new volume, or one that moves to find room, grows
//! as the table's one scratch entry, which takes its final place in a single update.
//!
//! An entry is given up the same way in reverse: it shrinks over bytes that have been zeroed, so
//! that free space holds nothing of a volume that was deleted or has moved.

use crate::medium::{CHUNK, is_zero};
use crate::protocol::{Answer, PAGE, Page, Request};
use crate::table::State;
use crate::{Error, Extent, MAX_VOLUMES, Medium, Origin, Owner, Table, Volume, check_name};

/// How much is zeroed between looks at the clock.
const ZERO_CHUNK: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Unused,
    Read,
    Write,
}

/// What goes on around a table.
pub trait Host {
    fn use_of(&self, volume: &Extent) -> Use;
    /// Whether a long request should save its progress and give way.
    fn should_pause(&self) -> bool;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Done(Answer),
    /// Make the same request again, before any other long one.
    Unfinished,
}

fn describe(extent: &Extent, host: &impl Host) -> Volume {
    let (complete, attached) = (extent.is_complete(), host.use_of(extent) != Use::Unused);
    let Extent { id, bytes, origin, .. } = *extent;
    Volume { id, name: extent.name.clone(), bytes, complete, attached, origin, ..Volume::default() }
}

fn done(extent: &Extent, host: &impl Host) -> Result<Progress, Error> {
    Ok(Progress::Done(Answer::Volume(describe(extent, host))))
}

fn as_list(progress: Progress) -> Progress {
    match progress {
        Progress::Done(Answer::Volume(volume)) => Progress::Done(Answer::Volumes(vec![volume])),
        other => other,
    }
}

fn allow(most: Use, extent: &Extent, host: &impl Host) -> Result<(), Error> {
    if host.use_of(extent) <= most { Ok(()) } else { Err(Error::InUse(extent.name.clone())) }
}

impl<M: Medium> Table<M> {
    /// Takes request `id` of `owner` one step further. After [`Error::Io`], open the table anew.
    pub fn apply(
        &mut self,
        owner: Owner,
        id: u64,
        request: &Request,
        host: &impl Host,
    ) -> Result<Progress, Error> {
        let new = |name: &str, bytes, state| {
            check_name(name).map(|()| Extent {
                owner,
                id,
                name: name.into(),
                offset: 0,
                bytes,
                origin: Origin::default(),
                state,
            })
        };
        match request {
            Request::Init { .. } => Ok(Progress::Done(Answer::Done)),
            Request::List { from } => {
                let own = self.extents().filter(|extent| extent.owner == owner);
                let page = own.skip(*from as usize).take(PAGE);
                let items = Vec::from_iter(page.map(|extent| describe(extent, host)));
                let next = (items.len() == PAGE).then_some(from + PAGE as u64);
                Ok(Progress::Done(Answer::List(Page { items, next })))
            }
            Request::Find { name } => done(self.find(owner, name)?, host),
            Request::Create { bytes: 0, .. } | Request::Resize { bytes: 0, .. } => {
                Err(Error::Empty)
            }
            Request::Create { name, bytes, complete, .. } => {
                let state = if *complete { State::Ready } else { State::Unfinished };
                self.add(new(name, *bytes, state)?, None, host)
            }
            Request::Copy { pairs, read_only: false, complete: true } if pairs.len() == 1 => {
                let source = self.find_complete(owner, &pairs[0].source)?.clone();
                let new = new(&pairs[0].target, source.bytes, State::Ready)?;
                self.add(new, Some(&source), host).map(as_list)
            }
            Request::Finish { volumes } if volumes.len() == 1 => {
                let crate::protocol::Handle { name, id } = &volumes[0].volume;
                let old = self.find(owner, name)?.clone();
                if old.id != *id {
                    return Err(Error::Exists(old.name));
                }
                let new = Extent { state: State::Ready, ..old.clone() };
                self.replace(Some(&old), Some(&new))?;
                done(&new, host).map(as_list)
            }
            Request::Resize { name, bytes } => {
                let old = self.find(owner, name)?.clone();
                if *bytes < old.bytes {
                    return Err(Error::WouldShrink { name: old.name, bytes: old.bytes });
                }
                self.grow(&old, *bytes, id, host)
            }
            Request::SetOrigin { volume, origin } => {
                if let Some(old) = self.with_id(owner, volume.id).cloned() {
                    self.replace(Some(&old), Some(&Extent { origin: *origin, ..old.clone() }))?;
                }
                Ok(Progress::Done(Answer::Done))
            }
            Request::Delete { volume, .. } => match self.with_id(owner, volume.id).cloned() {
                Some(old) if !self.remove(&old, host)? => Ok(Progress::Unfinished),
                _ => Ok(Progress::Done(Answer::Done)),
            },
            _ => Err(Error::Protocol),
        }
    }

    /// As [`Self::find`], for a volume whose import is not pending.
    pub fn find_complete(&self, owner: Owner, name: &str) -> Result<&Extent, Error> {
        let extent = self.find(owner, name)?;
        if extent.is_complete() { Ok(extent) } else { Err(Error::Incomplete(name.into())) }
    }

    fn with_id(&self, owner: Owner, id: u64) -> Option<&Extent> {
        self.extents().find(|extent| extent.owner == owner && extent.id == id)
    }

    fn add(
        &mut self,
        new: Extent,
        source: Option<&Extent>,
        host: &impl Host,
    ) -> Result<Progress, Error> {
        if let Some(made) = self.with_id(new.owner, new.id) {
            return done(made, host);
        }
        if let Ok(old) = self.find(new.owner, &new.name).cloned() {
            if old.is_complete() {
                return Err(Error::Exists(old.name));
            }
            if !self.remove(&old, host)? {
                return Ok(Progress::Unfinished);
            }
        }
        if self.extents().count() >= MAX_VOLUMES {
            return Err(Error::TooMany);
        }
        source.map_or(Ok(()), |source| allow(Use::Read, source, host))?;
        self.build(new.id, new, source, None, host)
    }

    fn grow(
        &mut self,
        old: &Extent,
        bytes: u64,
        request: u64,
        host: &impl Host,
    ) -> Result<Progress, Error> {
        if bytes == old.bytes {
            return self.finish(old, host);
        }
        allow(Use::Unused, old, host)?;
        let mut new = Extent { bytes, ..old.clone() };
        let later = self.extents().map(|other| other.offset).filter(|&at| at > old.offset);
        if bytes > later.min().unwrap_or(self.gpt.usable().end) - old.offset {
            return self.build(request, new, Some(old), Some(old), host);
        }
        // The scratch may lie in the way.
        if !self.clear_scratch(host)? {
            return Ok(Progress::Unfinished);
        }
        new.bytes = self.fill(old.offset, old.bytes..bytes, None, host)?;
        self.replace(Some(old), Some(&new))?;
        if new.bytes == bytes { done(&new, host) } else { Ok(Progress::Unfinished) }
    }

    /// Answers with `volume` once the place that it may have left is zeroed.
    fn finish(&mut self, volume: &Extent, host: &impl Host) -> Result<Progress, Error> {
        if self.clear_scratch(host)? { done(volume, host) } else { Ok(Progress::Unfinished) }
    }

    /// Takes the deletion of a volume a step further, and says whether the volume is gone.
    fn remove(&mut self, old: &Extent, host: &impl Host) -> Result<bool, Error> {
        allow(Use::Unused, old, host)?;
        // No guest may see it half zeroed.
        let doomed = Extent { state: State::Unfinished, ..old.clone() };
        if old.is_complete() {
            self.replace(Some(old), Some(&doomed))?;
        }
        // The scratch may be a copy of it that was cut off.
        Ok(self.clear_scratch(host)? && self.wipe(&doomed, host)?)
    }

    fn clear_scratch(&mut self, host: &impl Host) -> Result<bool, Error> {
        self.scratch().cloned().map_or(Ok(true), |scratch| self.wipe(&scratch, host))
    }

    /// Zeroes an extent from its end, and says whether it is gone.
    fn wipe(&mut self, old: &Extent, host: &impl Host) -> Result<bool, Error> {
        let medium = &mut self.gpt.medium;
        let mut bytes = old.bytes.next_multiple_of(medium.sector_size());
        while bytes > 0 {
            let length = ZERO_CHUNK.min(bytes);
            bytes -= length;
            medium.zero(old.offset + bytes, length)?;
            if host.should_pause() {
                break;
            }
        }
        let rest = (bytes > 0).then(|| Extent { bytes, ..old.clone() });
        self.replace(Some(old), rest.as_ref())?;
        Ok(rest.is_none())
    }

    /// Fills the scratch for `new`, and once it is whole puts it in the place of `old`.
    fn build(
        &mut self,
        request: u64,
        mut new: Extent,
        source: Option<&Extent>,
        old: Option<&Extent>,
        host: &impl Host,
    ) -> Result<Progress, Error> {
        let gaps = self.gaps();
        let fitting = || gaps.iter().filter(|gap| gap.end - gap.start >= new.bytes);
        let begun = self.scratch().filter(|scratch| {
            (scratch.owner, scratch.id) == (new.owner, request)
                && fitting().any(|gap| gap.start == scratch.offset)
        });
        let (offset, filled) = match (begun, fitting().min_by_key(|gap| gap.end - gap.start)) {
            (Some(scratch), _) => (scratch.offset, scratch.bytes),
            (None, Some(gap)) => {
                if !self.clear_scratch(host)? {
                    return Ok(Progress::Unfinished);
                }
                (gap.start, 0)
            }
            (None, None) => {
                let space = self.space();
                let (wanted, largest, free) = (new.bytes, space.largest, space.free);
                return Err(Error::NoSpace { wanted, largest, free });
            }
        };
        new.offset = offset;
        let bytes = self.fill(offset, filled..new.bytes, source, host)?;
        let scratch = self.scratch().cloned();
        let as_scratch = |extent| Extent { id: request, state: State::Scratch, ..extent };
        if bytes < new.bytes {
            self.replace(scratch.as_ref(), Some(&as_scratch(Extent { bytes, ..new })))?;
            return Ok(Progress::Unfinished);
        }
        let left = old.cloned().map(as_scratch);
        self.replace_all(&[(scratch.as_ref(), left.as_ref()), (old, Some(&new))])?;
        self.finish(&new, host)
    }

    /// Fills `range` of the extent at `offset` from `source`, and with zeros past the source's
    /// end. Returns how far it came.
    fn fill(
        &mut self,
        offset: u64,
        range: std::ops::Range<u64>,
        source: Option<&Extent>,
        host: &impl Host,
    ) -> Result<u64, Error> {
        let medium = &mut self.gpt.medium;
        let sector = medium.sector_size();
        let [mut at, end] = [range.start, range.end].map(|bytes| bytes.next_multiple_of(sector));
        let (from, copied) =
            source.map_or((0, 0), |s| (s.offset, s.bytes.next_multiple_of(sector)));
        let mut buffer = Vec::new();
        while at < end {
            let length =
                if at < copied { CHUNK.min(copied - at) } else { ZERO_CHUNK.min(end - at) };
            buffer.resize(if at < copied { length as usize } else { 0 }, 0);
            medium.read_at(from + at.min(copied), &mut buffer)?;
            if is_zero(&buffer) {
                medium.zero(offset + at, length)?;
            } else {
                medium.write_at(offset + at, &buffer)?;
            }
            at += length;
            if host.should_pause() {
                break;
            }
        }
        Ok(at.min(range.end))
    }
}
