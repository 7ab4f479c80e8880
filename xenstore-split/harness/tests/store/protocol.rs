//! What Linux and libxenstore rely on.

use crate::{NONE, one_guest};
use std::time::Duration;
use xenstore_client::{Errno::*, Error, Kind::*};
use xenstore_harness::{Raw, honest, offer, request};
use xenstore_wire::{Framer, Header, Message};

#[test]
fn values_are_bytes_and_parents_appear_empty() {
    let (_, _, mut guest) = one_guest();
    guest.ask(Write, "t/x/y|a|b|").unwrap();
    guest.mkdir("t/x/y").unwrap();
    guest.write("t/a", "").unwrap();
    assert_eq!(guest.ask(Read, "/local/domain/10/t/x/y|").unwrap(), "a|b|");
    assert_eq!(guest.ask(Read, "t/x|").unwrap(), "");
    assert_eq!(guest.directory("t").unwrap(), ["x", "a"]);
    assert_eq!(guest.read_text("t/x/y"), Err(Error::BadValue("t/x/y".into())));
    assert_eq!(guest.read_as("domid"), Ok(Some(10)));
    assert_eq!(guest.read_text("name").unwrap().unwrap(), "vm10");
}

#[test]
fn removal_is_recursive_and_forgives_one_missing_level() {
    let (_, _, mut guest) = one_guest();
    guest.write("t/x/y", "v").unwrap();
    assert_eq!(guest.ask(Rm, "t/none|").unwrap(), "OK|");
    assert_eq!(guest.ask(Rm, "t/none/deeper|"), Err(Absent));
    guest.rm("t/x").unwrap();
    assert_eq!(guest.exists("t/x/y"), Ok(false));
    assert_eq!(guest.directory("t").unwrap(), NONE);
}

#[test]
fn malformed_requests_are_refused_and_the_connection_lives() {
    let (_, _, mut guest) = one_guest();
    for payload in ["", "|", "a", "a/|", "a//b|", "a.b|", "a:b|", "a|b|", "@releaseDomain|"] {
        assert_eq!(guest.ask(Read, payload), Err(Invalid), "{payload}");
    }
    for (kind, payload) in [(Watch, "a|t|1|"), (SetPerms, "a|"), (SetPerms, "a|x1|"), (Write, "a")]
    {
        assert_eq!(guest.ask(kind, payload), Err(Invalid), "{payload}");
    }
    assert_eq!(guest.ask(WatchEvent, "|"), Err(Unsupported));
    assert_eq!(guest.ask(GetDomainPath, "77|").unwrap(), "/local/domain/77|");
}

#[test]
fn a_request_may_arrive_byte_by_byte_and_its_reply_echoes_its_ids() {
    let (host, ..) = one_guest();
    let mut store = host.store();
    let header = Header { kind: 20, request: 7, transaction: 9 };
    for byte in (Message { header, payload: b"x\0".into() }).encode() {
        assert!(!store.serve_next(Duration::ZERO, honest));
        assert_eq!(offer(&mut store, 10, &[byte]), 1);
    }
    assert!(store.serve_next(Duration::ZERO, honest));
    let (mut framer, mut replies) = (Framer::default(), vec![]);
    let one_byte = |bytes: &[u8]| {
        replies.extend(framer.push(&bytes[..1]));
        Ok(1)
    };
    store.send(10, one_byte).unwrap();
    let header = Header { kind: 16, ..header };
    assert_eq!(replies, [Message { header, payload: b"ENOSYS\0".into() }]);
}

#[test]
fn a_long_directory_comes_in_parts() {
    let (_, _, mut guest) = one_guest();
    let names: Vec<_> = (0..900).map(|n| format!("child-{n:04}")).collect();
    names.iter().for_each(|name| guest.mkdir(&format!("big/{name}")).unwrap());
    assert_eq!(guest.ask(Directory, "big|"), Err(TooBig));
    assert_eq!(guest.directory("big").unwrap(), names);
    let past_the_end = guest.ask(DirectoryPart, "big|99999|").unwrap();
    assert!(past_the_end.strip_suffix("||").unwrap().parse::<u64>().is_ok());
    guest.mkdir("big/more").unwrap();
    assert_ne!(guest.ask(DirectoryPart, "big|99999|").unwrap(), past_the_end);
}

#[test]
fn a_watch_fires_once_after_its_ok_and_then_by_component() {
    let (_, mut toolstack, mut guest) = one_guest();
    guest.watch("w/k", "rel").unwrap();
    assert!(!guest.has_events(), "the event overtook the reply");
    guest.watch("/local/domain/10/w/k/c", "abs").unwrap();
    guest.watch("w/k/absent", "never").unwrap();
    assert_eq!(guest.events(), ["w/k rel", "/local/domain/10/w/k/c abs", "w/k/absent never"]);
    assert_eq!(guest.ask(Watch, "w/k|rel|"), Err(Exists));
    assert_eq!(guest.ask(Unwatch, "w/k|other|"), Err(Absent));

    toolstack.write("/local/domain/10/w/kk", "1").unwrap();
    assert_eq!(guest.events(), NONE);
    toolstack.write("/local/domain/10/w/k/c", "1").unwrap();
    toolstack.write("/local/domain/10/w/k/c", "1").unwrap();
    assert_eq!(guest.events(), ["/local/domain/10/w/k/c abs", "w/k/c rel"]);
    guest.mkdir("w/k").unwrap();
    assert_eq!(guest.events(), NONE);
    guest.rm("w").unwrap();
    assert_eq!(guest.events(), ["w/k rel", "/local/domain/10/w/k/c abs"]);

    guest.unwatch("w/k", "rel").unwrap();
    guest.write("w/k", "1").unwrap();
    assert_eq!(guest.events(), NONE);
}

#[test]
fn a_transaction_is_private_until_its_commit() {
    let (_, mut toolstack, mut guest) = one_guest();
    guest.write("x", "0").unwrap();
    toolstack.watch("/local/domain/10/x", "t").unwrap();
    toolstack.events();
    let id = guest.begin();
    guest.ask_in(id, Write, "x|1").unwrap();
    guest.ask_in(id, Write, "x|2").unwrap();
    assert_eq!(guest.ask_in(id, Read, "x|").unwrap(), "2");
    assert_eq!(guest.ask(Read, "x|").unwrap(), "0");
    assert_eq!(toolstack.ask_in(id, Read, "name|"), Err(Absent));
    assert_eq!(guest.ask_in(id, TransactionStart, "|"), Err(Busy));
    assert_eq!(toolstack.events(), NONE);
    guest.commit(id).unwrap();
    assert_eq!(toolstack.events(), ["/local/domain/10/x t"]);
    assert_eq!(guest.commit(id), Err(Absent));
}

#[test]
fn transactions_conflict_only_on_the_nodes_they_touch() {
    let (_, _, mut guest) = one_guest();
    guest.write("x/a", "0").unwrap();
    guest.write("x/b", "0").unwrap();
    for (kind, mine, theirs, outcome) in [
        (Write, "x/a|1", "x/b", Ok(())),
        (Read, "x/b|", "x/b", Err(Conflict)),
        (Read, "x/n|", "x/n", Err(Conflict)),
        (Write, "x/1|1", "x/2", Err(Conflict)),
    ] {
        let id = guest.begin();
        let _ = guest.ask_in(id, kind, mine);
        guest.write(theirs, "0").unwrap();
        assert_eq!(guest.commit(id), outcome, "{mine} against {theirs}");
    }
    assert_eq!(guest.exists("x/1"), Ok(false));
}

#[test]
fn the_client_repeats_a_conflicting_transaction_and_aborts_a_failing_one() {
    let (_, mut toolstack, mut guest) = one_guest();
    guest.write("n", "0").unwrap();
    let increment = guest.transaction(|guest| {
        let seen: u32 = guest.read_as("n")?.unwrap();
        if seen == 0 {
            toolstack.write("/local/domain/10/n", "5")?;
        }
        guest.write("n", (seen + 1).to_string())
    });
    increment.unwrap();
    let failing = guest.transaction(|guest| guest.write("n", "7").and_then(|()| guest.mkdir("/x")));
    assert_eq!(failing.unwrap_err().errno(), Some(Denied));
    assert_eq!(guest.read_as("n"), Ok(Some(6)));
}

#[test]
fn a_reset_forgets_the_connection_and_keeps_the_nodes() {
    let (host, _, mut guest) = one_guest();
    guest.write("kept", "1").unwrap();
    let id = guest.begin();
    guest.watch("kept", "t").unwrap();
    offer(&mut host.store(), 10, &request(Read, 0, b"half\0")[..18]);
    host.store().reset(10);
    guest.write("kept", "2").unwrap();
    assert_eq!(guest.events(), NONE);
    assert_eq!(guest.commit(id), Err(Absent));

    let id = guest.begin();
    guest.ask(ResetWatches, "|").unwrap();
    assert_eq!(guest.commit(id), Err(Absent));
}

#[test]
fn a_large_directory_is_listed_and_removed_whole_also_in_a_transaction() {
    let (_, _, mut guest) = one_guest();
    // '-' sorts before '/', so these children lie between another child and its own.
    let mut names: Vec<_> = (0..60).flat_map(|n| [format!("c{n}"), format!("c{n}-x")]).collect();
    names.iter().for_each(|name| guest.mkdir(&format!("big/{name}/deep/er")).unwrap());
    guest.mkdir("big-sibling").unwrap();
    names.sort();
    assert_eq!(guest.directory("big").unwrap(), names);

    let id = guest.begin();
    guest.ask_in(id, Rm, "big/c0|").unwrap();
    guest.ask_in(id, Mkdir, "big/d/below|").unwrap();
    let expected = format!("{}|d|", names[1..].join("|"));
    assert_eq!(guest.ask_in(id, Directory, "big|").unwrap(), expected);
    assert_eq!(guest.directory("big").unwrap(), names);
    guest.ask_in(id, Rm, "big|").unwrap();
    guest.commit(id).unwrap();
    for gone in ["big", "big/c7-x/deep/er", "big/d/below"] {
        assert_eq!(guest.exists(gone), Ok(false), "{gone}");
    }
    assert_eq!(guest.exists("big-sibling"), Ok(true));
}

#[test]
fn a_service_vm_reads_all_of_a_directorys_children_or_none() {
    let (host, _, mut guest) = one_guest();
    let mut backend = host.admit(2, xenstore_state::Role::Service, &[1]);
    let mut read = || backend.ask(ReadChildren, "/local/domain/10/d|");
    guest.mkdir("d").unwrap();
    assert_eq!(read(), Err(Denied));
    guest.ask(SetPerms, "d|n10|r2|").unwrap();
    guest.write("d/a", "1").unwrap();
    guest.write("d/b/below", "2").unwrap();
    assert_eq!(read().unwrap(), "a|1|b||");
    guest.ask(Write, "d/b|x|a|forged").unwrap();
    assert_eq!(read(), Err(Invalid));
    guest.ask(SetPerms, "d/a|n10|").unwrap();
    assert_eq!(read(), Err(Denied));
    assert_eq!(guest.ask(ReadChildren, "d|"), Err(Unsupported));
}
