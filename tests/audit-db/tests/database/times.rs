//! Times and zones as people type them.

use audit_db::query::{Analyst, Window};

use crate::Log;

#[test]
fn times_are_read_as_people_type_them_and_shown_with_their_zone() {
    let log = Log::new();
    let database = log.analyst();
    let read =
        |zone: &str, typed: &str, last| Analyst::new(&database, zone, None)?.moment(typed, last);
    for (zone, typed, expected) in [
        ("UTC", "2025-03-01T14:30:00Z", "2025-03-01T14:30:00+00:00"),
        ("UTC", "2025-03-01T14:30:00.25-05:00", "2025-03-01T19:30:00.25+00:00"),
        ("UTC", "2025-03-01T14:30:00,5+0100", "2025-03-01T13:30:00.5+00:00"),
        ("UTC", "20250301T143000Z", "2025-03-01T14:30:00+00:00"),
        ("UTC", "@1740787200", "2025-03-01T00:00:00+00:00"),
        ("Europe/Paris", " 2025-07-01 14:30\r\n", "2025-07-01T14:30:00+02:00"),
        ("Europe/Paris", "2025-03-01T14:30", "2025-03-01T14:30:00+01:00"),
        ("Europe/Paris", "2025-03-01 14:30 UTC", "2025-03-01T15:30:00+01:00"),
        ("Europe/Paris", "2025-3-1", "2025-03-01T00:00:00+01:00"),
        ("+05:30", "2025-03-01T00:00Z", "2025-03-01T05:30:00+05:30"),
        ("-0330", "2025-03-01T12:00Z", "2025-03-01T08:30:00-03:30"),
        ("UTC+2", "2025-03-01T00:00Z", "2025-03-01T02:00:00+02:00"),
        (" gmt +5:45", "2025-03-01T00:00Z", "2025-03-01T05:45:00+05:45"),
        ("UTC", "2025-03-01 14:30 UTC+2", "2025-03-01T12:30:00+00:00"),
        ("UTC", "2025-03-01T14:30:00gmt-5", "2025-03-01T19:30:00+00:00"),
        ("UTC", "2025-03-01 14:30 UTC +05:30", "2025-03-01T09:00:00+00:00"),
        ("UTC", "2025-03-01 2:30 PM GMT+0200", "2025-03-01T12:30:00+00:00"),
        ("UTC", "2025-03-01 14:30 -5", "2025-03-01T19:30:00+00:00"),
        ("UTC", "2025-03-01 14:30 CET", "2025-03-01T13:30:00+00:00"),
        ("UTC", "2025-07-01 14:30 Europe/Paris", "2025-07-01T12:30:00+00:00"),
        ("UTC", "2025-03-01 14:30 Etc/GMT+2", "2025-03-01T16:30:00+00:00"),
        ("Asia/Tokyo", "2025-03-01 UTC+2", "2025-03-01T07:00:00+09:00"),
    ] {
        assert_eq!(read(zone, typed, false).unwrap(), expected, "{typed:?} in {zone}");
    }
    assert_eq!(
        read("Europe/Paris", "2025-03-30", true).unwrap(),
        "2025-03-30T23:59:59.999999+02:00"
    );

    assert_eq!(read("UTC", "2025-03-01 UTC+2", true).unwrap(), "2025-03-01T21:59:59.999999+00:00");
    // These two zones are never on the same day.
    let there = read("+14", "14:30", false).unwrap();
    assert_eq!(read("-12", "14:30 UTC+14", false).unwrap(), read("-12", &there, false).unwrap());

    for (typed, seconds) in [
        ("2h ago", 7200),
        ("90 minutes ago", 5400),
        ("5m AGO", 300),
        ("1h30m ago", 5400),
        ("1.5 hours ago", 5400),
        ("now", 0),
    ] {
        let before = database.texts(
            "select extract(epoch from now() - audit.moment($1))::int::text",
            &[Some(typed)],
        );
        assert_eq!(before.unwrap(), [seconds.to_string()], "{typed}");
    }
    for bad in [
        "",
        "soon",
        "01/02/2025",
        "2025-02-30",
        "2025-03-01 25:61",
        "2 ago",
        "2 fortnights ago",
        "2h",
        "infinity",
        "2025-03-01 14:30 CET+1",
        "2025-03-01 14:30 UTC2",
        "2025-03-01 14:30 UTC+5.5",
        "2025-03-01 14:30 UTC+25",
        "2025-03-01 14:30 IST",
    ] {
        let error = read("UTC", bad, false).unwrap_err().to_string();
        assert!(error.contains("is not a time. Write 2025-"), "{bad:?}: {error}");
    }
    for bad in ["Mars/Olympus", "CET+1", "UTC+5.5", "UTC2", "+25"] {
        assert!(read(bad, "now", false).unwrap_err().to_string().contains("is not a time zone"));
    }

    let analyst = Analyst::new(&database, "UTC", None).unwrap();
    let backwards = analyst.log(Window::Between(Some("now"), Some("2h ago")), None, None, 1);
    assert!(backwards.err().unwrap().to_string().contains("is after --to"));
}
