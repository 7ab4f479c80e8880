//! The OpenAPI document is true to the routes, and keeps what version 1 has promised.

use std::collections::BTreeSet;

use serde_json::Value;
use xoar_api::{ErrorKind, Role, Route, openapi};

/// Each method and path, with its operation.
fn operations() -> Vec<(String, String, Value)> {
    let mut all = Vec::new();
    for (path, methods) in openapi()["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            all.push((method.to_uppercase(), path.clone(), operation.clone()));
        }
    }
    all
}

#[test]
fn every_operation_is_a_route_with_its_role_and_no_reader_changes_anything() {
    for (method, path, operation) in operations() {
        let parameters = operation["parameters"].as_array().unwrap().iter();
        let needed = parameters.filter(|it| it["in"] == "query" && it["required"] == true);
        let query: String =
            needed.map(|it| format!("?{}=1", it["name"].as_str().unwrap())).collect();
        let route = Route::parse(&method, &(path.replace(['{', '}'], "") + &query)).unwrap();
        assert_eq!(Route::parse(&method, &route.request_line().1).as_ref(), Ok(&route));
        assert_eq!(operation["x-role"], serde_json::json!(route.role()), "{path}");
        assert!(method == "GET" || route.role() > Role::ReadOnly, "{method} {path}");
    }
}

#[test]
fn an_operator_changes_only_guests_their_volumes_and_their_migrations() {
    let own = operations().into_iter().filter(|(.., operation)| operation["x-role"] == "operator");
    let places = own.map(|(_, path, _)| path.split('/').nth(2).unwrap().to_owned());
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(places)), ["guests", "moves", "volumes"]);
}

#[test]
fn every_reference_leads_somewhere() {
    let document = openapi();
    let text = document.to_string();
    let targets = Vec::from_iter(text.split(r##""$ref":"#"##).skip(1));
    assert!(targets.len() > 50);
    for target in targets.iter().filter_map(|rest| rest.split('"').next()) {
        assert!(document.pointer(target).is_some(), "{target}");
    }
}

#[test]
fn every_route_of_version_1_is_still_there_and_a_newer_version_is_refused() {
    let now = operations().into_iter().map(|(method, path, _)| format!("{method} {path}"));
    let now = BTreeSet::from_iter(now);
    let gone = Vec::from_iter(include_str!("v1.txt").lines().filter(|line| !now.contains(*line)));
    assert!(gone.is_empty(), "{gone:?}");
    let newer = Route::parse("GET", "/v2/host").unwrap_err();
    assert!(newer.kind == ErrorKind::NotFound && newer.message.contains("it serves /v1"));
}
