//! The HTML page: where its bars, marks, ticks and window are.

use audit_db::query::{Analyst, Window};

use crate::Log;
use crate::history::{Boot, time};

/// The lane of the timeline whose label starts so.
pub fn lane<'a>(page: &'a str, name: &str, note: &str) -> &'a str {
    let label = format!("<tr><td>{name} <small>{note}");
    let lanes = Vec::from_iter(page.lines().filter(|line| line.starts_with(&label)));
    let [lane] = lanes[..] else { panic!("not one lane {label} in {page}") };
    lane
}

/// The number after the first `start` in `text`.
fn number(text: &str, start: &str) -> f64 {
    let (_, rest) = text.split_once(start).unwrap_or_else(|| panic!("no {start} in {text}"));
    rest.split('%').next().unwrap().parse().unwrap()
}

/// Where on the axis each element of `html` is that has `text` in it.
pub fn places(html: &str, element: &str, text: &str) -> Vec<f64> {
    let elements = html.split(element).skip(1).filter(|it| it.contains(text));
    elements.map(|it| number(it, "left:")).collect()
}

pub fn tick(page: &str, label: &str) -> f64 {
    let head = page.lines().find(|line| line.contains("class=\"tick\"")).expect("an axis");
    places(head, "<span", &format!(">{label}<"))[0]
}

fn incident() -> Log {
    let mut boot = Boot::new(1, 0);
    let netback = boot.netback.clone();
    let web = boot.at(1).online_guest("web", 7);
    boot.at(2).add("restarts", Some(&netback), None).count = 50;
    boot.at(11).add("restarts", Some(&netback), None).count = 3;
    boot.at(12).online_guest("late", 8);
    boot.at(13).upgrade_netback("<b>2.0", 0xab);
    boot.at(14).add("restarts", Some(&netback), None).count = 4;
    boot.add("restarts", Some(&boot.builder.clone()), None);
    boot.at(15).add("destroy", Some(&web), None);
    boot.at(40).add("pause", Some(&netback), None);
    let log = Log::new();
    log.ship("alpha", &boot);
    log
}

#[test]
fn bars_marks_and_the_window_stand_under_their_times_in_the_chosen_zone() {
    let log = incident();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "+02:00", None).unwrap();
    let (from, to) = (time(10), time(16));
    let report = analyst.exposed("netback", Window::Between(Some(&from), Some(&to)), false);
    let page = analyst.html(&report.unwrap()).unwrap();
    let at = |hour: u64| tick(&page, &format!("{}:00", hour + 2));

    assert!(page.contains("<small>2025-03-01</small>12:00<"), "{page}");
    assert_eq!([number(&page, "#0000 "), number(&page, "var(--window) 0 ")], [at(10), at(16)]);
    let (web, late) = (lane(&page, "web", "on alpha"), lane(&page, "late", "on alpha"));
    assert_eq!(places(web, "<div", "bar before"), [0.0]);
    assert_eq!(number(web, "width:"), at(15));
    assert_eq!(places(late, "<div", "bar open"), [at(12)]);

    let netback = lane(&page, "netback", "on alpha");
    assert_eq!(places(netback, "<i", "restart"), [at(11), at(14)]);
    assert_eq!(places(netback, "<i", "now runs &lt;b&gt;2.0"), [at(13)]);
    assert!(page.contains("restarted 7 times") && !page.contains("builder"), "{page}");
    assert!(!page.contains("<b>"));
}

#[test]
fn a_page_stays_small_however_often_a_service_restarts() {
    let mut boot = Boot::new(1, 0);
    boot.online_guest("web", 7);
    let netback = boot.netback.clone();
    for minute in 1..=600 {
        boot.add("restarts", Some(&netback), None).time_ns += minute * 60_000_000_000;
    }
    let log = Log::new();
    log.ship("alpha", &boot);
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let exposed = analyst.html(&analyst.exposed("netback", Window::ALWAYS, false).unwrap());
    let records = analyst.html(&analyst.log(Window::ALWAYS, None, None, 1000).unwrap());
    assert!(exposed.as_ref().unwrap().contains("restarted 600 times"));
    for page in [exposed, records].map(Result::unwrap) {
        let marks = places(lane(&page, "netback", "on alpha"), "<i", "mark restart").len();
        assert!((150..=200).contains(&marks), "{marks}");
    }
}

#[test]
fn every_answer_has_a_page_whatever_its_window() {
    let log = incident();
    let database = log.analyst();
    let analyst = Analyst::new(&database, "Europe/Paris", None).unwrap();
    let page = |from, to| {
        let report = analyst.exposed("netback", Window::Between(from, to), false).unwrap();
        analyst.html(&report).unwrap()
    };
    for (from, to) in [
        (Some("0001-01-01"), Some("9999-12-31")),
        (Some("2025-03-01 13:00"), Some("2025-03-01 13:00:00.001")),
        (Some("2025-03-01 13:00"), Some("2025-03-01 13:00")),
        (Some("2025-04-01"), Some("2025-05-01")),
        (Some("2025-04-01"), Some("2055-05-01")),
        (Some("2025-04-01"), None),
        (None, Some("2025-03-01")),
    ] {
        let page = page(from, to);
        let ticks = page.matches("class=\"tick\"").count();
        assert!((3..=10).contains(&ticks) && !page.contains("NaN"), "{from:?} {to:?}: {page}");
        assert!(lane(&page, "late", "on alpha").contains("bar open"));
    }
    assert!(page(None, Some("2025-01-01")).contains("nothing that matches"));
    assert!(analyst.html(&analyst.at(&time(2)).unwrap()).unwrap().contains("<td>web"));
}
