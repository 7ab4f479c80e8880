//! Who gets into tenant B's API, on every route of its OpenAPI document.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use system_harness::{Output, Value, soak, wait_for, wait_until};

use crate::{HOST, Tenant};

const B: &str = "toolstack-b";

struct Operation {
    method: String,
    path: String,
    /// The least that it needs.
    role: String,
}

/// Each names things that do not exist, so one that gets through changes nothing.
fn operations() -> Vec<Operation> {
    let document = HOST.curl(B, Some(B), ("GET", "/v1/openapi.json"), b"").ok();
    let document: Value = serde_json::from_str(&document).unwrap();
    assert_eq!(document, HOST.json(&["openapi"]));
    let mut all = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let query = operation["parameters"].as_array().unwrap().iter().find_map(|parameter| {
                match (parameter["name"].as_str()?, &parameter["in"], &parameter["required"]) {
                    ("follow", ..) => Some("?follow=false".into()),
                    (name, place, Value::Bool(true)) if place == "query" => {
                        Some(format!("?{name}=1"))
                    }
                    _ => None,
                }
            });
            all.push(Operation {
                method: method.to_uppercase(),
                path: path.replace(['{', '}'], "") + &query.unwrap_or_default(),
                role: operation["x-role"].as_str().unwrap().into(),
            });
        }
    }
    assert!(all.len() > 50);
    all
}

impl Operation {
    fn ask(&self, identity: Option<&str>) -> Output {
        HOST.curl(B, identity, (&self.method, &self.path), b"")
    }
}

#[test]
fn no_certificate_a_revoked_one_and_another_tenants_are_refused_on_every_route() {
    HOST.issue(B, "leaver", &[]).xoar(&["list"]).ok();
    HOST.toolstack(B).xoar(&["credential", "revoke", "leaver"]).ok();
    for (index, operation) in operations().iter().enumerate() {
        let path = &operation.path;
        // These two are refused in the handshake, before the Toolstack has read a route.
        if index % soak(16, 1) == 0 {
            assert!(operation.ask(None).fails().contains("certificate required"), "{path}");
            assert!(operation.ask(Some("toolstack-a")).fails().contains("alert"), "{path}");
        }
        let answer = operation.ask(Some("leaver")).ok();
        assert!(answer.contains("\"forbidden\"") && answer.contains("revoked"), "{path}: {answer}");
    }
}

#[test]
fn a_read_only_certificate_is_refused_on_every_route_that_changes_something() {
    let viewer = HOST.issue(B, "viewer", &["--read-only"]);
    assert_eq!(viewer.json(&["credential", "whoami"])["role"], "read_only");
    for operation in operations() {
        let Operation { method, path, role } = &operation;
        let is_closed = role != "read_only";
        assert!(method == "GET" || is_closed, "{method} {path}");
        let answer = operation.ask(Some("viewer")).ok();
        assert_eq!(answer.contains("certificate is read-only"), is_closed, "{path}: {answer}");
    }

    // `curl` sends one request for each number.
    let flood = || HOST.curl(B, Some("viewer"), ("GET", "/v1/guests/g[1-200]"), b"").ok();
    wait_until("the rate to be exceeded", || flood().contains("may send 10 requests a second"));
    viewer.xoar(&["list"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_operator_is_refused_on_every_route_and_volume_that_changes_the_host() {
    let operator = HOST.issue(B, "fleet", &["--operator"]);
    assert_eq!(operator.json(&["credential", "whoami"])["role"], "operator");
    for operation in operations().iter().filter(|it| it.role != "read_only") {
        let answer = operation.ask(Some("fleet")).ok();
        let is_refused = answer.contains("certificate is an operator's");
        assert_eq!(is_refused, operation.role == "admin", "{}: {answer}", operation.path);
    }
    for command in ["volume delete toolstack-state", "volume create host-updates 1M"] {
        assert!(
            operator
                .xoar(&Vec::from_iter(command.split(' ')))
                .fails()
                .contains("is the host's own"),
            "{command}"
        );
    }
    operator.xoar(&Vec::from_iter("volume create operators 1M".split(' '))).ok();
    operator.xoar(&Vec::from_iter("volume delete operators".split(' '))).ok();
}

#[test]
fn a_rotation_shuts_the_old_key_out_of_the_connections_that_it_has_open() {
    let (_, b) = Tenant::both();
    let watcher = HOST.issue(B, "watcher", &["--read-only"]);
    let mut events = watcher.command(&["events"]);
    let mut events = events.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(events.stdout.take().unwrap()).lines();
    let first = std::thread::spawn(move || (lines.next(), lines));
    wait_until("the stream to open", || {
        b.run("volume init").ok();
        first.is_finished()
    });
    let (line, _open) = first.join().unwrap();
    assert!(line.unwrap().unwrap().contains("request POST /v1/disk/init"));

    let folder = HOST.home().join("successor");
    b.xoar(&["credential", "rotate", "watcher", folder.to_str().unwrap()]).ok();
    assert_eq!(wait_for("the stream to end", || events.try_wait().unwrap()).code(), Some(1));

    let own = || b.json(&["credential", "whoami"])["key_id"].as_str().unwrap().to_owned();
    let old = own();
    assert!(b.run("credential revoke admin").fails().contains("rotate"));
    b.run("credential rotate").ok();
    assert_ne!(own(), old);
    assert!(HOST.curl(B, Some(B), ("GET", "/v1/revocations"), b"").ok().contains(&old));
}
