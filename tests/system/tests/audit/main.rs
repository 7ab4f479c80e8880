//! The audit log of a real host, questioned once that host is off.

mod no_database;
mod script;

use std::sync::LazyLock;

use script::History;
use system_harness::Value;

static HISTORY: LazyLock<History> = LazyLock::new(script::live);
static LOG: LazyLock<Vec<Value>> = LazyLock::new(|| audit(&["log"]));

fn audit(arguments: &[&str]) -> Vec<Value> {
    let rows = HISTORY.xoar.json(&[&["audit"], arguments].concat());
    rows.as_array().expect("an array").clone()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// The named fields of each row.
fn columns(rows: &[Value], fields: &[&str]) -> Vec<String> {
    let row = |row: &Value| Vec::from_iter(fields.iter().map(|field| text(&row[field]))).join(" ");
    rows.iter().map(row).collect()
}

/// The times of the records of one kind with that subject and, unless it is empty, that object.
fn times(kind: &str, subject: &str, object: &str) -> Vec<String> {
    let is = |field: &Value, wanted: &str| wanted.is_empty() || field == wanted;
    let matches =
        |r: &&Value| r["kind"] == kind && is(&r["subject"], subject) && is(&r["object"], object);
    LOG.iter().filter(matches).map(|record| text(&record["time"])).collect()
}

const PERIOD: [&str; 4] = ["guest", "since", "until", "ended_by"];

#[test]
fn netback_exposed_exactly_the_guests_that_were_linked_to_it() {
    let (links, unlinks) = (times("link", "web", "netback"), times("unlink", "web", "netback"));
    let unheard =
        [times("link", "unheard", "netback"), times("unlink", "unheard", "netback")].concat();
    assert_eq!((links.len(), unlinks.len(), unheard.len()), (5, 4, 2));
    let next_boot = &times("boot", "", "")[1];

    let exposed = audit(&["exposed", "netback"]);
    assert_eq!(
        columns(&exposed, &PERIOD),
        [
            format!("web {} {} unlink", links[0], unlinks[0]),
            format!("web {} {} unlink", links[1], unlinks[1]),
            format!("web {} {} unlink", links[2], unlinks[2]),
            format!("web {} {next_boot} lost", links[3]),
            format!("unheard {} {} unlink", unheard[0], unheard[1]),
            format!("web {} {} unlink", links[4], unlinks[3]),
        ]
    );

    // A hot-unplug keeps the guest, a reboot makes another, and the next boot reuses the id.
    let webs = columns(&HISTORY.webs, &["serial", "domid"]);
    let found = columns(&exposed, &["serial", "domid"]);
    assert_eq!([0, 1, 2, 3, 5].map(|row| &found[row]), [0, 1, 1, 2, 3].map(|web| &webs[web]));
    assert_eq!(exposed[0]["domid"], exposed[5]["domid"]);
    assert_ne!(exposed[0]["boot"], exposed[5]["boot"]);
}

#[test]
fn a_guest_that_still_runs_is_found() {
    let since = &times("link", "web", "netback")[4];
    let rows = HISTORY.exposed_while_running.as_array().unwrap();
    assert_eq!(columns(rows, &PERIOD), [format!("web {since} null null")]);
}

#[test]
fn an_instant_has_its_own_guests_and_configuration() {
    let unplugged = &times("unlink", "web", "netback")[1];
    let at = |instant: &str| {
        columns(&audit(&["exposed", "netback", "--at", instant]), &["guest", "until"])
    };
    assert_eq!(at(unplugged), [format!("web {unplugged}")]);
    assert_eq!(at(&times("create", "offline", "")[0]), [""; 0]);

    let mut vms = audit(&["at", &times("destroy", "unheard", "")[0]]);
    vms.retain(|vm| vm["class"] == "guest" && vm["name"] != "unheard");
    assert_eq!(
        columns(&vms, &["name", "owner", "state", "linked_to"]),
        [
            r#"offline toolstack paused ["console","xenstore-state"]"#,
            r#"web toolstack paused ["console","netback","xenstore-state"]"#
        ]
    );
}

#[test]
fn an_upgrade_is_found_by_its_version_and_by_its_hash() {
    let upgrade = LOG.iter().find(|record| record["kind"] == "upgrade").expect("an upgrade");
    let (links, unlinks) = (times("link", "web", "netback"), times("unlink", "web", "netback"));
    let patched = audit(&["version", "patched"]);
    assert_eq!(columns(&patched, &["guest"]), ["web", "web", "unheard"]);
    assert_eq!(columns(&patched, &["since"])[..2], [text(&upgrade["time"]), links[3].clone()]);
    assert_eq!(patched[0]["until"], unlinks[2]);

    let by_hash = audit(&["version", &text(&upgrade["image_hash"])[..12]]);
    assert!(patched.iter().all(|row| by_hash.contains(row)));
    let all = audit(&["version", "netback"]);
    let replaced = Vec::from_iter(all.into_iter().filter(|row| row["ended_by"] == "upgrade"));
    assert_eq!(
        columns(&replaced, &["since", "until"]),
        [format!("{} {}", links[2], text(&upgrade["time"]))]
    );
}

#[test]
fn exposure_passes_through_other_service_vms() {
    let offline = |arguments: &[&str]| {
        let mut rows = audit(&[&["exposed"], arguments].concat());
        rows.retain(|row| row["guest"] == "offline");
        columns(&rows, &["via", "since", "ended_by"])
    };
    let (created, linked) =
        (&times("create", "offline", "")[0], &times("link", "offline", "xenstore-state")[0]);
    assert_eq!(offline(&["xenstore-logic"]), [format!("xenstore-state {linked} lost")]);
    assert_eq!(offline(&["netback", "--via-toolstacks"]), [format!("toolstack {created} lost")]);
    for direct in ["toolstack", "builder"] {
        assert_eq!(offline(&[direct]), [format!("null {created} lost")]);
    }
}

#[test]
fn the_boot_that_lost_power_is_incomplete_and_the_chain_has_no_gap() {
    let verdict = HISTORY.xoar.json(&["audit", "verify"]);
    let boots = verdict["hosts"][0]["boots"].as_array().unwrap();
    assert_eq!(columns(boots, &["complete"]), ["false", "true"]);
    let written: u64 = boots.iter().map(|boot| boot["last_sequence"].as_u64().unwrap()).sum();
    assert_eq!(LOG.len() as u64, written);
    let said = HISTORY.xoar.xoar(&["audit", "verify"]).ok();
    assert!(said.contains(&format!("boot {} is incomplete", text(&boots[0]["boot"]))), "{said}");
    let warned = |window: &[&str]| {
        let asked = HISTORY.xoar.xoar(&[&["audit", "exposed", "netback"], window].concat());
        asked.stderr.contains("has no closing record")
    };
    assert!(warned(&[]) && !warned(&["--at", &times("create", "offline", "")[0]]));
}

#[test]
fn outages_and_restarts_lose_and_double_no_record() {
    let kinds = |guest: &str| {
        Vec::from_iter(LOG.iter().filter(|r| r["subject"] == guest).map(|r| text(&r["kind"])))
            .join(" ")
    };
    assert_eq!(kinds("unheard"), "create link link link unlink unlink unlink destroy");
    for guest in HISTORY.fillers.iter().map(String::as_str).chain(["doomed"]) {
        assert_eq!(kinds(guest), "create link link unlink unlink destroy", "{guest}");
    }
    // These were only in the spool when the power failed.
    assert_eq!(kinds("last-words"), "create link link");
    // The Builder is rolled back after each build, and the power-off sums that up.
    assert!(kinds("builder").contains("restarts"));
}

#[test]
fn with_ring_and_spool_full_a_create_is_refused_with_the_reason() {
    assert!(!HISTORY.fillers.is_empty());
    assert!(HISTORY.refusal.contains("audit"), "{}", HISTORY.refusal);
}

#[test]
fn every_format_shows_the_answer_and_its_zone() {
    let ask = |format| {
        HISTORY.xoar.xoar(&["audit", "exposed", "netback", "--zone", "+05:30", "--format", format])
    };
    let table = ask("table");
    assert!(table.stderr.contains("(times in +05:30)"), "{}", table.stderr);
    assert_eq!(table.ok().lines().filter(|line| line.contains("+05:30")).count(), 6);
    assert_eq!(ask("csv").ok().lines().count(), 7);
    assert_eq!(ask("html").ok().matches("<div class=\"bar").count(), 6);
    let count = ["audit", "psql", "-Atc", "select count(*) from audit.exposed('netback')"];
    assert_eq!(HISTORY.xoar.xoar(&count).ok(), "6");
}

#[test]
fn the_host_takes_the_databases_time_and_no_record_keeps_a_wrong_one() {
    assert!(LOG.iter().any(|record| text(&record["host_time"]).as_str() < "2020-01-02"));
    // Records are listed by their times, and each of these two boots arrived in one piece.
    let positions = Vec::from_iter(LOG.iter().map(|record| record["position"].as_u64().unwrap()));
    assert!(positions.is_sorted(), "{positions:?}");
    assert!(LOG.iter().all(|record| text(&record["time"]).as_str() > "2021"));
    assert!(LOG.last().is_some_and(|record| text(&record["host_time"]).as_str() > "2021"));
}

#[test]
fn info_and_the_metrics_show_the_backlog_and_its_cause() {
    let (status, metrics) = &HISTORY.backlog;
    assert!(status["backlog"].as_u64() > status["capacity"].as_u64(), "{status}");
    assert!(text(&status["trouble"]).contains("database"), "{status}");
    assert!(metrics.contains("xoar_audit_up 0\n"), "{metrics}");
    let backlog = metrics.lines().find_map(|line| line.strip_prefix("xoar_audit_backlog_records "));
    assert!(backlog.unwrap().parse::<u64>().unwrap() > 32, "{metrics}");
}
