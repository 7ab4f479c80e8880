//! What each operation does when nothing interrupts it.

use xen_abi::sys;
use xoar_api::{Attach, CreateGuest, DomainState, ErrorKind, ExitReason, Fault, GuestAction};
use xoar_guests::Error;

use crate::sim::world::{NETBACK, SPARE, TAKEN_MAC, TOOLSTACK, World};
use crate::sim::{Sim, spec};

#[test]
fn a_guest_that_keeps_crashing_waits_longer_each_time_also_across_a_restart() {
    let mut sim = Sim::new();
    sim.launch("looper", "on_crash='restart'").unwrap();
    let mut waits = Vec::new();
    for _ in 0..4 {
        let run = sim.domain("looper");
        sim.stop("looper", sys::SHUTDOWN_crash);
        sim.settle();
        sim = sim.restart();
        waits.extend((0..100).find(|_| {
            sim.run_for(1);
            sim.domain("looper") != run
        }));
        assert_eq!(sim.previous_run("looper").ok(), run.map(|run| run.serial));
    }
    assert_eq!(waits, [0, 5, 10, 20]);

    sim.stop("looper", sys::SHUTDOWN_crash);
    sim.run_for(3);
    assert_eq!(sim.describe("looper").unwrap().state, DomainState::Crashed);
    sim.destroy("looper").unwrap();
    sim.run_for(60);
    assert_eq!(sim.list().unwrap(), []);
}

#[test]
fn a_guest_that_loses_its_qemu_vm_has_crashed_and_is_preserved_on_request() {
    let sim = Sim::new();
    let config = "name='pc'; type='hvm'; memory=64; on_crash='preserve'".into();
    let run = sim.create(&CreateGuest { config, ..Default::default() }).unwrap().guest.serial;
    sim.destroy("qemu/pc").unwrap();
    sim.run_for(2);
    assert_eq!(sim.exit(run).unwrap().reason, ExitReason::Crash);
    assert_eq!(sim.describe("pc").unwrap().state, DomainState::Paused);
    sim.destroy("pc").unwrap();
    assert_eq!(sim.world().events, ["guest_started pc", "guest_ended pc"]);
}

#[test]
fn one_unpause_undoes_any_number_of_pauses_and_a_paused_guest_cannot_be_asked() {
    let sim = Sim::new();
    sim.launch("sleeper", "").unwrap();
    (0..3).for_each(|_| sim.act("sleeper", GuestAction::Pause).unwrap());
    assert!(matches!(sim.act("sleeper", GuestAction::Shutdown), Err(Error::Paused(_))));
    assert!(matches!(sim.attach_vif("sleeper", &spec("")), Err(Error::PausedAtAttach(_))));
    sim.act("sleeper", GuestAction::Unpause).unwrap();
    assert_eq!(sim.describe("sleeper").unwrap().state, DomainState::Running);
}

#[test]
fn a_seventeenth_vif_is_not_attached() {
    let sim = Sim::new();
    sim.launch("full", &format!("vif={:?}", [""; 16])).unwrap();
    let before = sim.world().nodes();
    let error = sim.attach_vif("full", &spec("bridge=spare")).unwrap_err();
    assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains("at most 16"));
    assert_eq!(sim.world().nodes(), before);
    assert_eq!(sim.world().domains[&SPARE].linked_guests, 0);
}

#[test]
fn a_create_that_is_refused_makes_no_domain_and_reserves_nothing() {
    let sim = Sim::new();
    let first =
        sim.launch("first", "disk=['one,raw,xvda,rw']; vif=['constraint_group=red']").unwrap();
    for (settings, kind, words) in [
        ("name='first'", ErrorKind::Conflict, "`first` exists"),
        ("disk=['two,raw,xvda,rw', 'one,raw,xvdb,ro']", ErrorKind::Conflict, "in use by first"),
        ("vif=['bridge=br9']", ErrorKind::NotFound, "there are: common, spare, xenbr0"),
        ("vif=['bridge=xenbr0']", ErrorKind::Constraint, "netback serves constraint group `red`"),
        ("memory=65536", ErrorKind::Exhausted, "asks for 65536 MiB"),
        ("memory='2G'", ErrorKind::Invalid, "line 1: "),
    ] {
        let error = xoar_api::Error::from(sim.launch("doomed", settings).unwrap_err());
        assert!(error.kind == kind && error.to_string().contains(words), "{settings}: {error}");
    }
    assert_eq!(sim.launch("next", "disk=['two,raw,xvda,rw']").unwrap().serial, first.serial + 1);
}

#[test]
fn a_device_that_its_backend_refuses_or_ignores_is_undone() {
    let sim = Sim::new();
    let error = sim.launch("doomed", &format!("vif=['', 'mac={TAKEN_MAC}']")).unwrap_err();
    assert_eq!(error.to_string(), "vif 1: its backend refuses it: the address is taken");
    assert_eq!(sim.list().unwrap(), []);

    sim.launch("web", "").unwrap();
    sim.world().held.insert(SPARE);
    let error = sim.attach_vif("web", &Attach { timeout_ms: Some(1000), ..spec("bridge=spare") });
    assert!(error.unwrap_err().to_string().starts_with("vif 0: it did not connect in 1 s"));
    assert_eq!(sim.vifs("web").unwrap(), []);
    assert_eq!(sim.world().domains[&SPARE].linked_guests, 0);
}

#[test]
fn each_group_gets_its_own_backend_and_one_that_is_taken_meanwhile_is_passed_over() {
    let backends = |sim: &Sim, name| {
        Vec::from_iter(sim.vifs(name).unwrap().iter().map(|it| it.connection.backend_domid))
    };
    let sim = Sim::new();
    let vifs = ["red", "blue", "red"].map(|it| format!("bridge=common,constraint_group={it}"));
    sim.launch("mixed", &format!("vif={vifs:?}")).unwrap();
    assert_eq!(backends(&sim, "mixed"), [NETBACK, SPARE, NETBACK]);
    sim.destroy("mixed").unwrap();

    sim.world().taken.insert(NETBACK);
    sim.launch("late", "vif=['bridge=common']").unwrap();
    sim.attach_vif("late", &spec("bridge=common")).unwrap();
    assert_eq!(backends(&sim, "late"), [SPARE, SPARE]);
    assert_eq!(
        sim.launch("later", "vif=['bridge=xenbr0']").unwrap_err().kind(),
        ErrorKind::Constraint
    );
}

#[test]
fn a_renamed_guest_keeps_its_volume_and_its_new_name_after_a_reboot() {
    let sim = Sim::new();
    sim.launch("larva", "disk=['own,raw,xvda,rw']").unwrap();
    sim.launch("other", "").unwrap();
    assert!(matches!(sim.rename("larva", "other"), Err(Error::NameTaken(_))));
    sim.rename("larva", "moth").unwrap();
    sim.act("moth", GuestAction::Reboot).unwrap();
    sim.run_for(3);
    assert_eq!(
        Vec::from_iter(sim.list().unwrap().into_iter().map(|it| it.name)),
        ["other", "moth"]
    );
    let error = sim.launch("larva", "disk=['own,raw,xvda,ro']").unwrap_err();
    assert!(error.to_string().contains("in use by moth"), "{error}");
}

#[test]
fn a_toolstacks_limits_count_each_guest_once_also_in_a_reboot_and_after_a_restart() {
    let mut world = World::new(16 << 20);
    world.domains.get_mut(&TOOLSTACK).unwrap().identity.max_guests = 2;
    let sim = Sim::with(world, |work| work());
    let run = ["a", "b"].map(|name| sim.launch(name, "").unwrap().serial)[0];
    let sim = sim.restart();
    sim.stop("a", sys::SHUTDOWN_reboot);
    sim.run_for(2);
    assert!(sim.exit(run).unwrap().restarted_as.is_some());
    assert!(matches!(sim.launch("c", ""), Err(Error::GuestLimit { limit: 2, .. })));
    sim.destroy("b").unwrap();
    sim.launch("c", "").unwrap();
}

#[test]
fn a_full_store_names_the_setting_that_gives_it_room() {
    let sim = Sim::with(World::new(4 << 20), |work| work());
    let error = (0..).find_map(|number| sim.launch(&format!("g{number}"), "").err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("raise `memory` in the host's xenstore-state.cfg"));
}

#[test]
fn a_full_quota_refuses_a_create_and_lets_guests_end() {
    let sim = Sim::new();
    let runs = ["a", "b"].map(|name| sim.launch(name, "").unwrap().serial);
    let mut own = sim.world().store.peer(TOOLSTACK);
    (0..).find(|number| own.write(&format!("fill/{number}"), [0; 2000]).is_err());
    (0..).find(|length| own.write("fill/0", vec![0; 2000 + length]).is_err());
    (0..).find(|length| own.write("fill/1", vec![0; 2000 + length]).is_err());
    assert!(matches!(sim.launch("c", ""), Err(Error::RecordsFull)));
    sim.destroy("a").unwrap();
    sim.stop("b", sys::SHUTDOWN_poweroff);
    sim.run_for(2);
    assert_eq!(
        runs.map(|run| sim.exit(run).unwrap().reason),
        [ExitReason::Destroyed, ExitReason::Poweroff]
    );
    assert_eq!(sim.list().unwrap(), []);
}

#[test]
fn a_guest_that_boots_from_its_own_disk_can_be_renamed() {
    let sim = Sim::new();
    sim.launch("larva", "kernel=''; bootloader='pygrub'; disk=['own,raw,xvda,rw']").unwrap();
    sim.rename("larva", "moth").unwrap();
    assert_eq!(sim.list().unwrap()[0].name, "moth");
}
