//! A host with no database keeps its records, and a database that is set later gets them.

use audit_db::Record;
use audit_db::keeper::{Keeper, MAX_IN_MEMORY};
use audit_db::query::{Analyst, Window};
use audit_db::shipper::Backlog;
use audit_db::verify::{Problem, verify};

use crate::history::Boot;
use crate::queries::rows;
use crate::shipping::{Queue, arrived, queue, shipper};
use crate::{Log, spool};

fn ring(records: &[Record]) -> Queue {
    let mut ring = queue(records);
    ring.batch = xen_abi::sys::XOAR_AUDIT_BATCH as usize;
    ring
}

/// All that it has, as the API gives it.
fn read(keeper: &mut Keeper, ring: &mut Queue) -> Vec<Record> {
    let (mut all, mut place) = (Vec::new(), Some(0));
    while let Some(from) = place {
        let records;
        (records, place) = keeper.read(ring, from, 7).unwrap();
        all.extend(records);
    }
    all
}

/// A boot in which `guests` come and go.
fn busy(id: u8, guests: usize) -> Vec<Record> {
    let mut boot = Boot::new(id, id.into());
    for number in 0..guests {
        let guest = boot.online_guest(&format!("guest{number}"), 7);
        boot.add("destroy", Some(&guest), None);
    }
    boot.records
}

#[test]
fn records_are_kept_through_boots_and_arrive_when_a_database_is_set() {
    let (volume, boots) = (spool::volume(64), [busy(1, 2), busy(2, 1)]);
    for (earlier, records) in boots.iter().enumerate() {
        let (mut keeper, mut ring) = (Keeper::default(), ring(records));
        keeper.use_spool(spool::open(&volume));
        assert_eq!(keeper.keep(&mut ring, false).unwrap(), Backlog::Spooled);
        assert_eq!(read(&mut keeper, &mut ring), boots[..=earlier].concat());
        assert_eq!((ring.records.len(), keeper.dropped()), (0, 0));
    }
    let log = Log::new();
    let shipped = shipper(&log, Some(&volume)).ship(&mut ring(&busy(3, 0)));
    assert_eq!((shipped.unwrap(), arrived(&log)), (Backlog::None, vec![26, 21, 16]));
}

#[test]
fn a_full_spool_gives_up_its_oldest_and_every_answer_shows_the_gap() {
    let (volume, records) = (spool::volume(10), busy(1, 6));
    let (mut keeper, mut ring) = (Keeper::default(), ring(&records));
    keeper.use_spool(spool::open(&volume));
    assert_eq!(keeper.keep(&mut ring, false).unwrap(), Backlog::Spooled);
    assert_eq!(read(&mut keeper, &mut ring), records[36..]);
    assert_eq!((keeper.waiting(), keeper.dropped()), (10, 36));

    let log = Log::new();
    shipper(&log, Some(&volume)).ship(&mut ring).unwrap();
    let database = log.analyst();
    let problems = verify(&database, Some("alpha"), &[]).unwrap().remove(0).problems;
    assert!(matches!(problems[..], [Problem::NeverArrived { first: 1, last: 36, .. }]));
    // NetBack's own records are gone.
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let exposed = || analyst.exposed("netback", Window::ALWAYS, false);
    assert_eq!(rows(exposed(), "guest ended_by"), ["guest4 destroy", "guest5 destroy"]);
    let log = analyst.log(Window::ALWAYS, None, None, 1);
    for report in [exposed(), analyst.at("2025-02-01"), log].map(Result::unwrap) {
        assert!(report.gaps.concat().starts_with("alpha lacks records 1 to 36 of boot 0101"));
        assert!(analyst.html(&report).unwrap().contains("lacks records 1 to 36"));
    }
}

#[test]
fn a_whole_boot_does_not_go_without_a_trace() {
    let volume = spool::volume(32);
    let mut keeper = Keeper::default();
    for id in 1..=3 {
        keeper = Keeper::default();
        keeper.use_spool(spool::open(&volume));
        keeper.keep(&mut ring(&busy(id, 0)), false).unwrap();
    }
    assert_eq!((keeper.waiting(), keeper.dropped()), (31, 1));
}

#[test]
fn with_no_disk_or_a_held_one_the_ring_never_fills_and_the_newest_wait_for_it() {
    let records = busy(1, 1000);
    let (mut keeper, mut ring) = (Keeper::default(), ring(&records));
    assert_eq!(keeper.keep(&mut ring, false).unwrap(), Backlog::InRing);
    assert!(ring.records.len() < ring.batch);
    let newest = &records[records.len() - MAX_IN_MEMORY - ring.records.len()..];
    assert!(read(&mut keeper, &mut ring) == newest);

    let volume = spool::volume(5000);
    keeper.use_spool(spool::open(&volume));
    assert_eq!(keeper.keep(&mut ring, true).unwrap(), Backlog::InRing);
    assert!(spool::open(&volume).is_empty());
    assert_eq!(keeper.keep(&mut ring, false).unwrap(), Backlog::Spooled);
    assert!(spool::open(&volume).oldest(5000).unwrap() == newest);
}
