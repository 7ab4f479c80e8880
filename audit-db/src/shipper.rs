//! Moves records from Xen's ring to the database, and through the spool while that is away.
//!
//! A record leaves the ring only once it is committed or on disk, and the spool only once it is
//! committed. The shipper may therefore be rolled back at any point: it sends some records again,
//! and the database passes over those. While the database keeps up, the disk is not touched, so
//! the log goes on when BlkBack is the VM that is held.

use std::time::{Duration, Instant};

use xen_abi::{Errno, sys};

use crate::spool::{self, Spool};
use crate::{Database, Login, Record};

const BATCH: usize = sys::XOAR_AUDIT_BATCH as usize;
/// The longest that records wait in memory for a database that has gone silent.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(15);

/// Xen's ring.
pub trait Ring {
    /// Forgets the records up to `acknowledged`, and gives the oldest that remain.
    fn read(&mut self, acknowledged: u64) -> Result<Vec<Record>, Errno>;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read Xen's audit ring: {0}")]
    Ring(Errno),
    #[error(transparent)]
    Spool(#[from] spool::Error),
}

/// Where the records are after a [`Shipper::ship`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    /// All are in the database.
    None,
    /// All are in the database or on disk.
    Spooled,
    /// Some are only in Xen's ring, which refuses new dependencies once it is full.
    InRing,
}

pub struct Shipper {
    host: String,
    login: Login,
    retry_after: Duration,
    database: Option<Database>,
    /// When and why the last attempt to send failed.
    outage: Option<(Instant, crate::Error)>,
    spool: Option<Spool>,
    acknowledged: u64,
}

impl Shipper {
    /// After a failure the database is left alone for `retry_after`.
    pub fn new(host: &str, login: Login, retry_after: Duration) -> Self {
        Self {
            host: host.into(),
            login,
            retry_after,
            database: None,
            outage: None,
            spool: None,
            acknowledged: 0,
        }
    }

    /// Until this is called, the shipper sends only records that leave no gap in the database.
    pub fn use_spool(&mut self, spool: Spool) {
        self.spool = Some(spool);
    }

    /// Why records are not reaching the database.
    pub fn outage(&self) -> Option<&crate::Error> {
        self.outage.as_ref().map(|(_, error)| error)
    }

    /// Moves every record as far as it can go now.
    pub fn ship(&mut self, ring: &mut impl Ring) -> Result<Backlog, Error> {
        loop {
            let records = ring.read(self.acknowledged).map_err(Error::Ring)?;
            let spooled = self.spool.as_ref().map_or(0, Spool::len);
            let moved = if spooled == 0 && self.send(&records) {
                records.len()
            } else {
                self.spool.as_mut().map_or(Ok(0), |spool| spool.add(&records))?
            };
            match records[..moved].last() {
                Some(last) => self.acknowledged = last.sequence,
                None if self.send_spooled()? => {}
                None if !records.is_empty() => return Ok(Backlog::InRing),
                None if spooled > 0 => return Ok(Backlog::Spooled),
                None => return Ok(Backlog::None),
            }
        }
    }

    /// Says whether a batch went from the spool to the database.
    fn send_spooled(&mut self) -> Result<bool, spool::Error> {
        let resting = self.is_resting();
        let Some(spool) = self.spool.as_mut().filter(|_| !resting) else { return Ok(false) };
        let records = spool.oldest(4 * BATCH)?;
        let sent = self.send(&records);
        if let Some(spool) = self.spool.as_mut().filter(|_| sent) {
            spool.remove(records.len())?;
        }
        Ok(sent)
    }

    fn is_resting(&self) -> bool {
        self.outage.as_ref().is_some_and(|(since, _)| since.elapsed() < self.retry_after)
    }

    /// Says whether there were records and they are committed.
    fn send(&mut self, records: &[Record]) -> bool {
        if records.is_empty() || self.is_resting() {
            return false;
        }
        let append = |database: Database| {
            database.append(&self.host, records, self.spool.is_some()).map(|()| database)
        };
        // A connection that died while idle is no outage.
        let sent = match self.database.take().map(append) {
            None | Some(Err(crate::Error::Lost(_))) => Database::connect(&self.login)
                .and_then(|database| append(database.with_timeout(STATEMENT_TIMEOUT))),
            Some(sent) => sent,
        };
        (self.database, self.outage) = match sent {
            Ok(database) => (Some(database), None),
            Err(error) => (None, Some((Instant::now(), error))),
        };
        self.outage.is_none()
    }
}
