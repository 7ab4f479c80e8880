//! Who may do what to the log, and what `verify` makes of a superuser's changes.

use std::time::{Duration, UNIX_EPOCH};

use audit_db::verify::{Head, Problem, verify};
use audit_db::{Database, Error, Login, Route, schema};
use lab_postgres::{ANALYST, Cluster, SUPERUSER};

use crate::Log;
use crate::history::Boot;

fn history() -> Boot {
    let mut boot = Boot::new(1, 0);
    boot.at(1).online_guest("web", 7);
    boot.at(2).add("shutdown", None, None);
    boot
}

fn refusal<T>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Refused(why)) => why,
        Err(other) => panic!("it failed for another reason: {other}"),
        Ok(_) => panic!("it was allowed"),
    }
}

#[test]
fn nobody_updates_deletes_or_truncates() {
    let log = Log::new();
    log.ship("alpha", &history());
    for (database, why) in [
        (log.host("alpha"), "permission denied"),
        (log.analyst(), "permission denied"),
        (log.superuser(), "append-only"),
    ] {
        for statement in
            ["update audit.log set detail = ''", "delete from audit.log", "truncate audit.log"]
        {
            assert!(refusal(database.execute(statement)).contains(why), "{statement}");
        }
    }
    for statement in [
        "delete from audit.periods",
        "update audit.hosts set position = 0",
        "delete from audit.boots",
        "delete from audit.corrections",
        "call audit.keep_placements('alpha')",
        "call audit.add_login('x', 'xoar_host')",
    ] {
        for database in [log.host("alpha"), log.analyst()] {
            assert!(
                refusal(database.execute(statement)).contains("permission denied"),
                "{statement}"
            );
        }
    }
}

#[test]
fn a_host_only_appends_its_own_records() {
    let log = Log::new();
    let mut boot = history();
    assert!(
        refusal(log.host("beta").append("alpha", &boot.records, true)).contains("may not write")
    );
    assert!(
        refusal(log.analyst().append("alpha", &boot.records, true)).contains("permission denied")
    );
    log.ship("alpha", &boot);

    let next = [boot.add("pause", None, None).clone()];
    assert!(refusal(log.host("beta").append("beta", &next, true)).contains("may not write"));
    boot.records[3].detail = "second thoughts".into();
    assert!(
        refusal(log.host("alpha").append("alpha", &boot.records, true)).contains("contradicts")
    );
    for read in [
        "table audit.log",
        "table audit.vms",
        "table audit.hosts",
        "select audit.exposed('netback')",
    ] {
        assert!(refusal(log.host("alpha").execute(read)).contains("permission denied"), "{read}");
    }
}

#[test]
fn both_ends_must_show_the_right_certificate() {
    let log = Log::new();
    let folder = tempfile::tempdir().unwrap();
    let stranger = Cluster::new(folder.path()).tls(ANALYST).unwrap();
    let attempt = |change: &dyn Fn(&mut String, &mut vm_settings::Tls)| {
        let mut login = log.login(ANALYST);
        let Route::Tls { server_name, tls, .. } = &mut login.route else { unreachable!() };
        change(server_name, tls);
        Database::connect(&login).err().map(|error| error.to_string())
    };
    assert_eq!(attempt(&|_, _| {}), None);
    assert!(
        attempt(&|_, tls| tls.ca = stranger.ca.clone())
            .unwrap()
            .contains("invalid peer certificate")
    );
    assert!(
        attempt(&|name, _| *name = "audit.example".into()).unwrap().contains("not valid for name")
    );
    assert!(
        attempt(&|_, tls| tls.certificate.clear()).unwrap().contains("valid client certificate")
    );
    assert!(
        attempt(&|_, tls| *tls = vm_settings::Tls { ca: tls.ca.clone(), ..stranger.clone() })
            .is_some()
    );
    assert_eq!(
        attempt(&|_, tls| tls.ca = format!("\u{feff}{}", tls.ca.replace('\n', "\r\n"))),
        None
    );
    let posing = Login { user: SUPERUSER.into(), ..log.login(&schema::host_role("alpha")) };
    assert!(refusal(Database::connect(&posing)).contains("certificate authentication failed"));
}

#[test]
fn verify_names_the_first_record_that_a_superuser_touched() {
    let log = Log::new();
    let boot = history();
    let last = boot.records.len() as i64;
    log.ship("alpha", &boot);
    let superuser = log.superuser();
    superuser
        .execute(
            "set session_replication_role = replica;
             create temp table log as table audit.log; create temp table periods as table audit.periods;
             create temp table boots as table audit.boots; create temp table clocks as table audit.clocks;
             create temp table corrections as table audit.corrections;
             create temp table placements as table audit.placements",
        )
        .unwrap();
    let after = |tampering: &str| {
        superuser.execute(tampering).unwrap();
        let problems = verify(&log.analyst(), Some("alpha"), &[]).unwrap().remove(0).problems;
        for table in ["log", "periods", "boots", "clocks", "corrections", "placements"] {
            superuser
                .execute(&format!(
                    "delete from audit.{table}; insert into audit.{table} table {table}"
                ))
                .unwrap();
        }
        problems
    };
    assert_eq!(after(""), []);

    const COLUMNS: &str = "select column_name || ' = ' || case data_type
            when 'text' then '''x''' when 'bytea' then 'sha256('''')' when 'timestamp with time zone'
            then column_name || ' + ''1 us''' else 'coalesce(' || column_name || ', 0) + 1' end
        from information_schema.columns where table_schema = 'audit' and table_name = 'log'
            and column_name not in ('host', 'position', 'boot', 'sequence')";
    let changes = superuser.texts(COLUMNS, &[]).unwrap();
    assert_eq!(changes.len(), 19);
    for change in changes {
        let problems = after(&format!("update audit.log set {change} where position in (17, 19)"));
        assert_eq!(problems, [Problem::Changed { position: 17 }], "{change}");
    }
    assert_eq!(
        after("delete from audit.log where position in (5, 9)"),
        [Problem::Removed { position: 5 }]
    );
    assert_eq!(
        after("delete from audit.log where kind = 'shutdown'"),
        [Problem::Removed { position: last }]
    );
    let swap = "update audit.log set position = position - 100 where position in (7, 8);
                update audit.log set position = -85 - position where position < 0";
    assert_eq!(after(swap), [Problem::Reordered { position: 7 }]);

    let periods = [Problem::Periods { boot: "01010101-0101-0101-0101-010101010101".into() }];
    assert_eq!(after("delete from audit.periods where subject = 6 and object = 4"), periods);
    assert_eq!(after("update audit.boots set last_heard = started"), periods);
    assert_eq!(after("update audit.corrections set correction = '1 h'"), periods);
    assert_eq!(after("update audit.placements set shift = '1 h'"), periods);
    let both = "update audit.clocks set measured = '1 h'; call audit.keep_placements('alpha')";
    assert_eq!(after(both), periods);
}

#[test]
fn a_chain_that_was_rewritten_whole_differs_from_a_kept_head() {
    let log = Log::new();
    let mut boot = history();
    log.ship("alpha", &boot);
    let check = |kept: &[Head]| verify(&log.analyst(), Some("alpha"), kept).unwrap().remove(0);
    let kept = [check(&[]).head];
    boot.add("refusal", None, None);
    log.ship("alpha", &boot);
    assert_eq!(check(&kept).problems, []);

    let erase =
        "set session_replication_role = replica; truncate audit.log, audit.periods, audit.boots;
                 truncate audit.clocks, audit.corrections, audit.placements;
                 update audit.hosts set position = 0, hash = ''";
    log.superuser().execute(erase).unwrap();
    assert_eq!(check(&kept).problems, [Problem::Removed { position: 1 }]);
    boot.records[16].subject.as_mut().unwrap().name = "innocent".into();
    log.ship("alpha", &boot);
    assert_eq!(check(&[]).problems, []);
    assert_eq!(check(&kept).problems, [Problem::Rewritten { position: kept[0].position }]);
}

#[test]
fn gaps_and_boots_with_no_closing_record_are_reported() {
    let log = Log::new();
    log.ship("alpha", &history());
    let mut boot = Boot::new(2, 5);
    boot.records.drain(3..6);
    assert!(matches!(log.host("alpha").append("alpha", &boot.records, false), Err(Error::Gap(_))));
    log.host("alpha").append("alpha", &boot.records, true).unwrap();

    let chain = verify(&log.analyst(), Some("alpha"), &[]).unwrap().remove(0);
    assert_eq!(chain.boots.iter().map(|boot| boot.complete).collect::<Vec<_>>(), [true, false]);
    assert_eq!(
        chain.problems,
        [Problem::NeverArrived { boot: chain.boots[1].boot.clone(), first: 4, last: 6 }]
    );
}

#[test]
fn a_clock_that_is_behind_is_no_obstacle_and_an_expired_certificate_is() {
    // The server's certificate is valid from 1975 to 4096.
    let (log, year) = (Log::new(), Duration::from_secs(365 * 24 * 3600));
    let connect = |own| Database::connect_by_its_clock(&log.login(ANALYST), own, year).map(drop);
    connect(UNIX_EPOCH + year).unwrap();
    let refusal = connect(UNIX_EPOCH + 3000 * year).unwrap_err().to_string();
    assert!(refusal.contains("expired"), "{refusal}");
}
