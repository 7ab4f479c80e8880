//! Histories with known answers.

use audit_db::query::{Analyst, Window};
use audit_db::report::Report;
use audit_db::schema;
use audit_db::verify::verify;

use crate::Log;
use crate::history::{Boot, time};

/// Two boots of `alpha`. The first loses power after hour 9, and the second still runs.
fn scripted() -> Log {
    let mut first = Boot::new(1, 0);
    let web = first.at(1).online_guest("web", 7);
    first.at(1).guest("offline", 8);
    first.at(2).add("destroy", Some(&web), None);
    let again = first.at(3).online_guest("web", 7);
    first.at(4).network("unlink", &again);
    first.at(5).upgrade_netback("2.0", 0xab);
    first.at(6).network("link", &again);
    first.at(7).add("pause", Some(&again), None);
    let netback = first.netback.clone();
    first.at(9).add("hold", Some(&netback), None);
    let mut second = Boot::new(2, 12);
    second.at(13).online_guest("current", 7);
    let mut other = Boot::new(3, 0);
    other.at(2).online_guest("elsewhere", 7);
    other.at(3).add("shutdown", None, None);

    let log = Log::new();
    for (host, boot) in [("alpha", &first), ("beta", &other), ("alpha", &second)] {
        log.ship(host, boot);
    }
    log
}

/// The columns of each row, with times as hours.
pub fn rows(report: Result<Report, audit_db::Error>, columns: &str) -> Vec<String> {
    let hour = |text: String| {
        (0..48).find(|&hour| time(hour) == text).map_or(text, |hour| format!("{hour}h"))
    };
    let cells = |row: &audit_db::report::Row| {
        columns
            .split(' ')
            .map(|column| hour(row.text(column)))
            .filter(|cell| !cell.is_empty())
            .collect::<Vec<_>>()
    };
    report.unwrap().rows.iter().map(|row| cells(row).join(" ")).collect()
}

const PERIOD: &str = "guest serial via since until ended_by";

#[test]
fn exposure_follows_links_across_reuse_unplugging_and_power_loss() {
    let log = scripted();
    let database = log.analyst();
    let all = Analyst::new(&database, "UTC", None).unwrap();
    assert_eq!(
        rows(all.exposed("netback", Window::ALWAYS, false), &format!("host {PERIOD}")),
        [
            "alpha web 6 1h 2h destroy",
            "beta elsewhere 6 2h 3h shutdown",
            "alpha web 8 3h 4h unlink",
            "alpha web 8 6h 12h lost",
            "alpha current 6 13h",
        ]
    );

    let alpha = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    let between = |from, to| {
        let (from, to) = (time(from), time(to));
        rows(
            alpha.exposed("netback", Window::Between(Some(&from), Some(&to)), false),
            "guest serial since",
        )
    };
    assert_eq!(between(2, 3), ["web 6 1h", "web 8 3h"]);
    assert_eq!(between(4, 4), ["web 8 3h"]);
    assert_eq!(between(5, 5), [""; 0]);
    assert_eq!(between(11, 11), ["web 8 6h"]);
    assert_eq!(between(40, 40), ["current 6 13h"]);
    assert!(verify(&database, None, &[]).unwrap().iter().all(|chain| chain.problems.is_empty()));
}

#[test]
fn exposure_passes_through_service_vms_and_on_request_through_toolstacks() {
    let log = scripted();
    let database = log.analyst();
    let alpha = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    let moment = time(1);
    let window = Window::At(&moment);
    assert_eq!(
        rows(alpha.exposed("xenstore-logic", window, false), PERIOD),
        [
            "web 6 netback 1h 2h destroy",
            "web 6 xenstore-state 1h 2h destroy",
            "offline 7 xenstore-state 1h 12h lost"
        ]
    );
    assert_eq!(
        rows(alpha.exposed("toolstack", window, false), PERIOD),
        ["web 6 1h 2h destroy", "offline 7 1h 12h lost"]
    );
    assert_eq!(
        rows(alpha.exposed("builder", window, false), PERIOD),
        ["web 6 1h 1h unpause", "offline 7 1h 1h unpause"]
    );
    assert_eq!(
        rows(alpha.exposed("netback", window, true), PERIOD),
        ["web 6 1h 2h destroy", "web 6 toolstack 1h 2h destroy", "offline 7 toolstack 1h 12h lost"]
    );
}

#[test]
fn an_upgrade_divides_a_period_between_two_versions() {
    let log = Log::new();
    let mut boot = Boot::new(1, 0);
    boot.at(1).online_guest("through", 7);
    boot.at(2).upgrade_netback("2.0", 0xab);
    boot.at(3).online_guest("later", 8);
    log.ship("alpha", &boot);
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();

    assert_eq!(
        rows(analyst.version("1.0", Some("netback"), false), PERIOD),
        ["through 6 1h 2h upgrade"]
    );
    for wanted in ["2.0", "ABABABABA", &format!("sha256:{}", "ab".repeat(32))] {
        assert_eq!(
            rows(analyst.version(wanted, None, false), PERIOD),
            ["through 6 2h", "later 7 3h"]
        );
    }
}

#[test]
fn the_configuration_at_a_moment_has_states_versions_and_links() {
    let log = scripted();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    assert_eq!(
        rows(analyst.at(&time(10)), "name domid owner state version linked_to"),
        [
            "builder 1 running 1.0",
            "xenstore-logic 2 running 1.0",
            "xenstore-state 3 running 1.0 xenstore-logic",
            "netback 4 held 2.0 xenstore-state",
            "toolstack 5 running 1.0 builder,netback,xenstore-state",
            "offline 8 toolstack running xenstore-state",
            "web 7 toolstack paused netback,xenstore-state",
        ]
    );
    assert_eq!(rows(analyst.at("2025-02-28"), "name"), [""; 0]);
}

#[test]
fn the_log_is_filtered_and_says_when_it_is_cut_short() {
    let log = scripted();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", Some("alpha")).unwrap();
    let links = |limit| analyst.log(Window::ALWAYS, Some("web"), Some("link"), limit);
    assert_eq!(
        rows(links(2), "time subject owner object"),
        ["3h web toolstack netback", "6h web toolstack netback"]
    );
    assert!(links(4).unwrap().title.ends_with("only the newest 4"));
    assert_eq!(links(5).unwrap().title, "Records at any time");
}

#[test]
fn a_mistyped_name_is_an_error_and_not_an_empty_answer() {
    let log = scripted();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let error = |report: Result<Report, audit_db::Error>| report.err().unwrap().to_string();
    assert_eq!(
        error(analyst.exposed("NetBak", Window::ALWAYS, false)),
        "the audit log has no service VM \"NetBak\"; it has builder, netback, toolstack, xenstore-logic, xenstore-state"
    );
    assert!(error(analyst.version("2.1", None, false)).contains("2.0 of netback"));
    assert!(error(analyst.log(Window::ALWAYS, None, Some("crate"), 1)).contains("create"));
    assert!(
        Analyst::new(&database, "UTC", Some("gamma"))
            .err()
            .unwrap()
            .to_string()
            .ends_with("alpha, beta")
    );
}

#[test]
fn a_guests_name_stays_text() {
    let names = [
        "'); drop table audit.log; --",
        "<script>alert('x')</script>&",
        "=cmd|\"a,b\"",
        "\x1b[2Ja\r\nb\u{202e}\\",
    ];
    let log = Log::new();
    let mut boot = Boot::new(1, 0);
    names.iter().for_each(|name| drop(boot.online_guest(name, 7)));
    log.ship("alpha", &boot);
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();

    let report = analyst.exposed("netback", Window::ALWAYS, false).unwrap();
    assert_eq!(report.rows.iter().map(|row| row.text("guest")).collect::<Vec<_>>(), names);
    for name in names {
        assert_eq!(analyst.log(Window::ALWAYS, Some(name), None, 10).unwrap().rows.len(), 4);
    }
    let (html, csv) = (analyst.html(&report).unwrap(), report.csv());
    assert!(
        html.contains("<td>&lt;script&gt;alert(&#39;x&#39;)&lt;/script&gt;&amp;<")
            && !html.contains("<script")
    );
    assert_eq!(html.matches("<div class=\"bar open\"").count(), names.len());
    assert!(
        csv.contains("alpha,\"'=cmd|\"\"a,b\"\"\",8,")
            && csv.contains(r"alpha,\u{1b}[2Ja\r\nb\u{202e}\,9,"),
        "{csv}"
    );
    assert_eq!(csv.lines().count(), 1 + names.len());
    assert_eq!(verify(&database, None, &[]).unwrap()[0].problems, []);
}

#[test]
fn every_function_refuses_a_name_that_the_log_has_never_seen() {
    let log = scripted();
    let database = log.analyst();
    for (call, unknown) in [
        ("exposed('netbak')", "service VM \"netbak\""),
        ("exposed('web')", "service VM \"web\""),
        ("exposed(null)", "service VM null"),
        ("exposed('netback', '(,)', 'alfa')", "host \"alfa\""),
        ("exposed_to_version('2.1')", "version or image \"2.1\""),
        ("exposed_to_version('2.0', null, 'beta')", "version or image \"2.0\" on beta"),
        ("exposed_to_version('2.0', 'netbak')", "service VM \"netbak\""),
        ("exposed_to_version('2.0', 'netback', 'alfa')", "host \"alfa\""),
        ("images_named('deadbeef')", "version or image \"deadbeef\""),
        ("gaps_in('(,)', 'alfa')", "host \"alfa\""),
        ("configuration(now(), 'alfa')", "host \"alfa\""),
    ] {
        let error = database.execute(&format!("select * from audit.{call}")).unwrap_err();
        assert!(
            error.to_string().contains(&format!("has no {unknown}; it has ")),
            "{call}: {error}"
        );
    }
    let beta = Analyst::new(&database, "UTC", Some("beta")).unwrap();
    let error = beta.log(Window::ALWAYS, Some("web"), None, 1).err().unwrap().to_string();
    assert!(error.contains("has no VM \"web\" on beta; it has builder, elsewhere"), "{error}");
    assert_eq!(rows(beta.log(Window::ALWAYS, Some("elsewhere"), Some("hold"), 1), "kind"), [""; 0]);
}

#[test]
fn a_boot_that_opens_its_spool_only_for_its_closing_record_is_complete() {
    for log in [Log::new(), Log::released()] {
        let owner = log.superuser();
        schema::add_host(&owner, "alpha", "host-alpha").unwrap();
        let mut first = Boot::new(1, 0);
        first.at(1).add("shutdown", None, None);
        first.add("link", Some(&first.toolstack.clone()), Some(&first.netback.clone()));
        // The next boot is heard first, before it has opened the spool.
        let mut second = Boot::new(2, 2);
        log.ship("alpha", &second);
        log.ship("alpha", &first);
        second.at(3).online_guest("web", 7);
        log.ship("alpha", &second);
        schema::migrate(&owner).unwrap();

        let chain = verify(&owner, Some("alpha"), &[]).unwrap().remove(0);
        assert_eq!(chain.problems, []);
        assert_eq!(Vec::from_iter(chain.boots.iter().map(|boot| boot.complete)), [true, false]);
        const ENDS: &str = "select coalesce(ended_by, '') from audit.uptimes order by period";
        assert_eq!(owner.texts(ENDS, &[]).unwrap(), ["shutdown", ""]);
    }
}

#[test]
fn the_examples_for_psql_run_as_an_analyst() {
    let log = scripted();
    let database = log.analyst();
    let examples = include_str!("../../../../audit-db/figure5.sql").split_terminator(";\n");
    let guests = |example: &str| {
        database.texts(&format!("select guest from ({example}) example order by 1"), &[]).unwrap()
    };
    assert_eq!(examples.map(guests).collect::<Vec<_>>(), [vec!["current", "web"], vec!["web"]]);
}

#[test]
fn a_host_that_lives_on_after_its_closing_record_hides_no_guest() {
    let log = Log::new();
    let mut boot = Boot::new(1, 0);
    boot.at(1).add("shutdown", None, None);
    boot.at(2).online_guest("late", 7);
    log.ship("alpha", &boot);
    let database = log.analyst();
    let exposed =
        Analyst::new(&database, "UTC", None).unwrap().exposed("netback", Window::ALWAYS, false);
    assert_eq!(rows(exposed, PERIOD), ["late 6 2h"]);
    let chain = verify(&database, Some("alpha"), &[]).unwrap().remove(0);
    assert!(chain.problems.is_empty() && !chain.boots[0].complete);
}
