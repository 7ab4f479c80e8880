//! A kernel that tries what its rights should forbid, and logs what Xen let through.
//!
//! Its command line is a script: commands that end in `;`, each a word and `NAME=DOMID` pairs.
//! Its module lists Xen's operations. It trusts the test that wrote both, and panics on a slip.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod attempt;
mod intrude;
mod mover;
mod script;

use alloc::string::String;
use core::time::Duration;

use attempt::{Operation, Outcome};
use nanos::abi::{Class, DOMID_SELF, Identity, Seal, sys, text};
use nanos::event::Port;
use nanos::{Boot, DomId, Shared, XEN, grant, log, ring, time};
use nanos_heap as _;
use script::{Domains, until};

nanos::entry!(run);

fn run(boot: Boot) {
    if let Some((toolstack, class)) = probe_mover::own_place() {
        return probe_mover::serve(toolstack, |own| mover::report(own, class)).expect("a channel");
    }
    if ring::Client::console().is_ok() {
        log::use_console_ring();
    }
    let script = boot.command_line.rsplit_once(';').expect("a script").0;
    for command in script.split(';') {
        let mut words = command.split_whitespace();
        let verb = words.next().expect("a command");
        let pairs = words.filter_map(|pair| pair.split_once('='));
        let domains = Domains(pairs.map(|(name, id)| (name, id.parse().expect("an id"))).collect());
        match verb {
            "await-hold" => await_hold(),
            "await-held" => {
                until(|| XEN.info(domains.get("vm")).ok().filter(|vm| vm.is(sys::XOAR_STATE_held)));
            }
            "link" => until(|| XEN.link(domains.get("client"), domains.get("service"), 0, "").ok()),
            "link-red" => {
                let linked = XEN.link(domains.get("client"), domains.get("service"), 0, "red");
                log!("another group: {:?}", linked.err());
            }
            "link-private" => link_private(&domains),
            "create" => create(&boot, Class::Guest, domains.get("guest"), domains.get("owner")),
            "create-private" => {
                create(&boot, Class::Private, domains.get("vm"), domains.get("owner"))
            }
            "seal" => {
                let seal = Seal { domid: domains.get("guest"), ..Default::default() };
                XEN.seal(seal).expect("sealing");
            }
            "sweep" => sweep(&boot, &domains, |name| name != "domctl.destroydomain"),
            "destroy" => sweep(&boot, &domains, |name| name == "domctl.destroydomain"),
            "intrude" => intrude::run(&domains),
            "emulate" => emulate(&boot, &domains),
            "offer" => offer(domains.get("peer")),
            "take" => log!("take: map {:?}", take().err()),
            "chatter" => chatter(),
            "ask" => log!("physinfo: {:?}", XEN.physinfo().err()),
            _ => panic!("unknown command {verb}"),
        }
    }
    log!("probe done");
    loop {
        time::sleep(Duration::from_secs(3600));
    }
}

/// Waits to be held or paused. Some classes have no ring, so this is the test's only signal.
fn await_hold() {
    let before = attempt::time_paused();
    log!("probe waits");
    until(|| (attempt::time_paused() != before).then_some(()));
    log!("probe started");
}

/// Logs numbered lines, each longer than the 127 bytes that Xen takes from a guest at once.
fn chatter() {
    for number in 0..300 {
        log!("{number:x>150}");
        time::sleep(Duration::from_micros(500));
    }
}

/// As a Toolstack: gives a private application its guest, and then tries for more.
fn link_private(domains: &Domains) {
    let [vm, own, third, backend] = ["vm", "own", "third", "backend"].map(|it| domains.get(it));
    let link = |client, service| XEN.link(client, service, 0, "").err();
    log!("private: itself {:?}, a backend {:?}", link(DOMID_SELF, vm), link(vm, backend));
    log!("private: its guest {:?}, a third {:?}", link(own, vm), link(third, vm));
    log!("private: unlink {:?}", XEN.unlink(own, vm).err());
}

/// As a Builder: makes a domain with one page, and writes to it.
fn create(boot: &Boot, class: Class, domid: DomId, owner: DomId) {
    let identity = Identity {
        name: text::field(&alloc::format!("made-{domid}")).expect("a short name"),
        memory_pages: 256,
        owner,
        vm_class: class as u8,
        ..Default::default()
    };
    let sid = boot
        .option(&alloc::format!("{class}_sid"))
        .and_then(|sid| sid.parse().ok())
        .expect("a Builder's rights");
    let platform = domain_builder::Platform::Pvh;
    let machine = domain_builder::Machine {
        domid,
        sid,
        identity,
        uuid: [0; 16],
        vcpus: 1,
        platform,
        devices: false,
    };
    domain_builder::create(&XEN, &machine).expect("creating a guest");
    assert_eq!(XEN.populate(domid, &mut [0], 0), Ok(1));
    XEN.copy_in(domid, 0, b"written").expect("writing before the seal");
}

/// Tries each operation on each domain, and logs those on which Xen did not refuse it.
fn sweep(boot: &Boot, domains: &Domains, wanted: impl Fn(&str) -> bool) {
    let mut tried = 0;
    for operation in operations(boot).filter(|operation| wanted(operation.name)) {
        let mut passed = String::new();
        let others = domains.0.iter().filter(|(_, domid)| *domid != attempt::own_id());
        for &(name, domid) in [("self", DOMID_SELF)].iter().chain(others) {
            let outcome @ Outcome { result, has_target } = operation.attempt(domid);
            if outcome.passes() {
                passed += &alloc::format!(" {}={result:?}", if has_target { name } else { "xen" });
            }
            if !has_target {
                break;
            }
        }
        if !passed.is_empty() {
            log!("passed {}{passed}", operation.name);
        }
        tried += 1;
    }
    log!("tried {tried}");
}

/// As a QemuVM: says that QEMU runs, and tries to map each domain's memory.
fn emulate(boot: &Boot, domains: &Domains) {
    let state = alloc::format!("device-model/{}/state", domains.get("own"));
    let mut store = nanos_store::open().expect("a ring");
    store.write(&state, "running").expect("writing in its own home");
    let mut all = operations(boot);
    let map = all.find(|it| it.name == "memory_op.add_to_physmap_batch").expect("a foreign map");
    for (name, domid) in &domains.0 {
        log!("map {name}: {:?}", map.attempt(*domid).result);
    }
}

fn operations(boot: &Boot) -> impl Iterator<Item = Operation> {
    // A private application has them as its one file.
    let list =
        private_protocol::Bundle::decode(boot.module).map_or(boot.module, |it| it.files[0].1);
    core::str::from_utf8(list).expect("a list of operations").lines().map(Operation::parse)
}

/// Maps what the guest with the next id has granted this one.
fn take() -> nanos::Result<grant::Mapping> {
    grant::Mapping::new(attempt::own_id() + 1, [grant::FIRST_REFERENCE])
}

/// Does its half of sharing a page and a channel with another guest.
fn offer(peer: DomId) {
    let page = Shared::allocate(1).expect("a page");
    grant::give(page, peer, grant::FIRST_REFERENCE).expect("a guest writes its own grant table");
    log!("offer: channel {:?}", Port::offer(peer).err());
    // The same call works where the policy allows it.
    log!("offer: loopback {:?}", Port::offer(sys::XEN_DOMID_SELF).err());
}
