//! Each record arrives exactly once, wherever the shipper is cut off.

use std::time::{Duration, UNIX_EPOCH};

use audit_db::shipper::{Backlog, Ring, Shipper};
use audit_db::verify::verify;
use audit_db::{Record, schema};
use xen_abi::Errno;

use crate::history::Boot;
use crate::{Log, spool};

/// Holds records as Xen does. After `calls` reads it fails, before it takes the acknowledgement.
pub struct Queue {
    pub records: Vec<Record>,
    pub batch: usize,
    calls: usize,
}

impl Ring for Queue {
    fn read(&mut self, acknowledged: u64) -> Result<Vec<Record>, Errno> {
        self.calls = self.calls.checked_sub(1).ok_or(Errno::EAGAIN)?;
        self.records.retain(|record| record.sequence > acknowledged);
        Ok(self.records.iter().take(self.batch).cloned().collect())
    }
}

pub fn queue(records: &[Record]) -> Queue {
    Queue { records: records.into(), batch: 3, calls: usize::MAX }
}

pub fn shipper(log: &Log, volume: Option<&std::fs::File>) -> Shipper {
    let mut shipper = Shipper::new("alpha", log.login(&schema::host_role("alpha")), Duration::ZERO);
    volume.into_iter().for_each(|volume| shipper.use_spool(spool::open(volume)));
    shipper
}

fn set_reachable(log: &Log, reachable: bool) {
    let superuser = log.superuser();
    let (name, limit) = (&log.name, if reachable { -1 } else { 0 });
    superuser.execute(&format!("alter database {name} connection limit {limit}")).unwrap();
    let end = "select pg_terminate_backend(pid, 60000) from pg_stat_activity where datname = $1 and usename like 'host-%'";
    superuser.query(end, &[Some(name)]).unwrap();
}

/// The number of records of each boot, in a sound chain.
pub fn arrived(log: &Log) -> Vec<i64> {
    let chain = verify(&log.superuser(), Some("alpha"), &[]).unwrap().remove(0);
    let counts: Vec<i64> = chain.boots.iter().map(|boot| boot.last_sequence).collect();
    assert_eq!((chain.problems, chain.head.position), (vec![], counts.iter().sum()));
    counts
}

#[test]
fn a_shipper_that_is_cut_off_at_any_step_loses_and_doubles_nothing() {
    let log = Log::new();
    let volume = spool::volume(8);
    let cases =
        [true, false].into_iter().flat_map(|reachable| (1..7).map(move |calls| (reachable, calls)));
    for (boots, (reachable, calls)) in (1..).zip(cases) {
        let mut ring = Queue { calls, ..queue(&Boot::new(boots, 0).records) };
        set_reachable(&log, reachable);
        let cut_off = shipper(&log, Some(&volume)).ship(&mut ring);
        assert!(!matches!(cut_off, Ok(Backlog::None | Backlog::Spooled)));

        ring.calls = usize::MAX;
        set_reachable(&log, true);
        assert_eq!(shipper(&log, Some(&volume)).ship(&mut ring).unwrap(), Backlog::None);
        assert_eq!(arrived(&log), vec![16; boots.into()]);
    }
}

#[test]
fn a_full_spool_leaves_the_rest_in_the_ring() {
    let (log, volume) = (Log::new(), spool::volume(8));
    let records = Boot::new(1, 0).records;
    let mut shipper = shipper(&log, Some(&volume));
    assert_eq!(shipper.ship(&mut queue(&records[..2])).unwrap(), Backlog::None);
    set_reachable(&log, false);
    assert_eq!(shipper.ship(&mut queue(&records[..4])).unwrap(), Backlog::Spooled);
    let mut ring = queue(&records);
    assert_eq!(shipper.ship(&mut ring).unwrap(), Backlog::InRing);
    assert_eq!(ring.records, records[10..]);
    assert!(shipper.outage().is_some());
    assert_eq!(shipper.waiting(), 8 + ring.batch);

    set_reachable(&log, true);
    assert_eq!(shipper.ship(&mut ring).unwrap(), Backlog::None);
    assert!(shipper.outage().is_none() && ring.records.is_empty());
    assert_eq!(arrived(&log), [16]);
}

#[test]
fn the_spool_outlives_the_boot_and_nothing_overtakes_it() {
    let (log, volume) = (Log::new(), spool::volume(64));
    let mut ring = queue(&Boot::new(1, 0).records);
    set_reachable(&log, false);
    assert_eq!(shipper(&log, Some(&volume)).ship(&mut ring).unwrap(), Backlog::Spooled);
    let second = Boot::new(2, 1).records;
    assert_eq!(
        shipper(&log, Some(&volume)).ship(&mut queue(&second[..9])).unwrap(),
        Backlog::Spooled
    );

    set_reachable(&log, true);
    let (mut restarted, mut ring) = (shipper(&log, None), queue(&second[9..]));
    assert_eq!(restarted.ship(&mut ring).unwrap(), Backlog::InRing);
    restarted.use_spool(spool::open(&volume));
    assert_eq!(restarted.ship(&mut ring).unwrap(), Backlog::None);
    assert_eq!(arrived(&log), [16, 16]);
}

#[test]
fn the_shipper_reads_the_databases_clock() {
    let log = Log::new();
    Log::set_clock(&log.superuser(), "2001-09-09 01:46:40+00");
    let mut shipper = shipper(&log, None);
    // A slow answer gives no time, and is no outage.
    let time = std::iter::repeat_with(|| shipper.database_time()).take(100).flatten().next();
    let seconds = time.unwrap().duration_since(UNIX_EPOCH).unwrap().as_secs();
    assert_eq!(seconds / 1000, 1_000_000);
}
