//! Hosts whose clocks are wrong or are set, against a database whose clock is right.
//!
//! Each history is told twice: to the present schema, and to schema 3, which is then migrated.

use audit_db::query::{Analyst, Window};
use audit_db::schema;
use audit_db::verify::verify;

use crate::Log;
use crate::history::{Boot, time};
use crate::queries::rows;

const HOUR: i64 = 3600;
const YEAR: i64 = 365 * 24 * HOUR;

/// When a boot's records reach the database.
#[derive(Clone, Copy)]
enum Arrival {
    AtOnce,
    /// From the spool, at this hour.
    Late(u64),
}
use Arrival::*;

/// Runs a guest with a vif from one hour to another.
fn run(boot: &mut Boot, name: &str, from: u64, to: u64) {
    let guest = boot.at(from).online_guest(name, 7);
    boot.at(to).add("destroy", Some(&guest), None);
}

/// Checks that every record has its true time, and that NetBack exposed just `expected`.
#[track_caller]
fn check(boots: &[(Boot, Arrival)], expected: &[&str]) {
    for log in [Log::new(), Log::released()] {
        let owner = log.superuser();
        schema::add_host(&owner, "alpha", "host-alpha").unwrap();
        let host = log.host("alpha");
        for (boot, arrival) in boots {
            let mut rest = &boot.records[..];
            for hours in boot.hours.chunk_by(PartialEq::eq) {
                Log::set_clock(
                    &owner,
                    &time(if let Late(hour) = arrival { *hour } else { hours[0] }),
                );
                host.append("alpha", rest.split_off(..hours.len()).unwrap(), false).unwrap();
            }
        }
        schema::migrate(&owner).unwrap();

        // An interval's day must stay 24 hours in a zone that has summer time.
        Analyst::new(&owner, "Australia/Sydney", None).unwrap();
        assert_eq!(verify(&owner, None, &[]).unwrap()[0].problems, []);
        let analyst = Analyst::new(&owner, "UTC", None).unwrap();
        let truth = boots.iter().flat_map(|(boot, _)| &boot.hours).map(|hour| format!("{hour}h"));
        let truth = Vec::from_iter(truth);
        assert_eq!(rows(analyst.log(Window::ALWAYS, None, None, 1000), "time"), truth);

        let exposed = |window| rows(analyst.exposed("netback", window, false), "guest since until");
        assert_eq!(exposed(Window::ALWAYS), expected);
        let instants = Vec::from_iter(expected.iter().map(|row| {
            let since = row.split(' ').nth(1).unwrap().trim_end_matches('h');
            time(since.parse().unwrap())
        }));
        for (row, instant) in expected.iter().zip(&instants) {
            assert_eq!(exposed(Window::At(instant)), [*row]);
            let guest = row.split(' ').next().unwrap();
            assert!(rows(analyst.at(instant), "name").iter().any(|name| name == guest), "{row}");
            let created = analyst.log(Window::At(instant), None, Some("create"), 1);
            assert_eq!(rows(created, "subject"), [guest]);
        }
        assert_eq!(
            rows(analyst.version("1.0", Some("netback"), false), "guest since until"),
            expected
        );
    }
}

#[test]
fn steps_forwards_and_backwards_hide_no_guest_and_move_no_time() {
    let history = || {
        let mut boot = Boot::new(1, 0);
        run(&mut boot, "right", 1, 2);
        run(boot.at(3).set_clock(-5 * YEAR), "before-the-boot", 4, 5);
        run(boot.set_clock(44 * YEAR), "future", 6, 7);
        let across = boot.at(8).online_guest("across", 8);
        boot.at(9).set_clock(-25 * YEAR).add("destroy", Some(&across), None);
        boot.at(10).set_clock(-300).online_guest("running", 9);
        boot
    };
    let expected =
        ["right 1h 2h", "before-the-boot 4h 5h", "future 6h 7h", "across 8h 9h", "running 10h"];
    check(&[(history(), AtOnce)], &expected);
    check(&[(history(), Late(40))], &expected);
}

#[test]
fn a_clock_that_is_wrong_from_the_start_is_measured_against_the_databases() {
    let boots = (0..).zip([-25 * YEAR, HOUR, -300, 15 * YEAR]).map(|(index, error)| {
        let (hour, name) = (u64::from(index) * 5, format!("guest{index}"));
        let mut boot = Boot::with_clock(index, hour, error);
        run(&mut boot, &name, hour + 1, hour + 2);
        (boot, AtOnce)
    });
    let expected = ["guest0 1h 2h", "guest1 6h 7h", "guest2 11h 12h", "guest3 16h 17h"];
    check(&Vec::from_iter(boots), &expected);
}

#[test]
fn a_boot_that_arrives_late_is_dated_by_the_setting_that_fits() {
    // One battery is dead and one clock is ahead, and each is set right later.
    let boots = [(1, 0, -25 * YEAR), (2, 5, 15 * YEAR)].map(|(id, hour, error)| {
        let mut boot = Boot::with_clock(id, hour, error);
        run(&mut boot, "web", hour + 1, hour + 2);
        boot.at(hour + 3).set_clock(0);
        (boot, Late(40))
    });
    check(&boots, &["web 1h 2h", "web 6h 7h"]);
}

#[test]
fn an_error_that_the_battery_carries_is_taken_out_of_earlier_boots_too() {
    let [mut first, mut second] =
        [(1, 0), (2, 10)].map(|(id, hour)| Boot::with_clock(id, hour, -HOUR));
    run(&mut first, "unheard", 1, 2);
    run(&mut second, "heard", 11, 12);
    check(&[(first, Late(10)), (second, AtOnce)], &["unheard 1h 2h", "heard 11h 12h"]);
}

#[test]
fn a_boot_whose_clock_was_never_right_keeps_its_place_among_the_others() {
    for error in [-25 * YEAR, 15 * YEAR] {
        let mut first = Boot::new(1, 0);
        first.at(1).online_guest("lost", 7);
        let mut second = Boot::with_clock(2, 5, error);
        run(&mut second, "adrift", 6, 7);
        second.at(10).add("shutdown", None, None);
        let mut third = Boot::new(3, 10);
        third.at(11).online_guest("running", 7);
        let boots = [(first, AtOnce), (second, Late(10)), (third, AtOnce)];
        check(&boots, &["lost 1h 5h", "adrift 6h 7h", "running 11h"]);
    }
}

#[test]
fn a_clock_that_drifts_is_followed() {
    for drift in [-3, 3] {
        let mut boot = Boot::new(1, 0);
        run(&mut boot, "early", 1, 2);
        run(&mut boot, "late", 20, 21);
        for (record, hour) in boot.records.iter_mut().zip(&boot.hours) {
            let error = drift * *hour as i64 * 1_000_000_000;
            record.time_ns = record.time_ns.saturating_add_signed(error);
        }
        check(&[(boot, AtOnce)], &["early 1h 2h", "late 20h 21h"]);
    }
}

#[test]
fn the_order_of_records_decides_an_overlap_when_their_times_are_equal() {
    let log = Log::new();
    let mut boot = Boot::new(1, 0);
    run(&mut boot, "earlier", 1, 1);
    boot.upgrade_netback("2.0", 0xab);
    run(&mut boot, "later", 1, 1);
    log.ship("alpha", &boot);
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let served = |version| rows(analyst.version(version, Some("netback"), false), "guest");
    assert_eq!([served("1.0"), served("2.0")], [["earlier"], ["later"]]);
}
