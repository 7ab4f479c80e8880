//! Records that wait for the database, in a circle of sectors on a volume with no filesystem.
//!
//! The disk and its BlkBack are not trusted. Each sector carries a code, keyed with the host's
//! secret, that covers the sector before it. So they can lose records, which the database sees as
//! a gap, but cannot change or invent one. A write that was cut short looks the same, and its
//! records are still in Xen's ring.
//!
//! Two headers take turns in saying where the oldest record is. The end is found by reading on
//! from there, so adding records mostly costs one write and one flush. What lies beyond the end is
//! from earlier rounds, so damaged sectors are passed over only for a record with a later stamp.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use ring::{digest, hmac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Record;

const MAGIC: &[u8; 8] = b"XoarSpl\0";
/// Format 1 has zeros in place of the stamps and of the header's `length`.
pub const FORMAT: u8 = 2;
const SECTOR: usize = 512;
/// Each header has a page to itself, so that writing one cannot tear the other.
const HEADERS: [u64; 2] = [0, 4096];
const FIRST_RECORD: u64 = 8192;
/// How many slots may be added before a header says so. The search for the end goes that far.
const UNCOUNTED: usize = 256;

type Code = [u8; 32];
const PAYLOAD: usize = SECTOR - size_of::<Code>();

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the audit spool's disk failed: {0}")]
    Disk(#[from] io::Error),
    #[error("the audit spool has format {0} and this Toolstack reads {FORMAT}; boot a newer image")]
    Newer(u8),
    #[error("the audit spool's volume holds other data; delete or rename that volume")]
    Foreign,
    #[error("the audit spool has another image's key, or both of its headers are damaged")]
    OtherKey,
    #[error("the audit spool's volume has room for no record")]
    TooSmall,
    #[error("a record does not fit a sector of the audit spool")]
    Oversized,
}

/// The secret of the spool of a Toolstack whose API has this PEM key, however its lines end.
pub fn secret_for(key: &str) -> String {
    let key = String::from_iter(key.trim_start_matches('\u{feff}').split_whitespace());
    hex::encode(digest::digest(&digest::SHA256, &[MAGIC, key.as_bytes()].concat()))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Header {
    magic: [u8; 8],
    format: u8,
    generation: u64,
    capacity: u64,
    /// The slot of the oldest record, and the code of the one before it.
    oldest: u64,
    previous: Code,
    /// No waiting record has this stamp or an earlier one.
    removed: Stamp,
    /// How many slots were taken.
    length: u32,
}

/// Orders all that was ever written: the header's generation, and a count of the records.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Stamp(u64, u64);

#[derive(Clone, Copy)]
struct Slot {
    code: Code,
    /// A damaged slot has that of the last whole one.
    stamp: Stamp,
    /// The record's boot and sequence number, or `None` if it is damaged.
    record: Option<([u8; 16], u64)>,
}

impl Slot {
    fn of(record: &Record, stamp: Stamp, code: Code) -> Self {
        Self { code, stamp, record: Some((record.boot, record.sequence)) }
    }

    /// Whether it holds an earlier record of the same boot.
    fn precedes(&self, other: &Record) -> bool {
        self.record.is_some_and(|(boot, sequence)| boot == other.boot && sequence < other.sequence)
    }
}

pub struct Spool {
    file: File,
    /// The first seals, and each may have sealed what is there.
    keys: Vec<hmac::Key>,
    header: Header,
    /// Those of the waiting records.
    slots: VecDeque<Slot>,
    /// The capacity to take on when next empty.
    wanted: u64,
    written: u64,
}

impl Spool {
    /// The size of a volume that holds `records`.
    pub fn bytes_for(records: u32) -> u64 {
        FIRST_RECORD + u64::from(records) * SECTOR as u64
    }

    /// Opens the spool on a device or file, or starts one if that is blank. It uses all the room.
    /// It also reads what was written with a `former` secret.
    pub fn open(mut file: File, secret: &[u8], former: &[&[u8]]) -> Result<Self, Error> {
        let room = file.seek(io::SeekFrom::End(0))?.saturating_sub(FIRST_RECORD) / SECTOR as u64;
        let wanted = Some(room).filter(|&n| n > 0).ok_or(Error::TooSmall)?;
        let secrets = [secret].into_iter().chain(former.iter().copied());
        let keys = secrets.map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret)).collect();
        let header = Header {
            magic: *MAGIC,
            format: FORMAT,
            generation: 0,
            capacity: wanted,
            oldest: 0,
            previous: [0; 32],
            removed: Stamp::default(),
            length: 0,
        };
        let mut spool = Self { file, keys, header, slots: VecDeque::new(), wanted, written: 0 };

        let sectors = [spool.read(HEADERS[0])?, spool.read(HEADERS[1])?];
        let marked = || sectors.iter().filter(|sector| sector.starts_with(MAGIC));
        if let Some(newer) =
            marked().map(|sector| sector[MAGIC.len()]).find(|&format| format > FORMAT)
        {
            return Err(Error::Newer(newer));
        }
        let headers = marked().filter_map(|sector| spool.unseal::<Header>(MAGIC, sector));
        match headers.map(|(header, _)| header).max_by_key(|header| header.generation) {
            Some(header) => spool.header = header,
            None if marked().count() > 0 => return Err(Error::OtherKey),
            None if sectors != [[0; SECTOR]; 2] => return Err(Error::Foreign),
            None => {}
        }
        while spool.read_on()? {}
        // The newer header may be the damaged one, and its generation must not come again.
        let Stamp(last, _) = spool.stamp_before(spool.len());
        spool.header.generation = spool.header.generation.max(last);
        spool.remove(0)?;
        Ok(spool)
    }

    /// Takes in the next record on the disk, and says whether there is one.
    fn read_on(&mut self) -> io::Result<bool> {
        let (mut damaged, mut previous) = (Vec::new(), self.code_before(self.len()));
        let latest = self.stamp_before(self.len());
        let end = self.len().max(self.header.length as usize) + UNCOUNTED;
        for index in self.len()..self.capacity().min(end) {
            let sector = self.read(self.offset(index))?;
            if let Some(((record, stamp), code)) = self.unseal(&previous, &sector)
                && (damaged.is_empty() || stamp > latest)
            {
                self.slots.extend(damaged.into_iter().chain([Slot::of(&record, stamp, code)]));
                return Ok(true);
            }
            previous.copy_from_slice(&sector[PAYLOAD..]);
            damaged.push(Slot { code: previous, stamp: latest, record: None });
        }
        Ok(false)
    }

    /// How many slots are taken.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn capacity(&self) -> usize {
        self.header.capacity as usize
    }

    fn room(&self) -> usize {
        self.capacity() - self.len()
    }

    /// The sequence number of the oldest record.
    pub fn first_sequence(&self) -> Option<u64> {
        self.slots.iter().find_map(|slot| Some(slot.record?.1))
    }

    /// Stores as many of `records` as there is room for, durably, and returns how many.
    pub fn add(&mut self, records: &[Record]) -> Result<usize, Error> {
        let Some(first) = records.first() else { return Ok(0) };
        // After a rollback the ring gives again what was stored and not yet acknowledged.
        while self.slots.back().is_some_and(|slot| {
            slot.record.is_none_or(|(boot, _)| boot == first.boot && !slot.precedes(first))
        }) {
            self.slots.pop_back();
        }
        let mut slots = Vec::new();
        let mut previous = self.code_before(self.len());
        for (index, record) in (self.len()..).zip(records).take(self.room()) {
            self.written += 1;
            let stamp = Stamp(self.header.generation, self.written);
            let sector;
            (sector, previous) = self.seal(&previous, &(record, stamp))?;
            self.file.write_all_at(&sector, self.offset(index))?;
            slots.push(Slot::of(record, stamp, previous));
        }
        if !slots.is_empty() {
            self.file.sync_data()?;
        }
        self.slots.extend(&slots);
        if self.len() > self.header.length as usize + UNCOUNTED {
            self.remove(0)?;
        }
        Ok(slots.len())
    }

    /// Gives up the oldest records until `wanted` fit, or half the spool is free. Returns how many.
    pub fn make_room(&mut self, wanted: usize) -> Result<usize, Error> {
        let wanted = wanted.min(self.capacity().div_ceil(2));
        let Some(short @ 1..) = wanted.checked_sub(self.room()) else { return Ok(0) };
        let mut count = short.max(self.capacity() / 256).min(self.len());
        // A whole boot would go without a trace, unless the next one lacks its first record.
        if matches!(self.slots.get(count), Some(Slot { record: Some((_, 1)), .. })) {
            count += 1;
        }
        self.remove(count)?;
        // Those slots are about to be written, so the other header must not lead to them either.
        self.write_header(self.header)?;
        Ok(count)
    }

    /// The records in the first `limit` slots.
    pub fn oldest(&self, limit: usize) -> Result<Vec<Record>, Error> {
        self.records(0..self.len().min(limit))
    }

    /// The records in those of the taken slots. Damaged ones are left out.
    pub(crate) fn records(&self, slots: Range<usize>) -> Result<Vec<Record>, Error> {
        let mut records = Vec::new();
        for index in slots.filter(|&index| self.slots[index].record.is_some()) {
            let found = self.unseal(&self.code_before(index), &self.read(self.offset(index))?);
            records.extend(found.filter(|it| it.1 == self.slots[index].code).map(|it| it.0));
        }
        Ok(records)
    }

    /// Frees the first `count` slots, durably, and any damaged ones that follow them.
    pub fn remove(&mut self, count: usize) -> Result<(), Error> {
        let count = count + self.slots.range(count..).take_while(|it| it.record.is_none()).count();
        let mut header = self.header;
        header.previous = self.code_before(count);
        header.oldest = (header.oldest + count as u64) % header.capacity;
        (header.removed, header.length) = (self.stamp_before(count), (self.len() - count) as u32);
        if count == self.len() {
            (header.oldest, header.capacity) = (0, self.wanted);
            header.removed = Stamp(header.generation, u64::MAX);
        }
        self.write_header(header)?;
        self.slots.drain(..count);
        // The next record goes to the first slot, and both headers must lead there.
        if self.is_empty() { self.write_header(self.header) } else { Ok(()) }
    }

    fn write_header(&mut self, mut header: Header) -> Result<(), Error> {
        (header.format, header.generation) = (FORMAT, header.generation + 1);
        let (sector, _) = self.seal(MAGIC, &header)?;
        self.file.write_all_at(&sector, HEADERS[header.generation as usize % 2])?;
        self.file.sync_data()?;
        self.header = header;
        Ok(())
    }

    fn code_before(&self, index: usize) -> Code {
        index.checked_sub(1).map_or(self.header.previous, |before| self.slots[before].code)
    }

    fn stamp_before(&self, index: usize) -> Stamp {
        index.checked_sub(1).map_or(self.header.removed, |before| self.slots[before].stamp)
    }

    fn offset(&self, index: usize) -> u64 {
        FIRST_RECORD + (self.header.oldest + index as u64) % self.header.capacity * SECTOR as u64
    }

    fn read(&self, offset: u64) -> io::Result<[u8; SECTOR]> {
        let mut sector = [0; SECTOR];
        self.file.read_exact_at(&mut sector, offset).map(|()| sector)
    }

    fn seal(&self, after: &[u8], value: &impl Serialize) -> Result<([u8; SECTOR], Code), Error> {
        let (mut sector, mut code) = ([0; SECTOR], Code::default());
        postcard::to_slice(value, &mut sector[..PAYLOAD]).map_err(|_| Error::Oversized)?;
        code.copy_from_slice(
            hmac::sign(&self.keys[0], &[after, &sector[..PAYLOAD]].concat()).as_ref(),
        );
        sector[PAYLOAD..].copy_from_slice(&code);
        Ok((sector, code))
    }

    fn unseal<T: DeserializeOwned>(
        &self,
        after: &[u8],
        sector: &[u8; SECTOR],
    ) -> Option<(T, Code)> {
        let (payload, code) = sector.split_last_chunk()?;
        let sealed = [after, payload].concat();
        self.keys.iter().find(|key| hmac::verify(key, &sealed, code).is_ok())?;
        Some((postcard::from_bytes(payload).ok()?, *code))
    }
}
