//! Stops the Toolstack at each of its calls to the host, and starts a new one on what was saved.
//! The host must then be just as it was before the operation, or just as the operation leaves it.
//! The same must hold if a single call fails and the Toolstack goes on.

use std::collections::BTreeMap;

use xen_abi::sys;
use xoar_api::{CreateGuest, GuestAction, Pin, SetSchedule, SetSize};
use xoar_guests::Result;
use xoar_guests::domain::state;

use crate::sim::port::Fault;
use crate::sim::world::BLKBACK;
use crate::sim::{Sim, spec};

const DEVICES: &str = "disk=['root,raw,xvda,rw']; vif=['bridge=xenbr0,mac=00:16:3e:00:00:01']";
const PVH: &str = "type='pvh'; kernel='tiny'; memory=8";
const HVM: &str = "type='hvm'; memory=64";
const GROWABLE: &str = "type='pvh'; kernel='tiny'; memory=8; maxmem=16; maxvcpus=2; cpus='1'";
/// It has a seed and UEFI variables.
const CLOUD: &str = "type='hvm'; memory=128; bios='ovmf'; user_data='#secret'";
const UUID: &str = "uuid='3f0c8d52-71aa-4c07-9b1e-000000000007'";
/// In this time the monitor repeats a failed step, and a destroyed domain goes.
const SECONDS: u32 = 8;

/// All that could be lost or leaked, with names in place of domain ids.
#[derive(Debug, PartialEq)]
struct Snapshot {
    /// Each domain's name, state, memory and schedule, and the services that it is linked to.
    domains: Vec<String>,
    /// The state of each device's two ends, the sizes that guests are told, and the nodes of the records.
    nodes: Vec<String>,
    /// The guest as the Toolstack knows it, and the volumes that it has reserved.
    known: (Option<String>, [Vec<String>; 2]),
    stored: String,
    seeds: usize,
    /// The drives that have a CD.
    cds: Vec<String>,
    free_pages: u64,
}

fn snapshot(sim: &Sim) -> Snapshot {
    let known = (sim.config("web").ok(), ["root", "data"].map(|it| sim.users_of(BLKBACK, it)));
    let (seeds, world) = (sim.seeds().len(), sim.world());
    let cds = world.cds.iter().filter(|(_, has)| **has).map(|(drive, _)| drive.clone()).collect();
    let mut names = BTreeMap::new();
    for info in world.domains.values() {
        names.extend(
            [info.domid.into(), info.serial].map(|number| (number.to_string(), info.name())),
        );
    }
    let name = |word: &str| names.get(word).copied().unwrap_or(word).to_owned();
    let mut domains = Vec::from_iter(world.guests().map(|info| {
        let mut links = Vec::from_iter(info.links().iter().map(|id| name(&id.to_string())));
        links.sort();
        let schedules = [0, 1].map(|vcpu| world.schedule(info.domid, vcpu));
        let schedules = schedules.map(|it| (it.weight, it.cap, it.hard[0], it.soft[0]));
        let pages = info.identity.memory_pages;
        format!("{} {:?} {pages} {schedules:?} {links:?}", info.name(), state(info))
    }));
    let mut nodes = Vec::from_iter(world.nodes().into_iter().filter_map(|(path, value)| {
        let path = Vec::from_iter(path.split('/').map(name)).join("/");
        let is_record = path.contains("toolstack/guests/");
        if is_record {
            Some(path)
        } else {
            ["/state", "/target", "/availability", "/vcpus", "/manifest", "/gate"]
                .iter()
                .any(|end| path.ends_with(end))
                .then(|| format!("{path}={value}"))
        }
    }));
    domains.sort();
    nodes.sort();
    let (stored, free_pages) = (format!("{:?}", world.stored), world.free_pages);
    Snapshot { domains, nodes, known, stored, seeds, cds, free_pages }
}

fn create(sim: &Sim, kind: &str, paused: bool) -> Result<()> {
    let config = format!("name='web'; {UUID}; {DEVICES}; {kind}");
    sim.create(&CreateGuest { config, paused, ..CreateGuest::default() }).map(drop)
}

/// A host whose guest `web` runs, and is stored too.
fn running(kind: &str) -> Sim {
    let sim = Sim::new();
    create(&sim, kind, false).unwrap();
    let slots = sim.get("web").unwrap().devices.iter().map(|device| device.slot()).collect();
    sim.world().stored.insert("web".into(), slots);
    sim.run_for(1);
    sim
}

/// Interrupts `operation` at each call, in both ways. Where `is_excused` says so, the host may be
/// in a third state. Even then, destroying the guest must leave nothing.
fn interrupt(
    setup: impl Fn() -> Sim,
    operation: impl Fn(&Sim) -> Result<()>,
    is_excused: impl Fn(Fault, &Sim) -> bool,
) {
    let empty = Vec::from_iter(Sim::new().world().nodes().into_keys());
    let sim = setup();
    let before = snapshot(&sim);
    sim.take_cost();
    operation(&sim).unwrap();
    let calls = sim.take_cost().calls;
    sim.run_for(SECONDS);
    let after = snapshot(&sim);

    let mut outcomes = [0; 2];
    for fault in (0..=calls).flat_map(|call| [Fault::StopAt(call), Fault::FailAt(call)]) {
        let mut sim = setup();
        sim.inject(Some(fault));
        let has_succeeded = operation(&sim).is_ok();
        sim.inject(None);
        if let Fault::StopAt(call) = fault {
            // The next Toolstack is stopped too, at some point of its recovery.
            sim = sim.restart();
            sim.inject(Some(Fault::StopAt(call % 40)));
            sim.run_for(2);
            sim = sim.restart();
        }
        sim.run_for(SECONDS);
        let found = snapshot(&sim);
        if !is_excused(fault, &sim) {
            let expected = if has_succeeded || found != before { &after } else { &before };
            assert_eq!(found, *expected, "{fault:?} of {calls}");
        }
        outcomes[usize::from(found == after)] += 1;

        let _ = sim.destroy("web");
        let left = Vec::from_iter(sim.world().nodes().into_keys());
        assert_eq!((left, sim.world().guests().count()), (empty.clone(), 0), "{fault:?}");
        assert_eq!(sim.seeds(), [""; 0], "{fault:?}");
        sim.launch("web", DEVICES).unwrap_or_else(|error| panic!("{fault:?}: {error}"));
    }
    assert!(calls > 5 && outcomes[1] > 0 && (outcomes[0] > 0 || before == after), "{outcomes:?}");
}

fn never(_: Fault, _: &Sim) -> bool {
    false
}

#[test]
fn a_create_that_is_interrupted_at_any_step_is_completed_or_undone() {
    for (kind, paused) in [(PVH, false), (PVH, true), (CLOUD, false), (GROWABLE, false)] {
        interrupt(Sim::new, |sim| create(sim, kind, paused), never);
    }
}

#[test]
fn a_destroy_that_is_interrupted_at_any_step_is_completed_or_not_begun() {
    for kind in [PVH, CLOUD] {
        interrupt(|| running(kind), |sim| sim.destroy("web"), never);
    }
}

#[test]
fn a_reboot_that_is_interrupted_at_any_step_leaves_one_new_run_with_the_same_devices() {
    for kind in [PVH, CLOUD] {
        let first = running(kind).domain("web").unwrap().serial;
        let reboot = |sim: &Sim| {
            sim.stop("web", sys::SHUTDOWN_reboot);
            sim.run_for(2);
            Ok(())
        };
        // A restart that meets an error is given up, and its exit says why.
        let has_said_why = |fault, sim: &Sim| {
            let (exit, run) = (sim.exit(first).unwrap(), sim.domain("web").map(|it| it.serial));
            assert_eq!(exit.restarted_as, run, "{fault:?}");
            matches!(fault, Fault::FailAt(_)) && exit.restart_error.is_some()
        };
        interrupt(|| running(kind), reboot, has_said_why);
    }
}

#[test]
fn an_attach_that_is_interrupted_at_any_step_is_completed_or_undone() {
    let (disk, vif) = (spec("data,raw,xvdb,rw"), spec("bridge=spare,mac=00:16:3e:00:00:02"));
    interrupt(|| running(PVH), |sim| sim.attach_disk("web", &disk).map(drop), never);
    interrupt(|| running(PVH), |sim| sim.attach_vif("web", &vif).map(drop), never);
}

#[test]
fn a_detach_that_is_interrupted_at_any_step_is_completed_or_not_begun() {
    // If the guest has closed a disk and the next call fails, the disk stays until it is asked
    // for again.
    let can_be_repeated = |fault, sim: &Sim| {
        let is_closed = |disk: &xoar_api::Disk| disk.connection.frontend_state == 6;
        matches!(fault, Fault::FailAt(_))
            && sim.disks("web").unwrap().iter().any(is_closed)
            && sim.detach_disk("web", "xvda", false).is_ok()
    };
    interrupt(|| running(PVH), |sim| sim.detach_disk("web", "xvda", false), can_be_repeated);
    interrupt(|| running(PVH), |sim| sim.detach_vif("web", "0"), never);
}

#[test]
fn a_change_of_size_or_schedule_that_is_interrupted_at_any_step_is_completed_or_not_begun() {
    let grow = SetSize { memory_mib: Some(80), vcpus: Some(2), max_memory_mib: None };
    for kind in [PVH, HVM] {
        let kind = format!("{kind}; maxmem=96; maxvcpus=2");
        interrupt(|| running(&kind), |sim| sim.set_size("web", grow).map(drop), never);
    }
    let pair = || running(&format!("{PVH}; vcpus=2"));
    let shrink = SetSize { memory_mib: Some(4), vcpus: Some(1), max_memory_mib: None };
    interrupt(pair, |sim| sim.set_size("web", shrink).map(drop), never);
    let schedule = SetSchedule { weight: Some(9), cap: Some(150) };
    interrupt(pair, |sim| sim.set_schedule("web", schedule).map(drop), never);
    let pin = Pin { vcpu: None, hard: Some("1-2".into()), soft: Some("2".into()) };
    interrupt(pair, |sim| sim.pin("web", &pin), never);
}

#[test]
fn a_change_of_cd_that_is_interrupted_at_any_step_is_completed_or_undone() {
    let empty = || running(&format!("{HVM}; disk+=[',,hdc,cdrom']"));
    let insert = |sim: &Sim| sim.change_cd("web", "hdc", Some("data"));
    let full = || Some(empty()).inspect(|sim| insert(sim).unwrap()).unwrap();
    interrupt(empty, insert, never);
    interrupt(full, |sim| sim.change_cd("web", "xvdc", None), never);
}

#[test]
fn a_guest_that_is_destroyed_just_after_an_interrupted_reboot_stays_gone() {
    for call in 0.. {
        let sim = running(PVH);
        sim.act("web", GuestAction::Reboot).unwrap();
        sim.inject(Some(Fault::StopAt(call)));
        sim.run_for(2);
        let has_finished = sim.take_cost().calls <= call;
        let sim = sim.restart();
        sim.destroy("web").unwrap();
        sim.run_for(SECONDS);
        assert_eq!(sim.list().unwrap(), [], "{call}");
        if has_finished {
            return assert!(call > 50);
        }
    }
}

#[test]
fn rules_change_wholly_or_not_at_all_and_leave_no_stray_gate() {
    let confined = format!("{PVH}; vif=['mac=00:16:3e:00:00:01,manifest=job']");
    let allow =
        |sim: &Sim| sim.change_rules("web", &crate::manifests::allow("tcp:a.test:1")).map(drop);
    interrupt(|| running(&confined), allow, |_, _| false);
}

#[test]
fn a_guest_starts_with_its_private_application_or_not_at_all() {
    let config = format!("{PVH}; {}", crate::private::KEYS);
    interrupt(crate::private::with_secret, |sim| create(sim, &config, false), |_, _| false);
}
