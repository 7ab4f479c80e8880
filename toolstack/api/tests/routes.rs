//! A route means the same to the client that writes it and to the daemon that reads it.

use xoar_api::*;

#[test]
fn each_kind_of_route_reads_back_as_itself_whatever_a_name_holds() {
    let name = || String::from("a/b?c=d&e %2F+é#");
    let routes = [
        Route::Store(StoreQuery::default()),
        Route::Store(StoreQuery { path: Some(name()) }),
        Route::Guest(name()),
        Route::GuestAction(name(), GuestAction::Unpause),
        Route::WaitGuest(name(), WaitQuery { serial: Some(u64::MAX), wait_ms: 7 }),
        Route::ReadConsole(
            name(),
            ConsoleQuery {
                offset: 1,
                wait_ms: 2,
                kind: Some(ConsoleType::Pv),
                previous: true,
                serial: None,
            },
        ),
        Route::ReadScreen(name(), ScreenQuery { session: 1 << 33, offset: 12, wait_ms: 5 }),
        Route::DetachDisk(name(), name(), DetachQuery { force: true }),
        Route::ImportVolume(
            name(),
            ImportQuery { sha256: Some(name()), stream: true, ..Default::default() },
        ),
        Route::ExportVolume(
            name(),
            ExportQuery { since: Some(name()), extents: true, ..Default::default() },
        ),
        Route::ServiceAction(name(), ServiceAction::Hold),
        Route::Events(EventQuery { after: Some(name()), follow: Some(false) }),
    ];
    for route in routes {
        let (method, target) = route.request_line();
        assert_eq!(Route::parse(method, &target), Ok(route));
    }
}

#[test]
fn a_misspelt_query_is_refused_and_not_ignored() {
    for (method, target) in [("PUT", "/v1/volumes/a/content?sha265=00"), ("GET", "/v1/host?x=1")] {
        assert_eq!(Route::parse(method, target).unwrap_err().kind, ErrorKind::Invalid);
    }
}

#[test]
fn console_output_is_any_bytes() {
    let chunk = ConsoleChunk {
        serial: 1,
        offset: 5,
        data: (0..=255).collect(),
        ended: false,
        restarting_from: None,
    };
    let json = serde_json::to_string(&chunk).unwrap();
    assert_eq!(serde_json::from_str::<ConsoleChunk>(&json).unwrap(), chunk);
}
