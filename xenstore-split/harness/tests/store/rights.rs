//! Who may do what, on a host with two tenants.

use crate::NONE;
use xenstore_client::{Errno::*, Kind::*, Permission};
use xenstore_harness::{HEAP, Host, Peer, Raw};
use xenstore_state::Role;

/// Toolstack `a` (1, the host's) has guest 10 and `b` (2) has guest 20. Backend 3 is delegated to
/// both, and backend 4 to `b` alone. Each guest has a device in backend 3.
fn tenants() -> (Host, Peer, Peer) {
    let host = Host::new(HEAP);
    let mut a = host.admit(1, Role::Toolstack { host: true }, &[]);
    let mut b = host.admit(2, Role::Toolstack { host: false }, &[]);
    host.admit(3, Role::Service, &[1, 2]).write("status/ready", "0").unwrap();
    host.admit(4, Role::Service, &[2]).write("status/ready", "0").unwrap();
    for (toolstack, owner, guest) in [(&mut a, 1, 10), (&mut b, 2, 20)] {
        host.guest(guest, owner).write("secret", "s").unwrap();
        let device = format!("/local/domain/3/backend/vif/{guest}/0");
        let plug = toolstack.transaction(|store| {
            store.mkdir(&device)?;
            store.set_permissions(&device, &[Permission::owner(3), Permission::read(guest)])?;
            store.write(&format!("{device}/state"), "1")
        });
        plug.unwrap();
    }
    (host, a, b)
}

#[test]
fn a_toolstack_cannot_tell_another_tenants_trees_from_absent_ones() {
    let (host, mut a, mut b) = tenants();
    for path in ["20", "20/secret", "2", "3/backend/vif/20/0/state", "4", "99", "3/backend/vif/99"]
    {
        let path = format!("/local/domain/{path}|");
        for kind in [Read, Directory, GetPerms, Rm] {
            assert_eq!(a.ask(kind, &path), Err(Absent), "{kind:?} {path}");
        }
        for (kind, rest) in [(Write, "x"), (Mkdir, ""), (SetPerms, "b1|")] {
            assert_eq!(a.ask(kind, &format!("{path}{rest}")), Err(Denied), "{kind:?} {path}");
        }
    }
    assert_eq!(a.ask(Mkdir, "/local/domain/4/backend/vif/10|"), Err(Denied));
    assert_eq!(b.ask(Read, "/local/domain/20/secret|").unwrap(), "s");
    assert_eq!(host.peer(3).ask(Read, "backend/vif/20/0/state|").unwrap(), "1");
}

#[test]
fn listings_and_watches_show_a_toolstack_only_its_own() {
    let (host, mut a, _) = tenants();
    assert_eq!(a.directory("/local/domain").unwrap(), ["1", "3", "10"]);
    assert_eq!(a.directory("/local/domain/3").unwrap(), ["status", "backend"]);
    assert_eq!(a.directory("/local/domain/3/backend/vif").unwrap(), ["10"]);
    for path in ["/", "@introduceDomain", "@releaseDomain"] {
        a.watch(path, "t").unwrap();
    }
    a.events();
    host.guest(21, 2).write("x", "1").unwrap();
    host.peer(3).write("backend/vif/20/0/state", "4").unwrap();
    host.store().shut_down(20);
    host.store().remove(20);
    assert_eq!(a.events(), NONE);

    host.guest(11, 1);
    assert_eq!(a.events(), ["/local/domain/11 t", "@introduceDomain t"]);
    host.store().shut_down(11);
    host.store().remove(11);
    assert_eq!(a.events(), ["@releaseDomain t", "/local/domain/11 t", "@releaseDomain t"]);
}

#[test]
fn a_toolstack_reads_a_backends_status_and_changes_only_its_devices() {
    let (_, mut a, mut b) = tenants();
    assert_eq!(b.read_as("/local/domain/3/status/ready"), Ok(Some(0)));
    assert_eq!(b.ask(Write, "/local/domain/3/status/ready|1"), Err(Denied));
    assert_eq!(b.ask(Read, "/local/domain/3/name|"), Err(Denied));
    assert_eq!(b.ask(Rm, "/local/domain/3/backend/vif|"), Err(Denied));
    assert_eq!(b.ask(SetPerms, "/local/domain/3/backend/vif|b2|"), Err(Denied));
    assert_eq!(b.ask(Write, "/local/domain/3/backend/vif/020|"), Err(Denied));
    b.write("/local/domain/3/backend/volumes/2/request", "list").unwrap();
    assert_eq!(a.read_as("/local/domain/4/status/ready"), Ok(Some(0)), "the host's Toolstack");
    assert!(a.read_as::<u64>("/tool/xenstored/requests").unwrap().unwrap() > 0);
    assert_eq!(b.read_as::<u64>("/tool/xenstored/requests").unwrap_err().errno(), Some(Denied));
}

#[test]
fn a_guest_has_its_home_and_what_lists_give_it() {
    let (host, ..) = tenants();
    let (mut guest, mut other) = (host.peer(10), host.peer(20));
    assert_eq!(guest.ask(Read, "/local/domain/3/backend/vif/10/0/state|").unwrap(), "1");
    for (kind, payload) in [
        (Write, "/local/domain/3/backend/vif/10/0/state|4"),
        (Read, "/local/domain/3/backend/vif/20/0/state|"),
        (Read, "/local/domain/20/secret|"),
        (Read, "/local/domain/20/none|"),
        (Directory, "/local/domain|"),
        (Write, "name|other"),
        (Rm, "/local/domain/10|"),
        (SetPerms, "@releaseDomain|n10|"),
        (Introduce, "10|0|0|"),
        (IsDomainIntroduced, "20|"),
    ] {
        assert_eq!(guest.ask(kind, payload), Err(Denied), "{kind:?} {payload}");
    }
    assert_eq!(guest.ask(SetPerms, "secret|n20|"), Err(OwnerFixed));
    guest.ask(SetPerms, "secret|n10|b20|").unwrap();
    other.write("/local/domain/10/secret/mine", "1").unwrap();
    assert_eq!(other.ask(GetPerms, "/local/domain/10/secret/mine|").unwrap(), "n20|b20|");
}

#[test]
fn nobody_has_dom0s_requests() {
    let (_, mut a, _) = tenants();
    for (kind, payload) in
        [(Control, "check|"), (Release, "10|"), (Resume, "10|"), (SetTarget, "1|20|")]
    {
        assert_eq!(a.ask(kind, payload), Err(Denied), "{kind:?}");
    }
    a.introduce(10).unwrap();
    assert_eq!(a.ask(Introduce, "20|0|0|"), Err(Absent));
    assert_eq!(a.ask(IsDomainIntroduced, "10|").unwrap(), "T|");
    assert_eq!(a.ask(IsDomainIntroduced, "20|").unwrap(), "F|");
}

#[test]
fn a_toolstack_cannot_spend_the_quota_of_a_shared_backend() {
    let (host, mut a, mut b) = tenants();
    a.mkdir("mine").unwrap();
    assert_eq!(a.ask(SetPerms, "mine|n3|"), Err(OwnerFixed));
    assert_eq!(a.ask(SetPerms, "mine|n20|"), Err(OwnerFixed));
    a.until_refused(0, Mkdir, "/local/domain/3/backend/vif/10/#|");
    a.until_refused(0, Mkdir, "/local/domain/3/backend/kind#/1|");
    assert!(host.log().iter().all(|line| !line.contains("vm3")));
    b.mkdir("/local/domain/3/backend/vif/20/1").unwrap();
    host.peer(3).write("status/more", "1").unwrap();
}

#[test]
fn a_refused_read_does_not_make_a_transaction_conflict() {
    let (host, ..) = tenants();
    let mut guest = host.peer(10);
    let id = guest.begin();
    assert_eq!(guest.ask_in(id, Read, "/local/domain/20/secret|"), Err(Denied));
    host.peer(20).write("secret", "new").unwrap();
    assert_eq!(guest.commit(id), Ok(()));
}

#[test]
fn a_domain_takes_its_nodes_along_and_leaves_its_id_no_rights() {
    let (host, ..) = tenants();
    let (mut backend, mut stays) = (host.peer(3), host.peer(20));
    stays.ask(SetPerms, "secret|n20|b10|").unwrap();
    host.peer(10).write("/local/domain/20/secret/left", "1").unwrap();
    let id = stays.begin();
    stays.ask_in(id, Write, "late|1").unwrap();
    stays.ask_in(id, SetPerms, "late|n20|b10|").unwrap();
    backend.watch("backend", "t").unwrap();
    backend.events();

    host.store().remove(10);
    assert_eq!(backend.events(), ["backend/vif/10 t"]);
    assert_eq!(backend.directory("backend/vif").unwrap(), ["20"]);
    assert_eq!(stays.directory("secret").unwrap(), NONE);
    let mut heir = host.guest(10, 1);
    assert_eq!(stays.commit(id), Err(Conflict));
    assert_eq!(heir.exists("secret"), Ok(false));
    assert_eq!(heir.ask(Read, "/local/domain/20/secret|"), Err(Denied));
}

#[test]
fn a_cleared_home_keeps_only_the_devices_of_its_toolstacks() {
    let (host, mut a, _) = tenants();
    let (mut backend, own) = (host.peer(3), "/local/domain/3/backend/vif/1/0/state");
    a.write(own, "4").unwrap();
    for path in
        ["/local/domain/3", "name", "loot/deep", "backend", "backend/vif", "backend/vif/77/0"]
    {
        backend.write(path, "secret").unwrap();
    }
    backend.set_permissions("backend", &[Permission::owner(3), Permission::read(20)]).unwrap();

    host.store().clear_home(3);
    let mut children = backend.directory("/local/domain/3").unwrap();
    children.sort();
    assert_eq!(children, ["backend", "domid", "name"]);
    assert_eq!(backend.directory("backend/vif").unwrap(), ["1"]);
    for (path, value) in
        [("/local/domain/3", ""), ("backend", ""), ("backend/vif", ""), ("name", "vm3"), (own, "4")]
    {
        assert_eq!(backend.read_text(path).unwrap().as_deref(), Some(value), "{path}");
    }
    assert_eq!(host.peer(20).ask(Read, "/local/domain/3/backend|"), Err(Denied));
}

#[test]
fn a_rolled_back_toolstack_loses_its_own_devices_and_not_those_of_its_guests() {
    let (host, mut a, _) = tenants();
    let [own, guests] = [1, 10].map(|id| format!("/local/domain/3/backend/vif/{id}/0/state"));
    a.write(&own, "4").unwrap();
    [1, 10].into_iter().for_each(|id| host.store().unplug(id));
    assert_eq!([own, guests].map(|path| a.exists(&path).unwrap()), [false, true]);
}
