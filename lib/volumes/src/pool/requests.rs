//! Carries out the Toolstacks' requests. Trusts the caller for who is asking, and nothing in a
//! request. Each step is one transaction, and a step that is done again changes nothing more.

use super::catalog::{Key, Record, State};
use super::roots::Total;
use super::shares::Account;
use super::{Outcome, Pool};
use crate::protocol::{Answer, Finish, Handle, MAX_REPLY, Page, Pair, Request, encode};
use crate::random::random_id;
use crate::{BLOCK, Error, MAX_BYTES, MAX_TOGETHER, Origin, Owner, Stamp, UPDATES};

/// One request for a list looks at no more slots than this.
const SLOTS_AT_ONCE: u64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Unused,
    Read,
    Write,
}

/// What goes on around a pool.
pub trait Host {
    fn use_of(&self, volume: Key) -> Use;
    /// Whether the request comes from the host's own Toolstack.
    fn is_hosts_toolstack(&self) -> bool;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Done(Answer),
    /// Make the same request again, and call [`Pool::reclaim`] in between.
    Unfinished {
        bytes_left: u64,
    },
}

/// Who asks, with which request, and in which surroundings.
#[derive(Clone, Copy)]
struct Asker<'a> {
    owner: Owner,
    id: u64,
    host: &'a dyn Host,
}

impl Asker<'_> {
    fn describe(&self, record: &Record) -> crate::Volume {
        record.describe(self.host.use_of(record.key()) != Use::Unused)
    }

    fn one(&self, record: &Record) -> Progress {
        Progress::Done(Answer::Volume(self.describe(record)))
    }

    fn unused(&self, record: &Record) -> Result<(), Error> {
        let is_unused = self.host.use_of(record.key()) == Use::Unused;
        if is_unused { Ok(()) } else { Err(Error::InUse(record.name())) }
    }
}

fn thin(record: Record) -> Result<Record, Error> {
    if record.plain { Err(Error::Plain(record.name())) } else { Ok(record) }
}

fn changeable(record: Record) -> Result<Record, Error> {
    if record.read_only { Err(Error::ReadOnly(record.name())) } else { thin(record) }
}

/// Refuses pairs whose outcome would depend on their order.
fn check_pairs(pairs: &[Pair], sources_repeat: bool) -> Result<(), Error> {
    if pairs.len() > MAX_TOGETHER {
        return Err(Error::TooManyTogether);
    }
    let names = || pairs.iter().flat_map(|pair| [&pair.source, &pair.target]);
    let mut single = names().skip(sources_repeat.into()).step_by(1 + usize::from(sources_repeat));
    match single.find(|name| names().filter(|other| other == name).count() > 1) {
        Some(name) => Err(Error::Twice(name.clone())),
        None => Ok(()),
    }
}

const DONE: Progress = Progress::Done(Answer::Done);

impl Pool {
    /// Takes request `id` of `owner` one step further.
    pub fn apply(
        &mut self,
        owner: Owner,
        id: u64,
        request: &Request,
        host: &dyn Host,
    ) -> Result<Progress, Error> {
        let asker = Asker { owner, id, host };
        if let Request::Finish { volumes } = request
            && let Some(progress) = self.shorten(asker, volumes)?
        {
            return Ok(progress);
        }
        let result = self.transaction(|pool| pool.step(asker, request));
        if let (Ok(_), Request::Create { .. } | Request::Delete { .. }) = (&result, request) {
            self.publish()?;
        }
        match (&result, request) {
            // Deleted volumes may be about to make room.
            (Err(Error::Full { .. } | Error::NoSpace { .. }), _)
            | (Ok(_), Request::Delete { wait: true, .. }) => {
                self.await_freeing(owner)?.map_or(result, Ok)
            }
            _ => result,
        }
    }

    fn step(&mut self, asker: Asker, request: &Request) -> Result<Progress, Error> {
        let owner = asker.owner;
        match request {
            Request::Init { .. } | Request::Drives { .. } => Err(Error::Protocol),
            Request::Space => Ok(Progress::Done(Answer::Space(self.space(owner)?))),
            Request::List { from } => self.list_from(asker, *from),
            Request::Find { name } => Ok(asker.one(&self.existing(owner, name)?)),
            Request::Ranges { volume, since, from } => {
                let since = since.as_ref().map(|it| self.by_handle(owner, it)).transpose()?;
                let volume = self.by_handle(owner, volume)?;
                Ok(Progress::Done(Answer::Ranges(self.ranges(&volume, since.as_ref(), *from)?)))
            }
            Request::Create { name, bytes, complete, reserved } => {
                self.create_volume(asker, name, *bytes, *complete, *reserved)
            }
            Request::Copy { pairs, read_only, complete } => {
                check_pairs(pairs, true).map_err(|error| match error {
                    Error::Twice(name) if pairs.len() == 1 => Error::Exists(name),
                    other => other,
                })?;
                for (index, pair) in (0..).zip(pairs) {
                    let asker = Asker { id: asker.id.wrapping_add(index), ..asker };
                    self.copy(asker, pair, *read_only, *complete)?;
                }
                self.answer_with(asker, pairs.iter().map(|pair| &pair.target))
            }
            Request::Finish { volumes } => {
                volumes.iter().try_for_each(|finish| self.finish(owner, finish))?;
                self.answer_with(asker, volumes.iter().map(|finish| &finish.volume.name))
            }
            Request::Revert { pairs, consume } => {
                check_pairs(pairs, !consume)?;
                pairs.iter().try_for_each(|pair| self.revert(asker, pair, *consume))?;
                self.answer_with(asker, pairs.iter().map(|pair| &pair.target))
            }
            Request::Rename { volume, name } => self.rename(asker, volume, name),
            Request::Resize { name, bytes } => self.resize(asker, name, *bytes),
            Request::Unreserve { name } => {
                let mut record = thin(self.existing(owner, name)?)?;
                record.reserved = false;
                self.save(&record).map(|()| asker.one(&record))
            }
            Request::SetOrigin { volume, origin } => {
                let mut record = self.by_handle(owner, volume)?;
                record.origin = *origin;
                self.save(&record).map(|()| DONE)
            }
            Request::Delete { volume, .. } => {
                let found = self.by_name(owner, &volume.name)?.filter(|it| it.id == volume.id);
                found.map_or(Ok(()), |record| self.remove(asker, &record)).map(|()| DONE)
            }
        }
    }

    fn await_freeing(&mut self, owner: Owner) -> Result<Option<Progress>, Error> {
        let account = self.accounts()?.into_iter().find(|it| it.owner == owner && it.deleted != 0);
        let wait = |it: Account| match self.stuck.get(&it.index) {
            Some(error) => Err(error.clone()),
            None => Ok(Progress::Unfinished { bytes_left: it.freeing.min(it.used) }),
        };
        account.map(wait).transpose()
    }

    fn answer_with<'a>(
        &mut self,
        asker: Asker,
        names: impl Iterator<Item = &'a String>,
    ) -> Result<Progress, Error> {
        let volumes = names.map(|name| Ok(asker.describe(&self.existing(asker.owner, name)?)));
        Ok(Progress::Done(Answer::Volumes(volumes.collect::<Result<_, Error>>()?)))
    }

    fn list_from(&mut self, asker: Asker, from: u64) -> Result<Progress, Error> {
        let (account, slots) = (self.account_of(asker.owner)?, self.total(Total::Slots)?);
        let end = slots.min(from.saturating_add(SLOTS_AT_ONCE));
        let (mut page, mut room) =
            (Page { items: Vec::new(), next: (end < slots).then_some(end) }, MAX_REPLY - 16);
        for slot in from..end {
            let record = self.record(slot)?;
            if record.is_listed() && Some(record.account) == account {
                let volume = asker.describe(&record);
                let Some(left) =
                    room.checked_sub(encode(&Ok(Answer::Volume(volume.clone()))).len())
                else {
                    page.next = Some(slot);
                    break;
                };
                room = left;
                page.items.push(volume);
            }
        }
        Ok(Progress::Done(Answer::List(page)))
    }

    fn remove(&mut self, asker: Asker, record: &Record) -> Result<(), Error> {
        asker.unused(record)?;
        let record = self.unlist(record.slot)?;
        self.doom(record)
    }

    /// Returns the volume that has this name and `id`, or else makes sure that the name is free.
    /// An unfinished volume gives way.
    fn claim(&mut self, asker: Asker, name: &str, id: u64) -> Result<Option<Record>, Error> {
        match self.by_name(asker.owner, name)? {
            Some(record) if record.id == id => Ok(Some(record)),
            Some(record) if record.state == State::Complete => Err(Error::Exists(name.into())),
            Some(record) => self.remove(asker, &record).map(|()| None),
            None => Ok(None),
        }
    }

    fn create_volume(
        &mut self,
        asker: Asker,
        name: &str,
        bytes: u64,
        complete: bool,
        reserved: bool,
    ) -> Result<Progress, Error> {
        let mut record = Record::new(self.open_account(asker.owner)?, asker.id, name, bytes)?;
        let is_plain = name == UPDATES && asker.host.is_hosts_toolstack();
        if let Some(begun) = self.claim(asker, name, asker.id)? {
            record = begun;
        } else if is_plain && let Some(slot) = self.total(Total::UpdatesSlot)?.checked_sub(1) {
            let is_leaving = !self.record(slot)?.is_listed();
            let waiting = Progress::Unfinished { bytes_left: bytes };
            return is_leaving.then_some(waiting).ok_or_else(|| Error::Exists(name.into()));
        } else {
            record.reserved = reserved || is_plain;
            self.place(&mut record)?;
            if is_plain {
                self.make_plain(&mut record)?;
            }
            self.list(&mut record)?;
        }
        let (blocks, state) =
            (record.blocks(), if complete { State::Complete } else { record.state });
        self.grow(asker, record, blocks, |record| record.state = state)
    }

    /// Takes a step towards a volume of that many blocks, and makes the `last` change once it is.
    fn grow(
        &mut self,
        asker: Asker,
        mut record: Record,
        blocks: u64,
        last: impl FnOnce(&mut Record),
    ) -> Result<Progress, Error> {
        if record.reserved {
            self.fill(&mut record, blocks)?;
        }
        if record.reserved && record.mapped < blocks {
            let bytes_left = (blocks - record.mapped) * BLOCK;
            return self.save(&record).map(|()| Progress::Unfinished { bytes_left });
        }
        last(&mut record);
        self.save(&record).map(|()| asker.one(&record))
    }

    fn resize(&mut self, asker: Asker, name: &str, bytes: u64) -> Result<Progress, Error> {
        let record = self.existing(asker.owner, name)?;
        match bytes {
            0 => Err(Error::Empty),
            _ if bytes > MAX_BYTES => Err(Error::TooLarge),
            _ if bytes < record.bytes => {
                Err(Error::WouldShrink { name: name.into(), bytes: record.bytes })
            }
            _ if bytes == record.bytes => Ok(asker.one(&record)),
            _ => self.grow(asker, changeable(record)?, bytes.div_ceil(BLOCK), |record| {
                (record.bytes, record.stamp) = (bytes, None);
            }),
        }
    }

    fn copy(
        &mut self,
        asker: Asker,
        pair: &Pair,
        read_only: bool,
        complete: bool,
    ) -> Result<(), Error> {
        if self.claim(asker, &pair.target, asker.id)?.is_some() {
            return Ok(());
        }
        let mut source = thin(self.existing(asker.owner, &pair.source)?)?;
        if complete && source.state != State::Complete {
            return Err(Error::Incomplete(pair.source.clone()));
        }
        if read_only && source.stamp.is_none() {
            source.stamp = Some(new_stamp()?);
            self.save(&source)?;
        }
        let mut copy = Record::new(source.account, asker.id, &pair.target, source.bytes)?;
        (copy.root, copy.mapped, copy.stamp) = (source.root, source.mapped, source.stamp);
        (copy.source, copy.read_only) = (Some(source.id), read_only);
        copy.state = if complete { State::Complete } else { State::Unfinished };
        self.place(&mut copy)?;
        self.add_reference(source.root)?;
        self.list(&mut copy)
    }

    /// Discards what lies beyond the lengths of volumes that are being finished.
    fn shorten(&mut self, asker: Asker, volumes: &[Finish]) -> Result<Option<Progress>, Error> {
        if volumes.len() > MAX_TOGETHER {
            return Err(Error::TooManyTogether);
        }
        for finish in volumes {
            let record = self.by_handle(asker.owner, &finish.volume)?;
            let Some(bytes) = finish.bytes.filter(|bytes| *bytes < record.bytes) else { continue };
            if bytes == 0 || record.state == State::Complete {
                let shrinks = Error::WouldShrink { name: record.name(), bytes: record.bytes };
                return Err(if bytes == 0 { Error::Empty } else { shrinks });
            }
            asker.unused(&changeable(record)?)?;
            match self.discard(record.key(), bytes..record.bytes) {
                Outcome::Done => {}
                Outcome::Later => return Ok(Some(Progress::Unfinished { bytes_left: 0 })),
                Outcome::Full { .. } => return Err(Error::Full { wanted: BLOCK, available: 0 }),
                _ => return Err(Error::Io(format!("volume {} could not be cut", record.name()))),
            }
        }
        Ok(None)
    }

    fn finish(&mut self, owner: Owner, finish: &Finish) -> Result<(), Error> {
        let mut record = self.by_handle(owner, &finish.volume)?;
        if record.state == State::Complete {
            return Ok(());
        }
        if record.reserved
            && record.mapped
                < finish.bytes.unwrap_or(record.bytes).min(record.bytes).div_ceil(BLOCK)
        {
            return Err(Error::Incomplete(record.name()));
        }
        record.state = State::Complete;
        record.bytes = record.bytes.min(finish.bytes.unwrap_or(u64::MAX));
        record.read_only |= finish.read_only;
        record.stamp = finish.stamp.or(record.stamp);
        if record.read_only && record.stamp.is_none() {
            record.stamp = Some(new_stamp()?);
        }
        self.save(&record)
    }

    fn revert(&mut self, asker: Asker, pair: &Pair, consume: bool) -> Result<(), Error> {
        let mut target = changeable(self.existing(asker.owner, &pair.target)?)?;
        if target.reverted_by == asker.id && asker.id != 0 {
            return Ok(());
        }
        asker.unused(&target)?;
        let mut old = thin(self.existing(asker.owner, &pair.source)?)?;
        std::mem::swap(&mut target.root, &mut old.root);
        std::mem::swap(&mut target.mapped, &mut old.mapped);
        (target.bytes, target.stamp, target.reverted_by) = (old.bytes, old.stamp, asker.id);
        // Only a volume that has all of its blocks and no others is reserved.
        target.reserved &= target.mapped == target.blocks();
        self.save(&target)?;
        if consume {
            asker.unused(&old)?;
            self.unlist(old.slot)?;
        } else {
            self.place(&mut old)?;
            self.add_reference(target.root)?;
        }
        self.doom(old)
    }

    fn rename(&mut self, asker: Asker, volume: &Handle, name: &str) -> Result<Progress, Error> {
        if let Some(renamed) = self.claim(asker, name, volume.id)? {
            return Ok(asker.one(&renamed));
        }
        let record = thin(self.by_handle(asker.owner, volume)?)?;
        asker.unused(&record)?;
        let mut record = self.unlist(record.slot)?.named(name)?;
        record.origin = Origin::default();
        self.list(&mut record).map(|()| asker.one(&record))
    }
}

fn new_stamp() -> Result<Stamp, Error> {
    Ok(Stamp::from(u128::from(random_id()?) << 64 | u128::from(random_id()?)))
}
