//! Moves records from Xen's ring to the database, and through the spool while that is away.
//!
//! A record leaves the ring only once it is committed or on disk, and the spool only once it is
//! committed. The shipper may therefore be rolled back at any point: it sends some records again,
//! and the database passes over those. While the database keeps up, the disk is not touched, so
//! the log goes on when BlkBack is the VM that is held.

use std::time::{Duration, Instant, SystemTime};

use xen_abi::{Errno, sys};

use crate::clock::Reading;
use crate::spool::{self, Spool};
use crate::{Database, Login, Record};

pub(crate) const BATCH: usize = sys::XOAR_AUDIT_BATCH as usize;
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
    /// The latest look at the database's clock. Its certificate is checked against that.
    clock: Option<Reading>,
    spool: Option<Spool>,
    acknowledged: u64,
    /// How many records the last round saw in the ring and left there.
    left: usize,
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
            clock: None,
            spool: None,
            acknowledged: 0,
            left: 0,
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

    /// How many records wait. Xen shows only the first batch of those in its ring.
    pub fn waiting(&self) -> usize {
        self.spool.as_ref().map_or(0, Spool::len) + self.left
    }

    /// What the database's clock shows, if it says so promptly.
    pub fn database_time(&mut self) -> Option<SystemTime> {
        let reading = self.with_database(Database::read_clock)??;
        Some(self.clock.insert(reading).now())
    }

    /// Moves every record as far as it can go now.
    pub fn ship(&mut self, ring: &mut impl Ring) -> Result<Backlog, Error> {
        loop {
            let records = ring.read(self.acknowledged).map_err(Error::Ring)?;
            self.left = records.len();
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
        let slots = spool.len().min(4 * BATCH);
        let records = spool.oldest(slots)?;
        // Damaged slots give no record, and go all the same.
        let sent = slots > 0 && (records.is_empty() || self.send(&records));
        if let Some(spool) = self.spool.as_mut().filter(|_| sent) {
            spool.remove(slots)?;
        }
        Ok(sent)
    }

    fn is_resting(&self) -> bool {
        self.outage.as_ref().is_some_and(|(since, _)| since.elapsed() < self.retry_after)
    }

    /// Says whether there were records and they are committed.
    fn send(&mut self, records: &[Record]) -> bool {
        let (host, accept_gap) = (self.host.clone(), self.spool.is_some());
        let append = |database: &Database| database.append(&host, records, accept_gap);
        !records.is_empty() && self.with_database(append).is_some()
    }

    /// Gives `None` in an outage, which a failure of `work` begins.
    fn with_database<T>(
        &mut self,
        work: impl Fn(&Database) -> Result<T, crate::Error>,
    ) -> Option<T> {
        if self.is_resting() {
            return None;
        }
        let work = |database: Database| work(&database).map(|result| (database, result));
        // A connection that died while idle is no outage.
        let done = match self.database.take().map(work) {
            None | Some(Err(crate::Error::Lost(_))) => self.connect().and_then(work),
            Some(done) => done,
        };
        match done {
            Ok((database, result)) => {
                (self.database, self.outage) = (Some(database), None);
                Some(result)
            }
            Err(error) => {
                self.outage = Some((Instant::now(), error));
                None
            }
        }
    }

    fn connect(&self) -> Result<Database, crate::Error> {
        let database = match self.clock {
            Some(clock) => Database::connect_at(&self.login, clock.now()),
            None => {
                Database::connect_by_its_clock(&self.login, SystemTime::now(), STATEMENT_TIMEOUT)
            }
        };
        Ok(database?.with_timeout(STATEMENT_TIMEOUT))
    }
}
