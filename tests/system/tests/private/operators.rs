//! An operator's certificate, which reaches every guest's data and no private application's.

use serde_json::{Value, json};
use system_harness::{Host, Output, Xoar};

use crate::DESK;

#[track_caller]
fn needs_an_administrator(output: Output, cause: &str) {
    let message = output.fails();
    assert!(message.contains(cause) && message.contains("an administrator's"), "{message}");
}

/// Tries each way to read or change a volume.
#[track_caller]
fn is_closed(operator: &Xoar, volume: &str) {
    let file = DESK.path("stolen");
    let commands = [
        &["export", volume, &file][..],
        &["clone", volume, "stolen"],
        &["resize", volume, "8M"],
        &["delete", "--force", volume],
    ];
    are_refused(operator, volume, &commands, &format!("{volume},raw,xvda,rw"));
}

/// Tries each way to make a volume of that name.
#[track_caller]
fn stays_free(operator: &Xoar, name: &str) {
    let file = DESK.path("user");
    let commands =
        [&["import", name, &file][..], &["create", name, "1M"], &["clone", "tiny", name]];
    are_refused(operator, name, &commands, &format!("base=tiny,vdev=xvda,target={name}"));
}

#[track_caller]
fn are_refused(operator: &Xoar, volume: &str, commands: &[&[&str]], disk: &str) {
    let cause = format!("{volume} is a private application's");
    for command in commands {
        needs_an_administrator(operator.xoar(&[&["volume"], *command].concat()), &cause);
    }
    let thief = operator.tiny_guest("thief").set(&format!("disk=['{disk}']"));
    needs_an_administrator(thief.create(&[]), &cause);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_operator_neither_reads_nor_replaces_a_private_applications_volumes() {
    let host = &DESK.hosts[0];
    let operator = host.issue("toolstack", "fleet", &["--operator"]);
    host.xoar(&["volume", "import", "vault", &DESK.path("secret")]).ok();
    operator.xoar(&["volume", "export", "vault", &DESK.path("still-public")]).ok();
    let config = DESK.config_with_key("vault");
    needs_an_administrator(operator.xoar(&["create", &config]), "vault has a private application");

    host.xoar(&["create", &config]).ok();
    host.xoar(&["destroy", "vault"]).ok();
    host.xoar(&["volume", "snapshot", "vault", "vault-copy"]).ok();
    ["vault", "vault-copy", "probe"].iter().for_each(|volume| is_closed(&operator, volume));
    host.xoar(&["volume", "export", "vault", &DESK.path("for-the-administrator")]).ok();

    // A name is closed while a running or a stored guest waits for its volume.
    host.xoar(&["create", &config]).ok();
    host.xoar(&["volume", "delete", "vault"]).ok();
    stays_free(&operator, "vault");
    host.xoar(&["destroy", "vault"]).ok();
    host.xoar(&["define", &config]).ok();
    stays_free(&operator, "vault");
    host.xoar(&["forget", "vault"]).ok();
    operator.xoar(&["volume", "create", "vault", "1M"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_operator_has_no_part_in_the_migration_of_a_private_application() {
    let [source, target] = &DESK.hosts;
    source.xoar(&["volume", "import", "leaver", &DESK.path("secret")]).ok();
    source.xoar(&["create", &DESK.config_with_key("leaver")]).ok();
    let [source, target] = [(source, "sender"), (target, "receiver")];
    for (host, operator) in [source, target] {
        host.issue("toolstack", operator, &["--operator"]);
    }
    let ask = |(host, who): (&Host, &str), request: (&str, &str), body: &Value| {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        host.curl("toolstack", Some(who), request, body.as_bytes()).ok()
    };
    // The administrator's answer to a request that the operator is refused.
    let only_admin = |client: (&Host, &str), request: (&str, &str), body: &Value| -> Value {
        let refusal = ask(client, request, body);
        assert!(refusal.contains("leaver has a private application"), "{request:?}: {refusal}");
        serde_json::from_str(&ask((client.0, "toolstack"), request, body)).unwrap()
    };
    let path = "/v1/guests/leaver/migration";
    let migrant = only_admin(source, ("GET", path), &Value::Null);
    let invitation = only_admin(target, ("POST", "/v1/moves"), &migrant);
    let begun =
        only_admin(source, ("POST", path), &json!({"migrant": migrant, "invitation": invitation}));
    let the_move = format!("/v1/moves/{}", begun["id"].as_str().expect("a move"));
    for (client, method) in [(source, "POST"), (target, "PUT")] {
        let refusal = ask(client, (method, &format!("{the_move}/round")), &Value::Null);
        assert!(refusal.contains("certificate is an operator's"), "{method}: {refusal:.200}");
    }
    for (host, _) in [source, target] {
        ask((host, "toolstack"), ("POST", &format!("{the_move}/cancel")), &Value::Null);
    }
    assert_eq!(source.0.guest_names(), ["leaver"]);
}
