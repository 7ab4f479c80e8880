//! What State makes of a Logic that lies or fails, and of any bytes at all.

use crate::{NONE, one_guest};
use proptest::prelude::*;
use std::time::Duration;
use tainted::Tainted;
use xenstore_client::{Kind, Permission};
use xenstore_harness::{Host, Raw, honest, offer, request};
use xenstore_mailbox::{Command, Query, Step, encode};
use xenstore_wire::{HEADER_SIZE, Header, Message};

/// Everything that guest 10 is sent for one request on which Logic answers `step`.
fn reply_with(host: &Host, step: Option<Vec<u8>>) -> Vec<u8> {
    let (mut store, mut sent) = (host.store(), vec![]);
    offer(&mut store, 10, &request(Kind::Read, 0, b"name\0"));
    assert!(store.serve_next(Duration::from_secs(100), |_| step.clone().map(Tainted::new)));
    let collect = |bytes: &[u8]| {
        sent.extend_from_slice(bytes);
        Ok(bytes.len())
    };
    store.send(10, collect).unwrap();
    sent
}

fn error(name: &str) -> Vec<u8> {
    Message { header: Header::new(Kind::Error, 1, 0), payload: format!("{name}\0").into() }.encode()
}

#[test]
fn logic_has_only_the_rights_of_the_client_that_it_serves() {
    let (host, _, mut guest) = one_guest();
    let mut victim = host.guest(11, 1);
    victim.write("secret", "s").unwrap();
    let path = || String::from("/local/domain/11/secret");
    for step in [
        Step::Do(Command::Read(path())),
        Step::Do(Command::Write(path(), b"x")),
        Step::Do(Command::Remove(path())),
        Step::Do(Command::SetPermissions(path(), vec![Permission::both(11)])),
        Step::Do(Command::IsIntroduced(11)),
        Step::Ask(Query::Children { path: path(), offset: 0 }),
        Step::Ask(Query::Permissions { path: path() }),
    ] {
        assert_eq!(reply_with(&host, Some(encode(&step))), error("EACCES"), "{step:?}");
    }
    let watch = Command::Watch { path: path(), token: b"t", relative: false };
    reply_with(&host, Some(encode(&Step::Do(watch))));
    victim.write("secret", "new").unwrap();
    assert_eq!(guest.events(), NONE);
}

#[test]
fn a_request_that_logic_fails_on_gets_one_error_and_its_guest_rests() {
    let endless = Step::Ask(Query::Permissions { path: "/local/domain/10".into() });
    for step in [None, Some(vec![0xff; 9]), Some(encode(&endless))] {
        let (host, ..) = one_guest();
        assert_eq!(reply_with(&host, step), error("EIO"));
        assert!(host.log()[0].starts_with("vm10 (domain 10): XenStore-Logic failed"));

        let mut store = host.store();
        offer(&mut store, 10, &request(Kind::Read, 0, b"name\0"));
        offer(&mut store, 1, &request(Kind::Read, 0, b"name\0"));
        assert!(store.serve_next(Duration::from_secs(102), honest) && !store.has_request(1));
        assert!(!store.serve_next(Duration::from_secs(102), honest));
        let later = store.next_turn().unwrap();
        assert!(store.serve_next(later, honest));
    }
}

#[test]
fn logic_cannot_send_more_than_a_payload() {
    let (host, ..) = one_guest();
    assert_eq!(reply_with(&host, Some(encode(&Step::Reply(vec![0; 4097])))), error("E2BIG"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn any_step_gets_a_reply(start in (0u8..4, 0u8..13), rest in any::<Vec<u8>>()) {
        let (host, ..) = one_guest();
        let step = [&[start.0, start.1][..], &rest].concat();
        prop_assert!(reply_with(&host, Some(step)).len() >= HEADER_SIZE);
    }

    #[test]
    fn any_requests_leave_a_whole_tree(
        requests in prop::collection::vec(
            (0u32..23, 0u32..3, "(|@|/local/domain/1?0?/?)([ab](/[ab]){0,2})?(\\|(T|0|[nb]10?|é))*\\|?"),
            0..200,
        ),
    ) {
        let (host, mut toolstack, mut guest) = one_guest();
        for (kind, transaction, payload) in requests {
            let _ = Kind::from_number(kind).map(|kind| guest.ask_in(transaction, kind, &payload));
        }
        let mut paths = vec![String::from("/local/domain/10")];
        while let Some(path) = paths.pop() {
            prop_assert_eq!(toolstack.exists(&path), Ok(true));
            paths.extend(toolstack.directory(&path).unwrap().iter().map(|name| format!("{path}/{name}")));
        }
        host.store().remove(10);
        prop_assert_eq!(toolstack.directory("/local/domain").unwrap(), ["1"]);
    }
}
