//! The volumes' records, and a hash table that finds them by their owners and names.

use sha2::{Digest, Sha256};

use super::map::{Entry, MAX_HEIGHT};
use super::roots::{Array, FAN_OUT, Total, number};
use super::{Pool, damaged};
use crate::protocol::Handle;
use crate::{
    BLOCK, Error, MAX_BYTES, MAX_NAME, MAX_VOLUMES, Origin, Owner, Stamp, Volume, check_name,
};

const RECORD_WORDS: usize = 18;
const _: () = assert!(FAN_OUT.is_multiple_of(RECORD_WORDS as u64));
const NAME_BYTES: usize = MAX_NAME.next_multiple_of(8);
const BUCKETS: u64 = 4 * FAN_OUT;

/// Means one volume for as long as it exists, whatever it is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub(super) slot: u64,
    pub(super) id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Free,
    Unfinished,
    Complete,
    /// It has no name any more, and its blocks are being freed.
    Deleted,
}

#[derive(Clone, Copy)]
pub struct Record {
    pub slot: u64,
    pub state: State,
    pub read_only: bool,
    pub reserved: bool,
    /// It is a partition too, so its blocks never move and are never shared.
    pub plain: bool,
    pub account: u64,
    pub id: u64,
    /// This is the request that last reverted it.
    pub reverted_by: u64,
    pub bytes: u64,
    pub origin: Origin,
    pub root: Entry,
    /// This counts blocks. In a plain volume it counts those that have been zeroed for it.
    pub mapped: u64,
    pub stamp: Option<Stamp>,
    pub source: Option<u64>,
    pub created: u64,
    /// This links to the next in its bucket, among its account's deleted ones, or among the free.
    pub next: u64,
    /// It had this many blocks when it was converted.
    pub converted: u64,
    pub name: [u8; NAME_BYTES],
}

impl Record {
    /// It has no slot yet.
    pub fn new(account: u64, id: u64, name: &str, bytes: u64) -> Result<Self, Error> {
        if bytes == 0 || bytes > MAX_BYTES {
            return Err(if bytes == 0 { Error::Empty } else { Error::TooLarge });
        }
        let created = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (state, blank) = (State::Unfinished, Self::decode(0, [0; RECORD_WORDS])?);
        Self { state, account, id, bytes, created, ..blank }.named(name)
    }

    pub fn named(mut self, name: &str) -> Result<Self, Error> {
        check_name(name)?;
        self.name = [0; NAME_BYTES];
        self.name[..name.len()].copy_from_slice(name.as_bytes());
        Ok(self)
    }

    pub fn name(&self) -> String {
        self.name.iter().take_while(|byte| **byte != 0).map(|&byte| char::from(byte)).collect()
    }

    pub fn key(&self) -> Key {
        Key { slot: self.slot, id: self.id }
    }

    pub fn blocks(&self) -> u64 {
        self.bytes.div_ceil(BLOCK)
    }

    pub fn is_listed(&self) -> bool {
        matches!(self.state, State::Unfinished | State::Complete)
    }

    /// Until then, a plain volume would show earlier bytes.
    pub fn is_zeroed(&self) -> bool {
        !self.plain || self.mapped >= self.blocks()
    }

    pub fn describe(&self, attached: bool) -> Volume {
        let Self { id, bytes, origin, read_only, reserved, stamp, source, created, .. } = *self;
        Volume {
            id,
            name: self.name(),
            bytes,
            complete: self.state == State::Complete,
            attached,
            origin,
            read_only,
            reserved,
            mapped_bytes: self.mapped * BLOCK,
            stamp,
            source,
            created,
        }
    }

    fn encode(&self) -> [u64; RECORD_WORDS] {
        let flags = [self.read_only, self.reserved, self.plain, self.source.is_some()];
        let flags = flags.iter().rfold(0, |bits, flag| bits << 1 | u64::from(*flag));
        let stamp = self.stamp.map_or(0, u128::from);
        let name = |index: usize| u64::from_le_bytes(self.name.as_chunks().0[index]);
        [
            self.account << 8 | flags << 2 | self.state as u64,
            self.id,
            self.reverted_by,
            self.bytes,
            self.origin.0,
            self.root.encode(),
            self.mapped,
            stamp as u64,
            (stamp >> 64) as u64,
            self.source.unwrap_or(0),
            self.created,
            self.next,
            self.converted,
            name(0),
            name(1),
            name(2),
            name(3),
            name(4),
        ]
    }

    fn decode(slot: u64, words: [u64; RECORD_WORDS]) -> Result<Self, Error> {
        let [head, id, reverted_by, bytes, origin, root, mapped, rest @ ..] = words;
        let [low, high, source, created, next, converted, name @ ..] = rest;
        if bytes > MAX_BYTES || mapped.max(converted) > MAX_BYTES / BLOCK {
            return Err(damaged("a volume that is too large"));
        }
        let flag = |index: u32| head >> (2 + index) & 1 != 0;
        let stamp = u128::from(high) << 64 | u128::from(low);
        let name = name.map(u64::to_le_bytes);
        Ok(Self {
            slot,
            state: [State::Free, State::Unfinished, State::Complete, State::Deleted]
                [head as usize % 4],
            read_only: flag(0),
            reserved: flag(1),
            plain: flag(2),
            account: number(head)? >> 8,
            id,
            reverted_by,
            bytes,
            origin: Origin(origin),
            root: Entry::decode(root, MAX_HEIGHT)?,
            mapped,
            stamp: (stamp != 0).then(|| stamp.into()),
            source: flag(3).then_some(source),
            created,
            next: number(next)?,
            converted,
            name: std::array::from_fn(|index| name.as_flattened()[index]),
        })
    }
}

impl Pool {
    pub(super) fn record(&mut self, slot: u64) -> Result<Record, Error> {
        Record::decode(slot, self.read(Array::Records, slot * RECORD_WORDS as u64)?)
    }

    pub(super) fn save(&mut self, record: &Record) -> Result<(), Error> {
        self.write(Array::Records, record.slot * RECORD_WORDS as u64, &record.encode())
    }

    pub(super) fn by_key(&mut self, key: Key) -> Result<Record, Error> {
        let record = Some(self.record(key.slot)?).filter(|it| it.is_listed() && it.id == key.id);
        record.ok_or_else(|| Error::Io("the volume is gone".into()))
    }

    /// The pool's id goes into the hash, so that no tenant can aim its names at one bucket.
    fn bucket(&self, record: &Record) -> u64 {
        let salt = [self.membership.pool, record.account].map(u64::to_le_bytes);
        let hash =
            Sha256::new().chain_update(salt.as_flattened()).chain_update(record.name).finalize();
        u64::from(u32::from_le_bytes(std::array::from_fn(|index| hash[index]))) % BUCKETS
    }

    /// Returns the first record of a bucket that is `wanted`.
    fn search(
        &mut self,
        bucket: u64,
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Option<Record>, Error> {
        let mut link = number(self.read_one(Array::Buckets, bucket)?)?;
        for _ in 0..MAX_VOLUMES {
            let Some(slot) = link.checked_sub(1) else { return Ok(None) };
            let record = self.record(slot)?;
            if !record.is_listed() {
                break;
            }
            if wanted(&record) {
                return Ok(Some(record));
            }
            link = record.next;
        }
        Err(damaged("a broken index of names"))
    }

    /// Another owner's volume is not found, just as one that does not exist.
    pub(super) fn by_name(&mut self, owner: Owner, name: &str) -> Result<Option<Record>, Error> {
        check_name(name)?;
        let Some(account) = self.account_of(owner)? else { return Ok(None) };
        let like = Record::new(account, 0, name, 1)?;
        self.search(self.bucket(&like), |it| (it.account, it.name) == (account, like.name))
    }

    pub(super) fn existing(&mut self, owner: Owner, name: &str) -> Result<Record, Error> {
        self.by_name(owner, name)?.ok_or_else(|| Error::NotFound(name.into()))
    }

    pub(super) fn by_handle(&mut self, owner: Owner, handle: &Handle) -> Result<Record, Error> {
        let found = self.by_name(owner, &handle.name)?.filter(|it| it.id == handle.id);
        found.ok_or_else(|| Error::NotFound(handle.name.clone()))
    }

    /// Finds a volume that may be attached, if only by its Toolstack.
    pub fn find(&mut self, owner: Owner, name: &str) -> Result<(Key, Volume), Error> {
        let record = self.existing(owner, name)?;
        let found = record.is_zeroed().then(|| (record.key(), record.describe(false)));
        found.ok_or_else(|| Error::Incomplete(name.into()))
    }

    pub fn describe(&mut self, key: Key) -> Result<Volume, Error> {
        self.by_key(key).map(|record| record.describe(false))
    }

    /// Gives a volume an origin, unless it has one.
    pub(crate) fn set_first_origin(&mut self, key: Key, origin: Origin) -> Result<(), Error> {
        self.transaction(|pool| match pool.by_key(key)? {
            record if record.origin == Origin::default() => pool.save(&Record { origin, ..record }),
            _ => Ok(()),
        })
    }

    /// Gives a record a slot, in which it is not saved yet.
    pub(super) fn place(&mut self, record: &mut Record) -> Result<(), Error> {
        self.need_pages()?;
        if let Some(slot) = self.total(Total::FirstFreeSlot)?.checked_sub(1) {
            let free = self.record(slot)?;
            if free.state != State::Free {
                return Err(damaged("a volume among the free slots"));
            }
            record.slot = slot;
            return self.set_total(Total::FirstFreeSlot, free.next);
        }
        record.slot = self.total(Total::Slots)?;
        self.add_to_total(Total::Slots, 1)
    }

    pub(super) fn free_slot(&mut self, slot: u64) -> Result<(), Error> {
        let next = self.total(Total::FirstFreeSlot)?;
        self.save(&Record { next, ..Record::decode(slot, [0; RECORD_WORDS])? })?;
        self.set_total(Total::FirstFreeSlot, slot + 1)
    }

    /// Saves a record that has a slot, and enters its name, which must be free.
    pub(super) fn list(&mut self, record: &mut Record) -> Result<(), Error> {
        let mut account = self.account(record.account)?;
        if account.volumes >= MAX_VOLUMES as u64 {
            return Err(Error::TooMany);
        }
        account.volumes += 1;
        account.converted += record.converted * BLOCK;
        self.save_account(&account)?;
        self.need_pages()?;
        let bucket = self.bucket(record);
        record.next = self.read_one(Array::Buckets, bucket)?;
        self.write(Array::Buckets, bucket, &[record.slot + 1])?;
        self.save(record)
    }

    /// Takes a volume's name out of the index, and returns its record as it is now.
    pub(super) fn unlist(&mut self, slot: u64) -> Result<Record, Error> {
        let record = self.record(slot)?;
        let mut account = self.account(record.account)?;
        account.volumes = account.volumes.saturating_sub(1);
        account.converted = account.converted.saturating_sub(record.converted * BLOCK);
        self.save_account(&account)?;
        let bucket = self.bucket(&record);
        match self.search(bucket, |it| it.next == slot + 1)? {
            Some(before) => self.save(&Record { next: record.next, ..before })?,
            None => self.write(Array::Buckets, bucket, &[record.next])?,
        }
        Ok(record)
    }
}
