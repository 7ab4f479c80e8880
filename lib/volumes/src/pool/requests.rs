//! Carries out the Toolstacks' requests. Trusts the caller for who is asking, and nothing in a
//! request. Each step is one transaction, and a step that is done again changes nothing more.

use super::Pool;
use super::catalog::{Key, Record, State};
use super::roots::Total;
use super::shares::Account;
use crate::protocol::{Answer, Handle, MAX_REPLY, Page, Request, encode};
use crate::{Error, Owner};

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
pub struct Asker<'a> {
    pub owner: Owner,
    pub id: u64,
    pub host: &'a dyn Host,
}

impl Asker<'_> {
    fn describe(&self, record: &Record) -> crate::Volume {
        record.describe(self.host.use_of(record.key()) != Use::Unused)
    }

    pub fn one(&self, record: &Record) -> Progress {
        Progress::Done(Answer::Volume(self.describe(record)))
    }

    pub fn unused(&self, record: &Record) -> Result<(), Error> {
        let is_unused = self.host.use_of(record.key()) == Use::Unused;
        if is_unused { Ok(()) } else { Err(Error::InUse(record.name())) }
    }
}

pub fn thin(record: Record) -> Result<Record, Error> {
    if record.plain { Err(Error::Plain(record.name())) } else { Ok(record) }
}

pub fn changeable(record: Record) -> Result<Record, Error> {
    if record.read_only { Err(Error::ReadOnly(record.name())) } else { thin(record) }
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
                self.copy_all(asker, pairs, *read_only, *complete)?;
                self.answer_with(asker, pairs.iter().map(|pair| &pair.target))
            }
            Request::Finish { volumes } => {
                volumes.iter().try_for_each(|finish| self.finish(owner, finish))?;
                self.answer_with(asker, volumes.iter().map(|finish| &finish.volume.name))
            }
            Request::Revert { pairs, consume } => {
                self.revert_all(asker, pairs, *consume)?;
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
    pub(super) fn claim(
        &mut self,
        asker: Asker,
        name: &str,
        id: u64,
    ) -> Result<Option<Record>, Error> {
        match self.by_name(asker.owner, name)? {
            Some(record) if record.id == id => Ok(Some(record)),
            Some(record) if record.state == State::Complete => Err(Error::Exists(name.into())),
            Some(record) => self.remove(asker, &record).map(|()| None),
            None => Ok(None),
        }
    }

    fn rename(&mut self, asker: Asker, volume: &Handle, name: &str) -> Result<Progress, Error> {
        if let Some(renamed) = self.claim(asker, name, volume.id)? {
            return Ok(asker.one(&renamed));
        }
        let record = thin(self.by_handle(asker.owner, volume)?)?;
        asker.unused(&record)?;
        let mut record = self.unlist(record.slot)?.named(name)?;
        record.origin = record.origin.elsewhere();
        self.list(&mut record).map(|()| asker.one(&record))
    }
}
