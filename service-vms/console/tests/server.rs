//! The Console's logic against the real client, with plain memory for the shared pages.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use console_protocol::{self as protocol, Client, Error, Transport};
use console_vm::{Link, MAX_ENDED, Machine, Server};
use nanos::Shared;
use proptest::prelude::*;
use xen_abi::{Class, DOMID_INVALID, DomId, Errno, Info, sys, text};

const HOST: DomId = 1;
const TENANT: DomId = 2;
/// What the program and the first mebibyte leave of the default 8 MiB.
const HEAP: usize = 6600 << 10;
const IN_CONS: usize = 3072;
const OUT_PROD: usize = 3084;

#[derive(Clone)]
struct Memory {
    port: u32,
    words: Rc<[AtomicU32]>,
}

impl Memory {
    fn new(port: u32, size: usize) -> Self {
        Self { port, words: (0..size / 4).map(|_| AtomicU32::new(0)).collect() }
    }
}

impl Link for Memory {
    fn port(&self) -> u32 {
        self.port
    }
    fn notify(&self) {}
    fn take_event(&self) -> bool {
        true
    }
    fn pages(&self) -> Shared<'_> {
        Shared::new(&self.words)
    }
}

#[derive(Default)]
struct World {
    vms: BTreeMap<DomId, (Info, Memory)>,
    channels: BTreeMap<DomId, Memory>,
    changed: BTreeSet<DomId>,
    /// A VM's port has the number of its domain.
    pending: BTreeSet<u32>,
    serial_line: String,
    serials: u64,
}

#[derive(Clone, Default)]
struct Host(Rc<RefCell<World>>);

impl Machine for Host {
    type Link = Memory;

    fn domains(&self) -> impl Iterator<Item = Result<Info, Errno>> {
        self.0.borrow().vms.values().map(|vm| Ok(vm.0)).collect::<Vec<_>>().into_iter()
    }
    fn take_changed(&self) -> impl Iterator<Item = DomId> {
        std::mem::take(&mut self.0.borrow_mut().changed).into_iter()
    }
    fn info(&self, domid: DomId) -> Option<Info> {
        self.0.borrow().vms.get(&domid).map(|vm| vm.0)
    }
    fn pending(&self) -> impl Iterator<Item = u32> {
        std::mem::take(&mut self.0.borrow_mut().pending).into_iter()
    }
    fn connect(&self, vm: &Info) -> Result<Memory, Errno> {
        Ok(self.ring(vm.domid))
    }
    fn offer(&self, toolstack: DomId, references: &[u32]) -> Result<Memory, Errno> {
        let pages = Memory::new(references[0] + 50_000, protocol::SIZE);
        self.0.borrow_mut().channels.insert(toolstack, pages.clone());
        Ok(pages)
    }
    fn write_serial(&self, text: &str) {
        self.0.borrow_mut().serial_line += text;
    }
    fn now_ms(&self) -> u64 {
        0
    }
}

impl Host {
    /// `managers` is a guest's owner, or the Toolstacks that a service VM is delegated to.
    fn add(&self, domid: DomId, name: &str, class: Class, managers: &[DomId]) -> u64 {
        let mut world = self.0.borrow_mut();
        world.serials += 1;
        let (serial, state) = (world.serials, sys::XOAR_STATE_sealed);
        let mut vm = Info { domid, serial, state, console_port: 2, ..Info::default() };
        vm.identity.name = text::field(name).unwrap();
        vm.identity.vm_class = class as u8;
        vm.identity.flags = if domid == HOST { sys::XOAR_FLAG_host } else { 0 };
        vm.identity.owner = if class == Class::Guest { managers[0] } else { DOMID_INVALID };
        vm.nr_delegates = managers.len() as u8;
        vm.delegates[..managers.len()].copy_from_slice(managers);
        world.vms.insert(domid, (vm, Memory::new(domid.into(), 4096)));
        world.changed.insert(domid);
        serial
    }

    fn ring(&self, domid: DomId) -> Memory {
        self.0.borrow().vms[&domid].1.clone()
    }

    fn destroy(&self, domid: DomId) -> Memory {
        self.0.borrow_mut().changed.insert(domid);
        self.0.borrow_mut().vms.remove(&domid).unwrap().1
    }

    fn print(&self, domid: DomId, text: &str) {
        let ring = self.ring(domid);
        for byte in text.bytes() {
            let produced = ring.pages().load(OUT_PROD).token();
            ring.pages().write(1024 + produced as usize % 2048, &[byte]);
            ring.pages().store(OUT_PROD, produced.wrapping_add(1));
        }
        self.0.borrow_mut().pending.insert(domid.into());
    }
}

type Console = Rc<RefCell<Server<Host>>>;

struct End(Memory, Console);

impl Transport for End {
    type Error = Infallible;

    fn load(&self, offset: usize) -> u32 {
        self.0.pages().load(offset).token()
    }
    fn store(&mut self, offset: usize, value: u32) {
        self.0.pages().store(offset, value);
    }
    fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.0.pages().read(offset, bytes).opaque();
    }
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0.pages().write(offset, bytes);
    }
    fn notify(&mut self) -> Result<(), Infallible> {
        self.1.borrow_mut().poll();
        Ok(())
    }
    fn wait(&mut self, _: Duration) -> Result<(), Infallible> {
        Ok(())
    }
}

fn boot() -> (Host, Console, [Client<End>; 2]) {
    boot_with(HEAP)
}

fn boot_with(heap: usize) -> (Host, Console, [Client<End>; 2]) {
    let host = Host::default();
    host.add(HOST, "toolstack", Class::Toolstack, &[]);
    host.add(TENANT, "tenant", Class::Toolstack, &[]);
    let server = Rc::new(RefCell::new(Server::start(host.clone(), heap).unwrap()));
    let end = |domid| End(host.0.borrow().channels[&domid].clone(), server.clone());
    let clients = [HOST, TENANT].map(|domid| Client::new(end(domid)));
    (host, server, clients)
}

fn read(client: &mut Client<End>, serial: u64) -> Result<(String, bool), Error<Infallible>> {
    let mut buffer = vec![0; 1 << 16];
    let output = client.read(serial, 0, &mut buffer)?;
    Ok((String::from_utf8_lossy(&buffer[..output.length]).into(), output.ended))
}

#[test]
fn a_dead_guest_is_drained_and_unmapped_and_its_output_kept() {
    let (host, server, [mut client, _]) = boot();
    let first = host.add(7, "brief", Class::Guest, &[HOST]);
    host.print(7, "hello ");
    client.attach(first).unwrap();
    host.print(7, "and goodbye");
    let ring = host.destroy(7);
    let second = host.add(7, "brief", Class::Guest, &[HOST]);
    server.borrow_mut().on_domains_changed();

    assert_eq!(Rc::strong_count(&ring.words), 1);
    assert_eq!(read(&mut client, first), Ok(("hello and goodbye".into(), true)));
    assert_eq!(read(&mut client, second), Ok((String::new(), false)));
    assert_eq!(client.find("brief"), Ok(second));
}

#[test]
fn a_toolstack_uses_only_the_consoles_that_are_its_own() {
    let (host, _, mut clients) = boot();
    let expected = [
        (1, [true, false]),
        (2, [true, true]),
        (host.add(3, "own-net", Class::NetBack, &[TENANT]), [true, true]),
        (host.add(4, "shared-disk", Class::BlkBack, &[TENANT, HOST]), [true, false]),
        (host.add(5, "hosts", Class::Guest, &[HOST]), [true, false]),
        (host.add(6, "tenants", Class::Guest, &[TENANT]), [false, true]),
    ];
    for (serial, allowed) in expected {
        for (client, allowed) in clients.iter_mut().zip(allowed) {
            let refusal = (!allowed).then_some(Error::Unknown);
            assert_eq!(read(client, serial).err(), refusal, "reading {serial}");
            assert_eq!(client.write(serial, b"x").err(), refusal, "writing {serial}");
        }
    }
    assert_eq!(clients[0].find("tenants"), Err(Error::Unknown));
}

#[test]
fn only_service_vms_reach_the_serial_line() {
    let (host, server, _) = boot();
    host.add(5, "guest", Class::Guest, &[HOST]);
    host.print(5, "a tenant's secret\n");
    host.print(HOST, "xoar: toolstack ready\r\n");
    server.borrow_mut().on_domains_changed();
    server.borrow_mut().poll();
    assert_eq!(host.0.borrow().serial_line, "(toolstack) xoar: toolstack ready\r\n");
}

#[test]
fn output_that_wraps_the_ring_is_whole_and_wakes_its_reader() {
    let (host, server, [mut client, other]) = boot();
    let guest = host.add(5, "guest", Class::Guest, &[HOST]);
    let text = "0123456789".repeat(150);
    for round in 0..5 {
        assert_eq!(read(&mut client, guest), Ok((text.repeat(round), false)));
        let before = client.activity();
        host.print(5, &text);
        server.borrow_mut().poll();
        assert_ne!(client.activity(), before);
    }
    assert_eq!(other.activity(), 0);
}

#[test]
fn a_vm_that_starts_its_ring_afresh_is_followed() {
    let (host, _, [mut client, _]) = boot();
    let guest = host.add(5, "guest", Class::Guest, &[HOST]);
    host.print(5, "first ");
    client.attach(guest).unwrap();
    host.ring(5).pages().store(OUT_PROD, 0);
    client.attach(guest).unwrap();
    host.print(5, "again");
    assert_eq!(read(&mut client, guest), Ok(("first again".into(), false)));
}

#[test]
fn input_that_a_guest_does_not_read_is_handed_back() {
    let (host, _, [mut client, _]) = boot();
    let guest = host.add(5, "deaf", Class::Guest, &[HOST]);
    assert_eq!(client.write(guest, &[b'a'; 1000]), Ok(1000));
    host.ring(5).pages().store(IN_CONS, 2);
    assert_eq!(client.write(guest, &[b'b'; 1000]), Ok(26));
    assert_eq!(client.write(guest, b"c"), Ok(0));
    assert_eq!(host.ring(5).pages().read(0, &mut [0; 3]).opaque(), b"bba");
}

#[test]
fn a_toolstacks_dead_guests_push_out_only_its_own() {
    let (host, server, mut clients) = boot();
    let mut live_and_die = |owner: DomId| {
        let serial = host.add(5, "guest", Class::Guest, &[owner]);
        clients[usize::from(owner - HOST)].attach(serial).unwrap();
        host.destroy(5);
        server.borrow_mut().on_domains_changed();
        serial
    };
    let hosts = live_and_die(HOST);
    let tenants: Vec<u64> = (0..=MAX_ENDED).map(|_| live_and_die(TENANT)).collect();
    assert_eq!(clients[0].attach(hosts), Ok(()));
    assert_eq!(clients[1].attach(tenants[0]), Err(Error::Unknown));
    assert_eq!(clients[1].attach(tenants[1]), Ok(()));
}

#[test]
fn the_number_of_consoles_follows_from_the_memory_and_a_further_vm_waits_for_room() {
    for (heap, limit) in [(HEAP, 515), (HEAP + (8 << 20), 1155)] {
        let (host, server, [mut client, _]) = boot_with(heap);
        // The two Toolstacks have a console each.
        let guests =
            (10..).take(limit - 1).map(|domid| host.add(domid, "g", Class::Guest, &[HOST]));
        let [.., last, further] = Vec::from_iter(guests)[..] else { unreachable!() };
        assert_eq!([client.attach(last), client.attach(further)], [Ok(()), Err(Error::Unknown)]);
        host.destroy(10);
        server.borrow_mut().on_domains_changed();
        assert_eq!(client.attach(further), Ok(()));
    }
}

#[test]
fn a_guest_is_found_by_its_present_name() {
    let (host, server, [mut client, _]) = boot();
    let guest = host.add(5, "before", Class::Guest, &[HOST]);
    assert_eq!(client.find("before"), Ok(guest));
    let mut world = host.0.borrow_mut();
    world.vms.get_mut(&5).unwrap().0.identity.name = text::field("after").unwrap();
    world.changed.insert(5);
    drop(world);
    server.borrow_mut().on_domains_changed();
    assert_eq!([client.find("before"), client.find("after")], [Err(Error::Unknown), Ok(guest)]);
}

#[test]
fn a_guests_console_costs_the_same_beside_any_number_of_others() {
    instruction_counter::assert_flat(|others| {
        let (host, server, [mut client, _]) = boot_with(usize::from(others) * (14 << 10));
        for domid in 10..10 + others {
            host.add(domid, &format!("guest-{domid}"), Class::Guest, &[HOST]);
            // Three chunks each use the budget up, so the newcomer's must be taken from another.
            for _ in 0..5 {
                host.ring(domid).pages().store(OUT_PROD, 2048);
                host.ring(domid).pages().store(OUT_PROD - 4, 0);
                host.0.borrow_mut().pending.insert(domid.into());
                server.borrow_mut().on_domains_changed();
                server.borrow_mut().poll();
            }
        }
        let serial = host.add(5, "guest", Class::Guest, &[HOST]);
        move || {
            client.attach(serial).unwrap();
            host.print(5, "hi");
            server.borrow_mut().poll();
            assert_eq!(client.find("guest"), Ok(serial));
            host.destroy(5);
            server.borrow_mut().on_domains_changed();
            assert_eq!(
                client.read(serial, 0, &mut [0; 8]).map(|it| (it.length, it.ended)),
                Ok((2, true))
            );
        }
    });
}

proptest! {
    #[test]
    fn corrupt_indices_and_requests_harm_nobody_else(
        indices in prop::array::uniform4(prop_oneof![0..4096u32, any::<u32>(), u32::MAX - 9..]),
        operation in 0..5u32,
        length in prop_oneof![0..2048u32, 0..20_000u32, any::<u32>()],
        position in prop_oneof![0..4096u64, any::<u64>()],
    ) {
        let (host, server, [mut client, _]) = boot();
        let good = host.add(5, "good", Class::Guest, &[HOST]);
        let serial = host.add(6, "bad", Class::Guest, &[TENANT]);
        host.print(5, "unharmed");
        host.ring(6).pages().write(IN_CONS, zerocopy::IntoBytes::as_bytes(&indices));
        let channel = host.0.borrow().channels[&TENANT].clone();
        let request = protocol::Request { operation, length, serial, position };
        channel.pages().write(protocol::REQUEST, zerocopy::IntoBytes::as_bytes(&request));
        channel.pages().store(protocol::ASKED, 9);
        server.borrow_mut().poll();

        prop_assert_eq!(channel.pages().load(protocol::ANSWERED).token(), 9);
        prop_assert_eq!(read(&mut client, good), Ok(("unharmed".into(), false)));
    }
}

#[test]
fn a_typed_line_reaches_the_hosts_toolstack_whole_or_not_at_all() {
    let (host, server, _) = boot();
    let typed = |domid| host.ring(domid).pages().load(IN_CONS + 4).token();
    server.borrow_mut().on_serial_input(b"list\rhalf");
    assert_eq!((typed(HOST), typed(TENANT)), (5, 0));
    for _ in 0..10 {
        server.borrow_mut().on_serial_input(&[&[b'x'; 200][..], b"\r"].concat());
    }
    assert_eq!(typed(HOST), 5 + 6 * 161);
    assert!(host.0.borrow().serial_line.contains("takes no commands now"));
}
