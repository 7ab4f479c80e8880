//! Each limit stops the client that reaches it, is logged once, and leaves the others alone.

use crate::one_guest;
use std::time::Duration;
use xenstore_client::{Errno::*, Kind::*};
use xenstore_harness::{Host, Raw, domain, honest, offer, request};
use xenstore_state::{Full, RingFault, Role};
use xenstore_wire::Header;

fn over(quota: &str) -> [String; 1] {
    [format!("vm10 (domain 10): refused, over its quota \"{quota}\"")]
}

#[test]
fn each_quota_is_exact_and_logged_once() {
    let big = format!("v#|{}", "x".repeat(2048));
    for (kind, payload, allowed, errno, quota) in [
        (Mkdir, "n#|", 997, Quota, "nodes"),
        (Write, &big, 226, Quota, "memory"),
        (Write, &format!("{big}x"), 0, Quota, "value size"),
        (SetPerms, "/local/domain/10|n10|r1|r2|r3|r4|r5|", 0, Quota, "permissions"),
        (Watch, "w#|t|", 128, TooBig, "watches"),
        (TransactionStart, "|", 10, Quota, "transactions"),
    ] {
        let (host, _, mut guest) = one_guest();
        assert_eq!(guest.until_refused(0, kind, payload), (allowed, errno), "{quota}");
        assert_eq!(guest.ask(kind, &payload.replace('#', "more")), Err(errno));
        assert_eq!(host.log(), over(quota));
        host.guest(11, 1).write("fine", "1").unwrap();
    }
}

#[test]
fn refusals_are_counted_by_domain_and_quota_for_the_owner_alone() {
    let (host, mut toolstack, mut guest) = one_guest();
    guest.until_refused(0, Watch, "w#|t|");
    assert_eq!(guest.ask(Watch, "more|t|"), Err(TooBig));
    assert_eq!(toolstack.ask(Read, "/tool/xenstored/refusals|").unwrap(), "10 2 watches\n");
    assert_eq!(guest.ask(Read, "/tool/xenstored/refusals|"), Err(Denied));
    let mut other = host.admit(3, Role::Toolstack { host: false }, &[]);
    assert_eq!(other.ask(Read, "/tool/xenstored/refusals|").unwrap(), "");
}

#[test]
fn what_is_given_back_can_be_used_again() {
    let (_, _, mut guest) = one_guest();
    let fill = format!("d/#|{}", "x".repeat(100 * 20));
    let first = guest.until_refused(0, Write, &fill);
    guest.rm("d").unwrap();
    guest.until_refused(0, Watch, "w#|t|");
    let id = guest.begin();
    guest.until_refused(id, Write, &fill);
    guest.ask(ResetWatches, "|").unwrap();
    assert_eq!(guest.until_refused(0, Write, &fill), first);
}

#[test]
fn a_refused_write_leaves_no_parents_and_spoils_its_transaction() {
    let (host, _, mut guest) = one_guest();
    let id = guest.begin();
    assert_eq!(guest.ask_in(id, Write, &format!("v|{}", "x".repeat(3000))), Err(Quota));
    assert_eq!(guest.commit(id), Err(NoMemory));
    host.log();

    let id = guest.begin();
    assert_eq!(guest.until_refused(id, Rm, "n#|"), (1023, Quota));
    assert_eq!(host.log(), over("transaction nodes"));
    assert_eq!(guest.commit(id), Err(NoMemory));

    guest.until_refused(0, Mkdir, "n#|");
    guest.rm("n0").unwrap();
    assert_eq!(guest.ask(Write, "a/b|1"), Err(Quota));
    assert_eq!(guest.exists("a"), Ok(false));
}

#[test]
fn a_toolstack_can_still_tell_a_full_guest_to_shut_down() {
    let (_, mut toolstack, mut guest) = one_guest();
    guest.until_refused(0, Write, &format!("v#|{}", "x".repeat(2000)));
    guest.until_refused(0, Mkdir, "n#|");
    toolstack.write("/local/domain/10/control/shutdown", "poweroff").unwrap();
    guest.write("control/shutdown", "").unwrap();
}

#[test]
fn guests_that_drain_the_pool_leave_every_other_its_reservation() {
    let (host, mut toolstack, _) = one_guest();
    let fill = format!("v#|{}", "x".repeat(2048));
    let taken: Vec<_> =
        (11..20).map(|id| host.guest(id, 1).until_refused(0, Write, &fill).0).collect();
    assert_eq!((taken[0], taken[8]), (226, 16));
    assert_eq!(host.peer(10).until_refused(0, Write, &fill).0, 16);

    let guest = |id| domain(id, Role::Guest { owner: 1 }, &[]);
    let first_refused = (20..).find(|&id| host.store().admit(guest(id)) == Err(Full)).unwrap();
    assert_eq!(toolstack.introduce(first_refused).unwrap_err().errno(), Some(NoMemory));
    host.store().remove(11);
    host.store().admit(guest(first_refused)).unwrap();
    assert_eq!(host.peer(first_refused).until_refused(0, Write, &fill).0, 226);
}

#[test]
fn the_default_host_has_room_for_250_guests_and_the_dense_one_for_1000() {
    for (mib, guests) in [(27, 250), (104, 1000)] {
        // The program and the first mebibyte take the rest.
        let host = Host::new((mib << 20) - (1750 << 10));
        let mut toolstack = host.admit(1, Role::Toolstack { host: true }, &[]);
        let mut backend = host.admit(2, Role::Service, &[1]);
        // These are the other backend, the NIC VM and a Mover.
        for id in 3..6 {
            host.admit(id, Role::Service, &[1]);
        }
        let mut guests = Vec::from_iter((10..10 + guests).map(|id| (id, host.guest(id, 1))));
        // What service VMs keep for each guest needs nothing from the pool.
        let fill = format!("v#|{}", "x".repeat(2048));
        let mut taken = guests.iter_mut().map(|(_, guest)| guest.until_refused(0, Write, &fill).0);
        assert!(taken.any(|count| count < 20));
        for (id, _) in guests {
            toolstack.write(&format!("guests/{id}"), [b'x'; 2500]).unwrap();
            backend
                .watch(&format!("/local/domain/{id}/device/vif/0/state"), "0123456789abcdef")
                .unwrap();
        }
    }
}

#[test]
fn clients_take_turns_however_much_one_sends() {
    let (host, ..) = one_guest();
    host.guest(11, 1);
    let (mut store, mut served) = (host.store(), vec![]);
    let read = request(Read, 0, b"name\0");
    for _ in 0..6 {
        for id in [1, 10, 11] {
            offer(&mut store, id, &read);
        }
        store.serve_next(Duration::ZERO, |job| {
            served.push(job.client);
            honest(job)
        });
    }
    assert_eq!(served, [1, 10, 11, 1, 10, 11]);
}

#[test]
fn a_guest_waits_after_a_costly_request() {
    let (host, ..) = one_guest();
    let mut store = host.store();
    for (path, waits) in [("a".into(), false), ("b/".repeat(999) + "b", true)] {
        offer(&mut store, 10, &request(Mkdir, 0, format!("{path}\0").as_bytes()));
        assert!(store.serve_next(Duration::ZERO, honest));
        offer(&mut store, 10, &request(Read, 0, b"name\0"));
        assert_eq!(store.serve_next(Duration::ZERO, honest), !waits);
    }
}

#[test]
fn a_client_that_reads_no_replies_is_not_read_either() {
    let (host, mut toolstack, _) = one_guest();
    let read = request(Read, 0, b"name\0");
    let taken = (0..1000).take_while(|_| {
        let mut store = host.store();
        offer(&mut store, 10, &read) > 0 && store.serve_next(Duration::ZERO, honest)
    });
    assert_eq!(taken.count(), 41);
    assert_eq!(host.log(), over("unread replies"));
    toolstack.write("fine", "1").unwrap();
    host.store().send(10, |bytes| Ok(bytes.len())).unwrap();
    host.peer(10).write("again", "1").unwrap();
}

#[test]
fn one_guests_flood_of_events_does_not_hide_anothers_event() {
    let (host, mut toolstack, mut guest) = one_guest();
    let mut other = host.guest(11, 1);
    toolstack.watch("/local/domain/10", "noisy").unwrap();
    toolstack.watch("/local/domain/11/state", "quiet").unwrap();
    toolstack.events();
    guest.until_refused(0, Mkdir, "n#|");
    other.write("state", "4").unwrap();
    let events = toolstack.events();
    assert!(events.len() < 997);
    assert!(
        events.ends_with(&["/local/domain/10 noisy".into(), "/local/domain/11/state quiet".into()])
    );
}

#[test]
fn an_oversized_request_is_a_fault_of_the_ring() {
    let (host, ..) = one_guest();
    let received = host.store().receive(10, |buffer| {
        buffer.copy_from_slice(&Header::default().encode(4097));
        Ok(tainted::Tainted::new(buffer))
    });
    assert_eq!(received, Err(RingFault::Oversized));
}
