//! Stored formats: an earlier one is read, and a newer one refused. A sample never changes.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use audit_db::query::{Analyst, Window};
use audit_db::shipper::{Backlog, Shipper};
use audit_db::spool::Spool;
use audit_db::verify::{Head, verify};
use audit_db::{Error, Kind, Record, schema};
use ring::digest::{SHA256, digest};

use crate::Log;

/// The head that schema 3 gave the sample's first two records. Analysts keep such heads.
const HEAD: &str = "034da936eefa822a9d516ee1316c24ef16ecef0314192a30d945df1589ad001a";
/// A database that has had one of these never gets it again, so a change would not reach it.
pub const RELEASED: [(&str, &str); 3] = [
    (include_str!("../../../../audit-db/migrations/0001-log.sql"), "70cf52b802235f95"),
    (include_str!("../../../../audit-db/migrations/0002-periods.sql"), "a85bcd0762791dfa"),
    (include_str!("../../../../audit-db/migrations/0003-queries.sql"), "910354fb00618e70"),
];

fn volume_with(sample: &[u8]) -> File {
    let mut volume = tempfile::tempfile().unwrap();
    volume.write_all(sample).unwrap();
    volume
}

fn spooled() -> Vec<Record> {
    crate::spool::open(&volume_with(include_bytes!("../samples/spool-1"))).oldest(100).unwrap()
}

#[test]
fn a_spool_of_format_2_is_read() {
    let volume = volume_with(include_bytes!("../samples/spool-2"));
    assert_eq!(crate::spool::open(&volume).oldest(100).unwrap(), spooled());
}

#[test]
fn a_spool_of_format_1_is_read() {
    let records = spooled();
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.sequence)), [1, 2, 3]);
    let Record { boot, time_ns, kind, subject, image_hash, detail, .. } = &records[1];
    assert_eq!((*boot, *time_ns), ([1; 16], 1_740_787_200_000_000_000));
    assert_eq!((Some(*kind), &**detail, *image_hash), (Kind::from_name("create"), "1.0", [3; 32]));
    assert_eq!(subject.as_ref().map(|vm| (vm.serial, &*vm.name)), Some((1, "builder")));
}

#[test]
fn a_head_that_was_kept_under_schema_3_still_holds() {
    // The chain covers the time of each record's arrival.
    let log = Log::new();
    Log::set_clock(&log.superuser(), "2025-03-01 00:00:01+00");
    log.host("alpha").append("alpha", &spooled(), false).unwrap();
    let kept = [Head { host: "alpha".into(), position: 2, hash: HEAD.into() }];
    let chain = verify(&log.analyst(), Some("alpha"), &kept).unwrap().remove(0);
    assert_eq!((chain.head.position, chain.problems), (3, vec![]));
}

/// A host of release e5b74dc wrote these samples. It ran the guest `before`, had its clock set to
/// 2020, ran `hidden`, lost its database, created `spooled` and lost its power.
#[test]
fn a_database_of_schema_3_opens_whole_with_its_heads_and_its_spool() {
    const HOST: &str = "public-cloud";
    const RECORDS: &str = "select r::text from audit.log r order by position";
    let log = Log::released();
    let owner = log.superuser();
    owner.execute("set session_replication_role = replica").unwrap();
    owner.execute(include_str!("../samples/schema-3/data.sql")).unwrap();
    owner.execute("reset session_replication_role").unwrap();
    let stored = owner.texts(RECORDS, &[]).unwrap();

    owner.execute("create role successor login superuser").unwrap();
    assert_eq!(schema::migrate(&log.connect("successor")).unwrap(), schema::VERSION - 3);
    assert_eq!(owner.texts(RECORDS, &[]).unwrap(), stored);
    let heads: serde_json::Value =
        serde_json::from_str(include_str!("../samples/schema-3/heads.json")).unwrap();
    let heads: Vec<Head> = serde_json::from_value(heads["heads"].clone()).unwrap();
    let analyst = log.analyst();
    let check = |guests: &[&str]| {
        assert_eq!(verify(&analyst, Some(HOST), &heads).unwrap().remove(0).problems, []);
        let questions = Analyst::new(&analyst, "UTC", None).unwrap();
        let that_day = Window::Between(Some("2026-12-31 06:00"), Some("2026-12-31 07:00"));
        let exposed = questions.exposed("netback", that_day, false).unwrap();
        assert_eq!(Vec::from_iter(exposed.rows.iter().map(|row| row.text("guest"))), guests);
        assert!(exposed.rows.iter().all(|row| row.text("since").starts_with("2026-12-31T06:")));
    };
    check(&["before", "hidden"]);

    let volume = volume_with(include_bytes!("../samples/schema-3/spool"));
    let former = include_bytes!("../samples/schema-3/spool-secret");
    let role = schema::host_role(HOST);
    schema::add_host(&owner, HOST, &role).unwrap();
    Log::set_clock(&owner, "2027-01-05 00:00+00");
    let mut shipper = Shipper::new(HOST, log.login(&role), Duration::ZERO);
    shipper.use_spool(Spool::open(volume, b"a new secret", &[former]).unwrap());
    assert_eq!(shipper.ship(&mut crate::shipping::queue(&[])).unwrap(), Backlog::None);
    check(&["before", "hidden", "spooled"]);
}

#[test]
fn released_migrations_are_as_they_were() {
    for (number, (text, hash)) in (1..).zip(RELEASED) {
        let start = *digest(&SHA256, text.as_bytes()).as_ref().first_chunk().unwrap();
        assert_eq!(format!("{:016x}", u64::from_be_bytes(start)), hash, "migration {number}");
    }
}

#[test]
fn migrating_again_changes_nothing_and_other_schemas_are_refused() {
    let log = Log::blank();
    let owner = log.superuser();
    assert!(matches!(schema::check(&owner), Err(Error::NoSchema)));
    assert_eq!(schema::migrate(&owner).unwrap(), schema::VERSION);
    assert_eq!(schema::migrate(&owner).unwrap(), 0);
    schema::check(&log.analyst()).unwrap();

    owner
        .execute(&format!("delete from audit.migrations where version = {}", schema::VERSION))
        .unwrap();
    assert!(matches!(schema::check(&owner), Err(Error::OlderSchema(..))));
    owner.execute("insert into audit.migrations values (1000), (1001)").unwrap();
    assert!(matches!(schema::check(&owner), Err(Error::NewerSchema(..))));
    assert!(matches!(schema::migrate(&owner), Err(Error::NewerSchema(..))));
}
