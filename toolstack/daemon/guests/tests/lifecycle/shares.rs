//! Changes to a guest's size and schedule, when nothing interrupts them.

use xen_abi::sys;
use xoar_api::{Pin, SetSchedule, SetSize};
use xoar_guests::Error;

use crate::sim::Sim;
use crate::sim::world::TOOLSTACK;

fn memory(mib: u32) -> SetSize {
    SetSize { memory_mib: Some(mib), ..SetSize::default() }
}

fn reboot(sim: &Sim) {
    let run = sim.domain("web");
    sim.stop("web", sys::SHUTDOWN_reboot);
    sim.run_for(2);
    assert!(sim.domain("web") > run);
}

#[test]
fn what_was_set_outlasts_a_restart_of_the_toolstack_and_a_reboot() {
    let sim = Sim::new();
    sim.launch("web", "memory=64; vcpus=2").unwrap();
    sim.set_size("web", SetSize { vcpus: Some(1), ..memory(32) }).unwrap();
    sim.set_schedule("web", SetSchedule { weight: Some(9), cap: None }).unwrap();
    sim.pin("web", &Pin { vcpu: Some(1), hard: Some("2".into()), soft: None }).unwrap();
    let sim = sim.restart();
    reboot(&sim);

    let guest = sim.describe("web").unwrap();
    assert_eq!((guest.memory_mib, guest.vcpus), (32, 1));
    let schedule = sim.world().schedule(guest.domid, 1);
    assert_eq!((schedule.weight, schedule.cap, schedule.hard[0]), (9, 100, 0b100));
    let nodes = sim.world().nodes();
    let told = ["memory/static-max", "memory/target", "cpu/1/availability"]
        .map(|node| nodes[&format!("/local/domain/{}/{node}", guest.domid)].as_str());
    assert_eq!(told, ["65536", "32768", "offline"]);
    sim.set_size("web", SetSize { vcpus: Some(2), ..memory(64) }).unwrap();
    assert_eq!(sim.schedule("web").unwrap().enforced_cap, 0);
}

#[test]
fn a_higher_maxmem_can_be_used_after_a_reboot() {
    let sim = Sim::new();
    sim.launch("web", "").unwrap();
    let size = sim.set_size("web", SetSize { max_memory_mib: Some(16), ..SetSize::default() });
    assert!(size.unwrap().warnings[0].contains("after a reboot"));
    assert!(matches!(sim.set_size("web", memory(16)), Err(Error::CannotGrow { seen_mib: 8, .. })));
    reboot(&sim);
    assert_eq!(sim.set_size("web", memory(16)).unwrap().memory_mib, 16);
}

#[test]
fn a_change_that_xen_refuses_leaves_the_guest_as_it_was() {
    let sim = Sim::new();
    sim.launch("web", "maxmem=64; vcpus=2").unwrap();
    let before = (sim.config("web").unwrap(), sim.world().nodes());
    sim.world().free_pages = 0;
    assert!(matches!(sim.set_size("web", memory(9)), Err(Error::NoMemoryToGrow { .. })));
    let pin = Pin { vcpu: Some(1), hard: Some("7".into()), soft: None };
    assert!(matches!(sim.pin("web", &pin), Err(Error::NoSuchCpu(_))));
    sim.run_for(8);
    assert_eq!((sim.config("web").unwrap(), sim.world().nodes()), before);
}

#[test]
fn a_guest_that_cannot_be_told_is_resized_all_the_same() {
    let sim = Sim::new();
    let id = sim.launch("web", "").unwrap().domid;
    let mut store = sim.world().store.peer(TOOLSTACK);
    (0..).map_while(|n| store.write(&format!("/local/domain/{id}/{n}"), "").ok()).for_each(drop);
    let error = sim.set_size("web", memory(4)).unwrap_err().to_string();
    assert!(error.starts_with("the change is made, but"), "{error}");
    assert_eq!(
        (sim.describe("web").unwrap().memory_mib, sim.size("web").unwrap().memory_mib),
        (4, 4)
    );
}
