//! The database's clock, which is the log's. A host sets its own by it.
//!
//! It trusts the time of a server whose certificate is valid at that time.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::{Database, Error, Login};

/// An answer that took longer says too little of the time.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(1);
/// How many certificates of a server's chain may each be too new by this machine's clock.
const MAX_CHAIN: usize = 4;

/// What the database's clock showed at one instant.
#[derive(Clone, Copy)]
pub struct Reading(Instant, SystemTime);

impl Reading {
    pub fn now(self) -> SystemTime {
        self.1 + self.0.elapsed()
    }
}

impl Database {
    fn time(&self) -> Result<SystemTime, Error> {
        const NOW: &str = "select (extract(epoch from clock_timestamp()) * 1e6)::bigint::text";
        let micros = self.texts(NOW, &[])?.concat().parse();
        let micros = micros.map_err(|_| Error::Lost("its clock shows no time".into()))?;
        Ok(UNIX_EPOCH + Duration::from_micros(micros))
    }

    /// It is right to within half a second, or `None`.
    pub(crate) fn read_clock(&self) -> Result<Option<Reading>, Error> {
        let asked = Instant::now();
        let (time, round_trip) = (self.time()?, asked.elapsed());
        Ok((round_trip <= MAX_ROUND_TRIP).then_some(Reading(asked + round_trip / 2, time)))
    }

    /// Connects from a machine whose clock shows `own`, and may be behind. If the server's
    /// certificate is too new by that clock, a first connection only asks the time, and the second
    /// is checked against that. One that has expired is refused, since its key may be anybody's.
    pub fn connect_by_its_clock(
        login: &Login,
        own: SystemTime,
        patience: Duration,
    ) -> Result<Self, Error> {
        let mut attempt = Self::connect_at(login, own);
        for _ in 0..MAX_CHAIN {
            let Err(Error::Tls { valid_from: Some(time), .. }) = attempt else { break };
            attempt = match Self::connect_at(login, time) {
                Ok(first) => return Self::connect_at(login, first.with_timeout(patience).time()?),
                failed => failed,
            };
        }
        attempt
    }

    /// For a copy of a host's records, whose arrival says nothing of its clock: notes that this is
    /// `behind_us` behind the database's at the end of `boot`. It takes the schema's owner, and
    /// `verify` reports it.
    pub fn calibrate(&self, host: &str, boot: &str, behind_us: i64) -> Result<(), Error> {
        const MEASURE: &str = "update audit.clocks
            set measured = $2::bigint * interval '1 us' - correction where boot = $1::uuid";
        self.query(MEASURE, &[Some(boot), Some(&behind_us.to_string())])?;
        self.query("call audit.keep_placements($1)", &[Some(host)]).map(drop)
    }
}
