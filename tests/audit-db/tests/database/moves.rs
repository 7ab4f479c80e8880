//! Guests that are captured, saved, restored and migrated.

use audit_db::query::{Analyst, Guest, Window};
use audit_db::verify::verify;
use audit_db::{Party, schema};
use xen_abi::Class::{self, MoverIn, MoverOut};

use crate::Log;
use crate::history::{Boot, time};
use crate::queries::rows;
use crate::timeline::{lane, places, tick};

const MOVE: &str = "purpose guest source_host target_host target_guest since until outcome";
const LIFE: &str = "host guest relation came_by came_from since until ended_by";

fn named(name: &str) -> Guest<'_> {
    Guest { name, owner: None }
}

/// Sends the guest's memory from `hour` to the next, and returns its copy, which does not run yet.
fn send(from: &mut Boot, to: &mut Boot, guest: &Party, hour: u64, id: u8, outcome: &str) -> Party {
    let copy = to.at(hour).create(&guest.name, 9, Class::Guest);
    let sent = from.at(hour).begin_move(MoverOut, guest, "migrate", id);
    let got = to.begin_move(MoverIn, &copy, "migrate", id);
    from.at(hour + 1).end_move(sent, outcome, 0);
    to.at(hour + 1).end_move(got, outcome, 0);
    copy
}

pub fn migrate(from: &mut Boot, to: &mut Boot, guest: &Party, hour: u64, id: u8) -> Party {
    let copy = send(from, to, guest, hour, id, "done");
    to.network("link", &copy);
    to.unpause(&copy);
    from.add("destroy", Some(guest), None);
    copy
}

fn read(boot: &mut Boot, vm: &Party, purpose: &str, id: u8) {
    let begun = boot.begin_move(MoverOut, vm, purpose, id);
    boot.end_move(begun, "done", if purpose == "capture" { id } else { 0 });
}

fn restore(boot: &mut Boot, name: &str, id: u8) -> Party {
    let guest = boot.create(name, 10, Class::Guest);
    let begun = boot.begin_move(MoverIn, &guest, "restore", id);
    boot.end_move(begun, "done", 0);
    boot.network("link", &guest);
    boot.unpause(&guest);
    guest
}

/// `web` is captured and saved on alpha, and migrates to beta, whose NetBack is newer and whose
/// clock started behind. There it reboots. Its file is restored on both hosts.
fn travels() -> Log {
    let (mut alpha, mut beta) = (Boot::new(1, 0), Boot::with_clock(2, 0, -1800));
    beta.set_clock(0).upgrade_netback("2.0", 0xab);
    let web = alpha.at(1).online_guest("web", 7);
    alpha.online_guest("bystander", 8);
    read(alpha.at(2), &web, "capture", 0xc1);
    read(alpha.at(3), &web, "save", 0x5a);
    alpha.add("resume", Some(&web), None);
    let moved = migrate(&mut alpha, &mut beta, &web, 4, 0x01);
    restore(alpha.at(6), "twin", 0x5a);
    let fork = restore(beta.at(7), "fork", 0x5a);
    beta.at(8).add("destroy", Some(&moved), None);
    beta.online_guest("web", 11);
    beta.at(9).add("destroy", Some(&fork), None);
    let netback = alpha.netback.clone();
    read(alpha.at(10), &netback, "capture", 0xc2);
    ship(&alpha, &beta)
}

/// The target's records come first.
pub fn ship(alpha: &Boot, beta: &Boot) -> Log {
    let log = Log::new();
    log.ship("beta", beta);
    log.ship("alpha", alpha);
    log
}

#[test]
fn each_move_is_one_row_with_both_its_ends() {
    let log = travels();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    assert_eq!(
        rows(analyst.moves(Window::ALWAYS, None), MOVE),
        [
            "capture web alpha 2h 2h done",
            "save web alpha 3h 3h done",
            "migrate web alpha beta web 4h 5h done",
            "restore web alpha alpha twin 6h 6h done",
            "restore web alpha beta fork 7h 7h done",
            "capture netback alpha 10h 10h done",
        ]
    );
    let (id, keys, core) = ("c1".repeat(16), "ee".repeat(32), "c1".repeat(32));
    let first = rows(analyst.moves(Window::At(&time(2)), None), "id recipients_hash core_hash");
    assert_eq!(first, [format!("{id} {keys} {core}")]);
    assert_eq!(rows(analyst.moves(Window::ALWAYS, Some("fork")), "id"), ["5a".repeat(16)]);
    assert_eq!(rows(analyst.moves(Window::ALWAYS, Some("bystander")), "id"), [""; 0]);
    assert!(analyst.moves(Window::ALWAYS, Some("wbe")).is_err());
    let beta = Analyst::new(&database, "UTC", Some("beta")).unwrap();
    assert_eq!(rows(beta.moves(Window::ALWAYS, None), "purpose"), ["migrate", "restore"]);
    assert!(verify(&database, None, &[]).unwrap().iter().all(|chain| chain.problems.is_empty()));
}

#[test]
fn a_migration_is_done_only_if_the_guest_went_on_at_its_target() {
    let (mut alpha, mut beta) = (Boot::new(1, 0), Boot::new(2, 0));
    let web = alpha.online_guest("web", 7);
    let broken = send(&mut alpha, &mut beta, &web, 1, 1, "failed");
    beta.add("destroy", Some(&broken), None);
    let unwanted = send(&mut alpha, &mut beta, &web, 3, 2, "done");
    beta.add("destroy", Some(&unwanted), None);
    send(&mut alpha, &mut beta, &web, 5, 3, "done");
    alpha.add("resume", Some(&web), None);
    // No Mover at the target had begun.
    let alone = alpha.at(7).begin_move(MoverOut, &web, "migrate", 4);
    alpha.end_move(alone, "failed", 0);
    // It stays paused, goes back, and then runs.
    let paused = send(&mut alpha, &mut beta, &web, 8, 5, "done");
    alpha.add("destroy", Some(&web), None);
    let back = migrate(&mut beta, &mut alpha, &paused, 10, 6);
    // Alpha loses its power during a save, and beta is in the middle of a restore.
    alpha.at(12).begin_move(MoverOut, &back, "save", 7);
    let imported = beta.at(13).create("from-xl", 9, Class::Guest);
    beta.begin_move(MoverIn, &imported, "restore", 8);
    let log = ship(&alpha, &beta);
    log.ship("alpha", &Boot::new(3, 14));

    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    assert_eq!(
        rows(analyst.moves(Window::ALWAYS, None), MOVE),
        [
            "migrate web alpha beta web 1h 2h failed",
            "migrate web alpha beta web 3h 4h discarded",
            "migrate web alpha beta web 5h 6h discarded",
            "migrate web alpha 7h 7h failed",
            "migrate web alpha beta web 8h 9h done",
            "migrate web beta alpha web 10h 11h done",
            "save web alpha 12h 14h lost",
            "restore from-xl beta from-xl 13h",
        ]
    );
    // Memory has reached the target of a migration that failed, too.
    let from_alpha = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    let lineage = rows(from_alpha.lineage(named("web"), Window::ALWAYS), "host since");
    assert_eq!(lineage, ["alpha 0h", "beta 1h", "beta 3h", "beta 5h", "beta 8h", "alpha 10h"]);
}

#[test]
fn a_guest_is_followed_through_migrations_restores_and_reboots() {
    let log = travels();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let from_alpha = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    assert_eq!(
        rows(from_alpha.lineage(named("web"), Window::ALWAYS), LIFE),
        [
            "alpha web named create 1h 5h destroy",
            "beta web descendant migrate alpha 4h 8h destroy",
            "alpha twin descendant restore alpha 6h",
            "beta fork descendant restore alpha 7h 9h destroy",
            "beta web descendant create 8h",
        ]
    );
    assert_eq!(
        rows(analyst.lineage(named("fork"), Window::ALWAYS), LIFE),
        ["alpha web ancestor create 1h 5h destroy", "beta fork named restore alpha 7h 9h destroy"]
    );
    assert_eq!(rows(analyst.lineage(named("fork"), Window::At(&time(2))), "guest"), ["web"]);

    let exposure = |window| {
        let all = analyst.exposure_of(named("fork"), window, false);
        rows(all, "service via host guest version since until")
    };
    let mut netbacks = exposure(Window::ALWAYS);
    netbacks.retain(|row| row.starts_with("netback"));
    assert_eq!(netbacks, ["netback alpha web 1.0 1h 5h", "netback beta fork 2.0 7h 9h"]);
    let late = time(8);
    assert_eq!(
        exposure(Window::At(&late)),
        [
            "netback beta fork 2.0 7h 9h",
            "toolstack beta fork 1.0 7h 9h",
            "xenstore-logic netback beta fork 1.0 7h 9h",
            "xenstore-logic xenstore-state beta fork 1.0 7h 9h",
            "xenstore-state beta fork 1.0 7h 9h",
            "xenstore-state netback beta fork 1.0 7h 9h",
        ]
    );
    let mut records =
        rows(analyst.records_of(named("fork"), Window::ALWAYS, 100), "kind host subject");
    records.retain(|row| !row.contains("link") && !row.contains("pause") && !row.contains("end"));
    assert_eq!(
        records.join(", "),
        "create alpha web, move_out alpha web, move_out alpha web, resume alpha web, \
         move_out alpha web, destroy alpha web, create beta fork, move_in beta fork, destroy beta fork"
    );
}

#[test]
fn guests_of_one_name_are_told_apart_and_a_rename_hides_none() {
    let (mut alpha, mut beta) = (Boot::new(1, 0), Boot::new(2, 0));
    let old = alpha.at(1).guest("'); old", 7);
    let web = Party { name: "web".into(), ..old };
    alpha.add("rename", Some(&web), None).detail = "'); old".into();
    migrate(&mut alpha, &mut beta, &web, 2, 1);
    beta.toolstack.name = "tenant".into();
    beta.at(4).guest("web", 8);
    let log = ship(&alpha, &beta);
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let lineage = |name, owner| analyst.lineage(Guest { name, owner }, Window::ALWAYS);

    for (name, owner) in [("'); old", None), ("web", Some("toolstack"))] {
        let found = rows(lineage(name, owner), "host guest owner");
        assert_eq!(found, ["alpha web toolstack", "beta web toolstack"]);
    }
    assert_eq!(rows(lineage("web", Some("tenant")), "since"), ["4h"]);
    assert_eq!(rows(lineage("web", None), "since"), ["1h", "2h", "4h"]);
    for (name, owner, said) in [
        ("wbe", None, "has no guest \"wbe\"; it has '); old, web"),
        ("netback", None, "has no guest \"netback\""),
        ("web", Some("tenent"), "has no guest of tenent named \"web\""),
    ] {
        let error = lineage(name, owner).err().unwrap().to_string();
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn a_mover_exposes_only_what_it_reads_and_passes_nothing_on() {
    let log = travels();
    let database = log.analyst();
    let alpha = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    let exposed = |service| rows(alpha.exposed(service, Window::ALWAYS, false), "guest via since");
    for service in ["toolstack", "builder", "netback"] {
        assert_eq!(exposed(service), ["web 1h", "bystander 1h", "twin 6h"], "{service}");
    }
    assert!(!exposed("xenstore-state").concat().contains("mover"));

    // A flaw in the Mover's own image exposes what it read, and the guests of a captured NetBack.
    let image = format!("{:02x}", MoverOut as u8).repeat(4);
    assert_eq!(
        rows(alpha.version(&image, None, false), "guest via since until"),
        [
            "web 2h 2h",
            "web 3h 3h",
            "web 4h 5h",
            "bystander netback 10h 10h",
            "twin netback 10h 10h"
        ]
    );
    for mistake in [
        alpha.exposed("netbak", Window::ALWAYS, false),
        alpha.version("9.9", None, false),
        alpha.log(Window::ALWAYS, Some("wbe"), None, 1),
    ] {
        let error = mistake.err().unwrap().to_string();
        assert!(error.contains("netback") && !error.contains("mover-"), "{error}");
    }
}

#[test]
fn a_core_is_known_by_the_hash_at_the_end_of_its_capture_and_by_no_other() {
    let log = travels();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    assert_eq!(
        rows(analyst.capture(&"C2".repeat(32)), "source_host guest since"),
        ["alpha netback 10h"]
    );
    let error = |hash: &str| analyst.capture(hash).err().unwrap().to_string();
    for other in ["c3", "ee", "ab", "00"] {
        assert!(error(&other.repeat(32)).contains("no capture in the audit log"));
    }
    assert!(error("c2c2").contains("is no SHA-256"));
    let beta = Analyst::new(&database, "UTC", Some("beta")).unwrap();
    assert!(beta.capture(&"c2".repeat(32)).is_err());
}

#[test]
fn a_gap_on_another_host_is_warned_of_and_loses_no_vm() {
    let (mut alpha, mut beta) = (Boot::new(1, 0), Boot::new(2, 0));
    let web = alpha.online_guest("web", 7);
    let copy = migrate(&mut alpha, &mut beta, &web, 1, 1);
    beta.records.retain(|it| it.kind != alpha.records[1].kind || it.subject != Some(copy.clone()));
    let log = Log::new();
    log.ship("alpha", &alpha);
    log.host("beta").append("beta", &beta.records, true).unwrap();
    let database = log.analyst();
    let from_alpha = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    let lineage = from_alpha.lineage(named("web"), Window::ALWAYS);
    assert!(lineage.as_ref().unwrap().gaps.concat().starts_with("beta lacks records"));
    assert_eq!(rows(lineage, "host guest came_by"), ["alpha web create", "beta web migrate"]);
    let services =
        rows(from_alpha.exposure_of(named("web"), Window::ALWAYS, false), "host service");
    assert!(services.contains(&"beta netback".into()), "{services:?}");
}

#[test]
fn moves_that_reached_a_database_of_schema_3_are_found_after_its_upgrade() {
    let (mut alpha, mut beta) = (Boot::new(1, 0), Boot::new(2, 0));
    let web = alpha.online_guest("web", 7);
    migrate(&mut alpha, &mut beta, &web, 1, 1);
    let log = Log::released();
    for (host, boot) in [("alpha", &alpha), ("beta", &beta)] {
        schema::add_host(&log.superuser(), host, &schema::host_role(host)).unwrap();
        log.ship(host, boot);
    }
    schema::migrate(&log.superuser()).unwrap();
    let database = log.analyst();
    let moves = Analyst::new(&database, "UTC", None).unwrap().moves(Window::ALWAYS, None);
    assert_eq!(rows(moves, MOVE), ["migrate web alpha beta web 1h 2h done"]);
}

#[test]
fn the_timeline_marks_moves_and_captures_on_the_lanes_of_their_vms() {
    let log = travels();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let (from, to) = (time(2), time(8));
    let window = Window::Between(Some(&from), Some(&to));
    for report in [
        analyst.exposed("netback", window, false),
        analyst.lineage(named("web"), window),
        analyst.exposure_of(named("web"), window, false),
        analyst.records_of(named("web"), window, 100),
        analyst.moves(window, None),
    ] {
        let page = analyst.html(&report.unwrap()).unwrap();
        let marks = |name, host, sign| places(lane(&page, name, host), "<i", sign);
        assert_eq!(marks("web", "on alpha", "◆"), [tick(&page, "02:00")]);
        assert_eq!(marks("web", "on alpha", "►"), [tick(&page, "04:00")]);
        assert_eq!(marks("web", "on beta", "▼"), [tick(&page, "04:00")]);
        assert_eq!(marks("web", "on alpha", "■").len(), 1);
        assert_eq!(marks("twin", "on alpha", "▼"), [tick(&page, "06:00")]);
    }
    let page = analyst.html(&analyst.exposed("netback", Window::ALWAYS, false).unwrap()).unwrap();
    assert!(lane(&page, "netback", "on alpha").contains(&format!("SHA-256 {}", "c2".repeat(32))));
    assert!(!lane(&page, "bystander", "on alpha").contains("<i"));
}

#[test]
fn the_examples_for_psql_follow_a_guest() {
    let log = travels();
    let database = log.analyst();
    let examples = include_str!("../../../../audit-db/moves.sql").split_terminator(";\n");
    let guests = |example: &str| {
        let query = format!("select guest from ({example}) example order by 1");
        database.texts(&query, &[]).unwrap().join(" ")
    };
    assert_eq!(
        Vec::from_iter(examples.map(guests)),
        ["twin web", "fork twin web", "netback web web"]
    );
}
