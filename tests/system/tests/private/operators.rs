//! An operator's certificate, which reaches every guest's data and no private application's.

use serde_json::{Value, json};
use system_harness::{Host, Output, Xoar, part};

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
    host.xoar(&["volume", "import", "vault", &DESK.path("secret")]).ok();
    operator.xoar(&["destroy", "vault"]).ok();
    is_closed(&operator, "vault");
    host.xoar(&["volume", "delete", "vault"]).ok();
    host.xoar(&["define", &config]).ok();
    stays_free(&operator, "vault");
    host.xoar(&["forget", "vault"]).ok();
    operator.xoar(&["volume", "create", "vault", "1M"]).ok();
}

/// Sends a request to a host with the certificate called `who`, and returns the answer's body.
#[track_caller]
fn ask((host, who): (&Host, &str), request: (&str, &str), body: &Value) -> String {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    host.curl("toolstack", Some(who), request, body.as_bytes()).ok()
}

#[track_caller]
fn cancel(host: &Host, begun: &Value) {
    let path = format!("/v1/moves/{}/cancel", begun["id"].as_str().expect("a move"));
    ask((host, "toolstack"), ("POST", &path), &Value::Null);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_operator_reads_nothing_of_a_private_application_that_migrates() {
    let [source, target] = &DESK.hosts;
    source.xoar(&["volume", "import", "leaver", &DESK.path("secret")]).ok();
    source.xoar(&["create", &DESK.config_with_key("leaver")]).ok();
    let [source, target] = [(source, "sender"), (target, "receiver")];
    for (host, operator) in [source, target] {
        host.issue("toolstack", operator, &["--operator"]);
    }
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
    DESK.hosts.iter().for_each(|host| cancel(host, &begun));
    source.0.xoar(&["destroy", "leaver"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_migrating_application_takes_no_program_that_an_operator_could_have_made() {
    let [source, target] = &DESK.hosts;
    for host in &DESK.hosts {
        let program = part("bin/private-probe").display().to_string();
        host.xoar(&["volume", "import", "lookalike", &program]).ok();
    }
    let keys = source.file("keys.cfg", "class = 'private'\nimage = 'lookalike'");
    source.tiny_guest("walker").set(&format!("private={keys}")).create(&[]).ok();
    let migrant = ask((source, "toolstack"), ("GET", "/v1/guests/walker/migration"), &Value::Null);
    let migrant: Value = serde_json::from_str(&migrant).unwrap();
    let mut volumes = migrant["volumes"].as_array().unwrap().iter();
    let program = volumes.position(|volume| volume["name"] == "lookalike").unwrap();
    let invitation = ask((target, "toolstack"), ("POST", "/v1/moves"), &migrant);
    let invitation: Value = serde_json::from_str(&invitation).unwrap();
    cancel(target, &invitation);
    source.xoar(&["destroy", "walker"]).ok();
    assert!(invitation["volumes"].as_array().unwrap().contains(&json!(program)), "{invitation}");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_operators_invitation_reaches_no_volume_that_is_imported_later() {
    let [source, target] = &DESK.hosts;
    target.issue("toolstack", "inviter", &["--operator"]);
    source.xoar(&["volume", "create", "awaited", "1M"]).ok();
    source.tiny_guest("lurker").set("disk=['awaited,raw,xvda,rw']").create(&[]).ok();
    let migrant = ask((source, "toolstack"), ("GET", "/v1/guests/lurker/migration"), &Value::Null);
    let migrant: Value = serde_json::from_str(&migrant).unwrap();
    let invite = |migrant: &Value| ask((target, "inviter"), ("POST", "/v1/moves"), migrant);
    let mut false_one = migrant.clone();
    false_one["volumes"][0]["origin"] = json!(u64::from(volumes::Origin::PRIVATE));
    assert!(invite(&false_one).contains("certificate is an operator's"));
    false_one["volumes"].as_array_mut().unwrap().remove(0);
    assert!(invite(&false_one).contains("lacks the volume of its xvda"));

    let invitation: Value = serde_json::from_str(&invite(&migrant)).unwrap();
    target.xoar(&["volume", "import", "awaited", &DESK.path("secret")]).ok();
    // A frame with the first sector of the first volume, and the end of the round.
    let frames = [[2, 0, 0, 512], [4, 0, 0, 0]].map(|it| it.map(u64::to_be_bytes).concat());
    let round = format!("/v1/moves/{}/round", invitation["id"].as_str().unwrap());
    let body = frames.join(&[b'x'; 512][..]);
    let answer = target.curl("toolstack", Some("inviter"), ("PUT", &round), &body).ok();
    cancel(target, &invitation);
    source.xoar(&["destroy", "lurker"]).ok();
    assert!(answer.contains("awaited has been deleted or replaced"), "{answer}");
    target.xoar(&["volume", "export", "awaited", &DESK.path("awaited")]).ok();
    assert_eq!(DESK.read("awaited"), DESK.read("secret"));
}
