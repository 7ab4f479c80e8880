//! Makes volumes, grows them, and finishes them at their final length. These requests may take many
//! steps. Trusts nothing in a request.

use super::catalog::{Record, State};
use super::requests::{Asker, Progress, changeable};
use super::roots::Total;
use super::{Outcome, Pool};
use crate::protocol::Finish;
use crate::{BLOCK, Error, MAX_BYTES, MAX_TOGETHER, Owner, Stamp, UPDATES};

impl Pool {
    pub(super) fn create_volume(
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

    pub(super) fn resize(
        &mut self,
        asker: Asker,
        name: &str,
        bytes: u64,
    ) -> Result<Progress, Error> {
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

    /// Discards what lies beyond the lengths of volumes that are being finished.
    pub(super) fn shorten(
        &mut self,
        asker: Asker,
        volumes: &[Finish],
    ) -> Result<Option<Progress>, Error> {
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

    pub(super) fn finish(&mut self, owner: Owner, finish: &Finish) -> Result<(), Error> {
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
            record.stamp = Some(Stamp::random()?);
        }
        self.save(&record)
    }
}
