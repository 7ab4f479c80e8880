//! Records that wait for the database, in a circle of sectors on a volume with no filesystem.
//!
//! The disk and its BlkBack are not trusted. Each sector carries a code, keyed with the host's
//! secret, that covers the sector before it. So they can lose the end of the spool, which the
//! database sees as a gap, but cannot change or invent a record. A write that was cut short looks
//! the same, and its records are still in Xen's ring.
//!
//! Two headers take turns in saying where the oldest record is. The end is found by reading on
//! from there, so adding records costs one write and one flush.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;

use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Record;

const MAGIC: &[u8; 8] = b"XoarSpl\0";
const FORMAT: u8 = 1;
const SECTOR: usize = 512;
/// Each header has a page to itself, so that writing one cannot tear the other.
const HEADERS: [u64; 2] = [0, 4096];
const FIRST_RECORD: u64 = 8192;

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
    #[error("the audit spool's volume has room for no record")]
    TooSmall,
    #[error("a record does not fit a sector of the audit spool")]
    Oversized,
    #[error("a record changed on the audit spool's disk")]
    Changed,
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
}

pub struct Spool {
    file: File,
    key: hmac::Key,
    header: Header,
    /// The code of each waiting record.
    codes: VecDeque<Code>,
    /// The capacity to take on when next empty.
    wanted: u64,
    /// Whether the volume held a spool that this key cannot read.
    pub discarded: bool,
}

impl Spool {
    /// The size of a volume that holds `records`.
    pub fn bytes_for(records: u32) -> u64 {
        FIRST_RECORD + u64::from(records) * SECTOR as u64
    }

    /// Opens the spool on a device or file, or starts one if that is blank. It uses all the room.
    pub fn open(mut file: File, secret: &[u8]) -> Result<Self, Error> {
        let room = file.seek(io::SeekFrom::End(0))?.saturating_sub(FIRST_RECORD) / SECTOR as u64;
        let wanted = Some(room).filter(|&n| n > 0).ok_or(Error::TooSmall)?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let header = Header {
            magic: *MAGIC,
            format: FORMAT,
            generation: 0,
            capacity: wanted,
            oldest: 0,
            previous: [0; 32],
        };
        let mut spool =
            Self { file, key, header, codes: VecDeque::new(), wanted, discarded: false };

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
            None if marked().count() > 0 => spool.discarded = true,
            None if sectors != [[0; SECTOR]; 2] => return Err(Error::Foreign),
            None => {}
        }
        while spool.room() > 0
            && let Some((_, code)) = spool.record(spool.len())?
        {
            spool.codes.push_back(code);
        }
        spool.remove(0)?;
        Ok(spool)
    }

    pub fn len(&self) -> usize {
        self.codes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.codes.is_empty()
    }

    fn room(&self) -> usize {
        self.header.capacity as usize - self.len()
    }

    /// Stores as many of `records` as there is room for, durably, and returns how many.
    pub fn add(&mut self, records: &[Record]) -> Result<usize, Error> {
        let mut codes = Vec::new();
        let mut previous = self.code_before(self.len());
        for (index, record) in (self.len()..).zip(records).take(self.room()) {
            let sector;
            (sector, previous) = self.seal(&previous, record)?;
            self.file.write_all_at(&sector, self.offset(index))?;
            codes.push(previous);
        }
        if !codes.is_empty() {
            self.file.sync_data()?;
        }
        self.codes.extend(&codes);
        Ok(codes.len())
    }

    /// The oldest records, at most `limit`. A damaged one is dropped, with all that follow it.
    pub fn oldest(&mut self, limit: usize) -> Result<Vec<Record>, Error> {
        let mut records = Vec::new();
        for index in 0..self.len().min(limit) {
            let Some((record, _)) = self.record(index)? else {
                self.codes.truncate(index);
                return Err(Error::Changed);
            };
            records.push(record);
        }
        Ok(records)
    }

    /// Forgets the oldest `count` records, durably.
    pub fn remove(&mut self, count: usize) -> Result<(), Error> {
        let mut header = self.header;
        header.generation += 1;
        header.previous = self.code_before(count);
        header.oldest = (header.oldest + count as u64) % header.capacity;
        if count == self.len() {
            (header.oldest, header.capacity) = (0, self.wanted);
        }
        let (sector, _) = self.seal(MAGIC, &header)?;
        self.file.write_all_at(&sector, HEADERS[header.generation as usize % 2])?;
        self.file.sync_data()?;
        self.header = header;
        self.codes.drain(..count);
        Ok(())
    }

    fn code_before(&self, index: usize) -> Code {
        index.checked_sub(1).map_or(self.header.previous, |before| self.codes[before])
    }

    fn offset(&self, index: usize) -> u64 {
        FIRST_RECORD + (self.header.oldest + index as u64) % self.header.capacity * SECTOR as u64
    }

    fn record(&self, index: usize) -> io::Result<Option<(Record, Code)>> {
        Ok(self.unseal(&self.code_before(index), &self.read(self.offset(index))?))
    }

    fn read(&self, offset: u64) -> io::Result<[u8; SECTOR]> {
        let mut sector = [0; SECTOR];
        self.file.read_exact_at(&mut sector, offset).map(|()| sector)
    }

    fn seal(&self, after: &[u8], value: &impl Serialize) -> Result<([u8; SECTOR], Code), Error> {
        let (mut sector, mut code) = ([0; SECTOR], Code::default());
        postcard::to_slice(value, &mut sector[..PAYLOAD]).map_err(|_| Error::Oversized)?;
        code.copy_from_slice(hmac::sign(&self.key, &[after, &sector[..PAYLOAD]].concat()).as_ref());
        sector[PAYLOAD..].copy_from_slice(&code);
        Ok((sector, code))
    }

    fn unseal<T: DeserializeOwned>(
        &self,
        after: &[u8],
        sector: &[u8; SECTOR],
    ) -> Option<(T, Code)> {
        let (payload, code) = sector.split_last_chunk()?;
        hmac::verify(&self.key, &[after, payload].concat(), code).ok()?;
        Some((postcard::from_bytes(payload).ok()?, *code))
    }
}
