//! The handshake against the real XenStore-State and XenStore-Logic, with a driver that only keeps
//! count. A rollback drops the bus and the driver, and keeps the store and the recovery box.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use backend::{Bus, Cache, DeviceId, Driver, Nodes, Start};
use linux_agent::SharedPages;
use xenstore_client::{Kind, Permission};
use xenstore_harness::{HEAP, Host, Peer};
use xenstore_state::Role;

const BACKEND: u16 = 1;
const TOOLSTACK: u16 = 2;

/// Each open device's volume, which no other may have, and its ring once it is connected.
#[derive(Default)]
struct Disks(BTreeMap<u16, (String, Option<(u32, Start)>)>);

impl Driver for Disks {
    const KIND: &str = "vbd";
    type Spec = String;
    type Link = u32;

    fn spec(&self, _: DeviceId, backend: &mut Nodes) -> Result<String> {
        backend.required("params")
    }

    fn link(&self, frontend: &mut Nodes) -> Result<u32> {
        frontend.required("ring-ref")
    }

    fn open(&mut self, id: DeviceId, volume: &String) -> Result<Vec<(&'static str, String)>> {
        ensure!(self.0.values().all(|(other, _)| other != volume), "in use");
        assert!(self.0.insert(id.domid, (volume.clone(), None)).is_none());
        Ok(vec![("sectors", "8".into())])
    }

    fn connect(&mut self, id: DeviceId, ring: &u32, start: Start) -> Result<()> {
        assert!(self.0.get_mut(&id.domid).unwrap().1.replace((*ring, start)).is_none());
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        self.0.get_mut(&id.domid).unwrap().1.take().unwrap();
    }

    fn close(&mut self, id: DeviceId) {
        assert!(self.0.remove(&id.domid).unwrap().1.is_none());
    }
}

struct World {
    host: Host,
    toolstack: Peer,
    store: Peer,
    recovery_box: Arc<SharedPages>,
    disks: Disks,
    bus: Bus<Disks>,
}

fn backend(guest: u16) -> String {
    format!("/local/domain/{BACKEND}/backend/vbd/{guest}/7")
}

fn frontend(guest: u16) -> String {
    format!("/local/domain/{guest}/device/vbd/7")
}

impl World {
    fn new() -> Self {
        Self::with(HEAP, Cache::PAGES)
    }

    /// That many guests from 10 on, each with a connected device.
    fn crowded(guests: u16) -> Self {
        let mut world = Self::with(256 << 20, usize::from(guests).div_ceil(12));
        (10..10 + guests).for_each(|guest| world.connect(guest, &guest.to_string()));
        world
    }

    fn with(heap: usize, box_pages: usize) -> Self {
        let host = Host::new(heap);
        let store = host.admit(BACKEND, Role::Service, &[TOOLSTACK]);
        let toolstack = host.admit(TOOLSTACK, Role::Toolstack { host: true }, &[]);
        let recovery_box = Arc::new(SharedPages::private(box_pages).unwrap());
        let mut disks = Disks::default();
        let bus = Bus::start(Cache::within(recovery_box.clone()), &mut disks);
        Self { host, toolstack, store, recovery_box, disks, bus }
    }

    fn roll_back(&mut self) {
        self.store.request(Kind::ResetWatches, b"\0").unwrap();
        while self.store.poll_event().unwrap().is_some() {}
        (self.store, self.disks) = (self.host.peer(BACKEND), Disks::default());
        self.bus = Bus::start(Cache::within(self.recovery_box.clone()), &mut self.disks);
    }

    fn empty_box(&self) {
        self.recovery_box.write(0, &vec![0; self.recovery_box.size()]);
    }

    /// How many requests XenStore has served.
    fn requests(&mut self) -> u64 {
        self.toolstack.read_as("/tool/xenstored/requests").unwrap().unwrap()
    }

    /// Takes one step, and says whether there was one to take.
    fn step(&mut self) -> bool {
        while let Some(event) = self.store.poll_event().unwrap() {
            self.bus.notice(&event);
        }
        let busy = self.bus.is_busy();
        self.bus.step(&mut self.store, &mut self.disks).unwrap();
        busy
    }

    fn settle(&mut self) {
        assert!((0..10_000).any(|_| !self.step()), "the bus never comes to rest");
    }

    fn plug(&mut self, guest: u16, volume: &str) {
        self.host.guest(guest, TOOLSTACK);
        self.toolstack.mkdir(&frontend(guest)).unwrap();
        let rights = [Permission::owner(guest), Permission::read(BACKEND)];
        self.toolstack.set_permissions(&frontend(guest), &rights).unwrap();
        self.write(&frontend(guest), &[("state", "1")]);
        self.write(&backend(guest), &[("params", volume), ("online", "1"), ("state", "1")]);
    }

    fn connect(&mut self, guest: u16, volume: &str) {
        self.plug(guest, volume);
        self.settle();
        self.write(&frontend(guest), &[("ring-ref", "9"), ("state", "4")]);
        self.settle();
    }

    fn write(&mut self, directory: &str, nodes: &[(&str, &str)]) {
        for (name, value) in nodes {
            self.toolstack.write(&format!("{directory}/{name}"), value).unwrap();
        }
    }

    fn node(&mut self, guest: u16, name: &str) -> String {
        self.toolstack.read_text(&format!("{}/{name}", backend(guest))).unwrap().unwrap_or_default()
    }

    fn ring(&self, guest: u16) -> Option<(u32, Start)> {
        self.disks.0.get(&guest)?.1
    }
}

/// What is written to a directory, and the backend's state and ring that must follow.
type Change<'a> = (String, &'a [(&'a str, &'a str)], &'a str, Option<u32>);

/// Plays `changes`, which end the device, once for each step at which a rollback can come.
fn play(changes: &[Change]) {
    for (rolled_back, steps) in (0..changes.len()).flat_map(|n| (0..8).map(move |s| (n, s))) {
        for keep_box in [true, false] {
            let mut world = World::new();
            world.plug(5, "a");
            for (number, (directory, nodes, state, ring)) in changes.iter().enumerate() {
                assert_eq!(world.disks.0.len(), usize::from(number > 0));
                world.write(directory, nodes);
                if number == rolled_back {
                    (0..steps).for_each(|_| _ = world.step());
                    if !keep_box {
                        world.empty_box();
                    }
                    world.roll_back();
                }
                world.settle();
                let found = (world.node(5, "state"), world.ring(5).map(|(ring, _)| ring));
                assert_eq!(found, (state.to_string(), *ring), "change {number}, {steps} steps");
            }
            assert!(world.disks.0.is_empty());
            assert_eq!([world.node(5, "sectors"), world.node(5, "error")], ["8", ""]);
        }
    }
}

#[test]
fn a_device_lives_its_whole_life_with_a_rollback_at_any_step() {
    play(&[
        (frontend(5), &[], "2", None),
        (frontend(5), &[("ring-ref", "9"), ("state", "3")], "4", Some(9)),
        (frontend(5), &[("state", "5")], "5", Some(9)),
        (frontend(5), &[("state", "6")], "6", None),
        (frontend(5), &[("state", "1")], "2", None),
        (frontend(5), &[("ring-ref", "10"), ("state", "4")], "4", Some(10)),
        (backend(5), &[("online", "0"), ("state", "5")], "5", Some(10)),
        (frontend(5), &[("state", "6")], "6", None),
    ]);
}

/// As `FrontendClose` and `FrontendPrepare` in Windows' xenvbd and xenvif do.
#[test]
fn a_frontend_may_close_before_it_first_connects() {
    play(&[
        (frontend(5), &[], "2", None),
        (frontend(5), &[("state", "5")], "5", None),
        (frontend(5), &[("state", "6")], "6", None),
        (frontend(5), &[("state", "1")], "2", None),
        (frontend(5), &[("ring-ref", "9"), ("state", "3")], "4", Some(9)),
        (backend(5), &[("online", "0"), ("state", "5")], "5", Some(9)),
        (frontend(5), &[("state", "6")], "6", None),
    ]);
}

/// The firmware or an earlier kernel has left its `ring-ref`, and that grant has another use.
#[test]
fn a_ring_from_an_earlier_connection_is_not_taken_up_again() {
    play(&[
        (frontend(5), &[], "2", None),
        (frontend(5), &[("ring-ref", "9"), ("state", "4")], "4", Some(9)),
        (frontend(5), &[("state", "1")], "2", None),
        (frontend(5), &[("state", "5")], "5", None),
        (frontend(5), &[("state", "1")], "2", None),
        (frontend(5), &[("state", "6")], "6", None),
        (frontend(5), &[("state", "1")], "2", None),
        (frontend(5), &[("state", "5")], "5", None),
        (backend(5), &[("online", "0")], "6", None),
    ]);
}

#[test]
fn a_frontend_that_has_taken_its_ring_back_while_closing_connects_again() {
    let mut world = World::new();
    world.connect(5, "a");
    world.write(&frontend(5), &[("state", "5")]);
    world.settle();
    world.toolstack.rm(&format!("{}/ring-ref", frontend(5))).unwrap();
    world.roll_back();
    for (theirs, ours) in [("5", "5"), ("6", "6"), ("1", "2")] {
        world.write(&frontend(5), &[("state", theirs)]);
        world.settle();
        assert_eq!([world.node(5, "state"), world.node(5, "error")], [ours, ""]);
    }
}

#[test]
fn the_recovery_box_connects_a_device_before_xenstore_is_read() {
    let mut world = World::new();
    world.connect(5, "a");
    assert_eq!(world.ring(5), Some((9, Start::Fresh)));
    world.roll_back();
    assert_eq!(world.ring(5), Some((9, Start::Live)));
}

#[test]
fn a_damaged_or_outdated_recovery_box_gives_way_to_xenstore() {
    let mut world = World::new();
    world.connect(5, "a");
    world.connect(6, "b");
    world.recovery_box.write(0, &[0x5a; 4096]);
    world.roll_back();
    assert!(world.disks.0.is_empty());
    world.settle();
    assert_eq!([world.ring(5), world.ring(6)], [Some((9, Start::Live)); 2]);

    world.write(&backend(5), &[("params", "c")]);
    world.host.store().remove(6);
    world.roll_back();
    world.settle();
    assert_eq!(Vec::from_iter(world.disks.0), [(5, ("c".into(), Some((9, Start::Live))))]);
}

#[test]
fn a_new_device_cannot_take_what_an_old_one_held_before_the_rollback() {
    let mut world = World::new();
    // The newcomer comes first in XenStore's listing.
    world.plug(5, "b");
    world.connect(6, "a");
    world.write(&backend(5), &[("params", "a"), ("state", "1")]);
    world.empty_box();
    for _ in 0..2 {
        world.roll_back();
        world.settle();
        assert_eq!([world.node(5, "state"), world.node(5, "error")], ["6", "in use"]);
        assert!(world.ring(6).is_some());
    }
}

#[test]
fn a_dead_or_removed_frontend_is_let_go_and_leaves_nothing_behind() {
    let mut world = World::new();
    world.connect(5, "a");
    world.host.store().remove(5);
    // Its successor arrives before the backend has looked.
    world.connect(6, "a");
    assert_eq!(Vec::from_iter(world.disks.0.keys()), [&6]);
    world.toolstack.rm(&backend(6)).unwrap();
    world.settle();
    assert!(world.disks.0.is_empty());
    assert!(!world.toolstack.exists(&backend(6)).unwrap());
    world.write(&frontend(6), &[("state", "6")]);
    assert!(!world.step(), "the frontend is still watched");
}

#[test]
fn a_frontend_that_writes_nonsense_loses_only_its_own_device() {
    let mut world = World::new();
    world.connect(5, "a");
    world.connect(6, "b");
    world.plug(7, "c");
    world.write(&frontend(6), &[("state", "\u{1b}[2J")]);
    world.write(&frontend(7), &[("ring-ref", "-1"), ("state", "3")]);
    world.settle();
    assert_eq!([5, 6, 7].map(|guest| world.node(guest, "state")), ["4", "6", "6"]);
    assert!(world.node(7, "error").contains("ring-ref"));
}

#[test]
fn a_frontend_with_odd_nodes_beside_its_own_connects() {
    for value in ["\0".into(), "\u{1b}".into(), "x".repeat(4000)] {
        let mut world = World::new();
        world.plug(5, "a");
        world.write(
            &frontend(5),
            &[("x", &value), ("y", &value), ("ring-ref", "9"), ("state", "4")],
        );
        world.settle();
        assert_eq!(world.ring(5), Some((9, Start::Fresh)));
    }
}

#[test]
fn a_restart_takes_up_a_thousand_devices_at_once_and_checks_each_in_four_requests() {
    let mut world = World::crowded(1000);
    let before = world.requests();
    world.roll_back();
    assert!((10..1010).all(|guest| world.ring(guest) == Some((9, Start::Live))));
    world.settle();
    assert!(world.requests() - before < 4 * 1000 + 10);

    // The bus still hears of each frontend.
    world.write(&frontend(777), &[("state", "6")]);
    world.settle();
    assert_eq!((world.ring(777), world.node(777, "state")), (None, "6".into()));
}

#[test]
fn the_devices_of_a_page_that_overflows_come_back_from_xenstore() {
    let mut world = World::new();
    world.connect(5, &"a".repeat(2100));
    world.connect(6, "b");
    world.roll_back();
    assert_eq!([world.ring(5), world.ring(6)], [None, Some((9, Start::Live))]);
    world.settle();
    assert_eq!(world.ring(5), Some((9, Start::Live)));
}

/// Closing a device finds it, rewrites its part of the recovery box, and queues its visit.
#[test]
fn a_device_ends_at_the_same_cost_beside_any_number_of_others() {
    instruction_counter::assert_flat(|others| {
        let mut world = World::crowded(others);
        let gone =
            xenstore_client::Event { path: "backend/vbd/20".into(), token: "backends".into() };
        let reason = anyhow::anyhow!("broken");
        move || {
            world.bus.notice(&gone);
            world.bus.fail(&mut world.disks, DeviceId { domid: 20, number: 7 }, &reason);
            assert_eq!(world.ring(20), None);
        }
    });
}
