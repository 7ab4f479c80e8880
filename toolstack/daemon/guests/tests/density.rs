//! A thousand guests. This program has one test, because it counts every allocation in the process.

mod sim;

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cap::Cap;

use sim::Sim;
use sim::world::World;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);
/// The part of all allocated bytes that is the simulation's.
static SIMULATED: AtomicUsize = AtomicUsize::new(0);

const GUESTS: usize = 1000;
const SETTINGS: &str = "extra='ip=10.0.100.100/16'; vif=['bridge=xenbr0']";

fn simulate(work: &mut dyn FnMut()) {
    let before = ALLOCATOR.total_allocated();
    work();
    SIMULATED.fetch_add(ALLOCATOR.total_allocated() - before, Relaxed);
}

/// Returns the calls to the host, the bytes to and from XenStore, and the bytes that the Toolstack
/// allocates. They include what its monitor does about the operation.
fn cost(sim: &Sim, operation: impl FnOnce()) -> [usize; 3] {
    let allocated = || ALLOCATOR.total_allocated() - SIMULATED.load(Relaxed);
    sim.settle();
    sim.take_cost();
    let before = allocated();
    operation();
    sim.settle();
    let cost = sim.take_cost();
    [cost.calls, cost.bytes, allocated() - before]
}

/// Returns the cost of one more guest's create, and of its destroy.
fn probe(sim: &Sim) -> [[usize; 3]; 2] {
    let settings = &format!("{SETTINGS}; disk=['shared,raw,xvda,ro']");
    let create = cost(sim, || drop(sim.launch("probe", settings).unwrap()));
    [create, cost(sim, || sim.destroy("probe").unwrap())]
}

#[test]
fn the_thousandth_guest_costs_what_the_first_did_and_all_can_be_destroyed_at_once() {
    let sim = Sim::with(World::new(256 << 20), simulate);
    // The list of the latest exits is saved at each destroy, and grows until it has 24.
    let [.., first] = [(); 30].map(|()| probe(&sim));
    let nodes = |sim: &Sim| Vec::from_iter(sim.world().nodes().into_keys());
    let empty = (nodes(&sim), sim.world().free_pages);

    let names = Vec::from_iter((0..GUESTS).map(|number| format!("hello-{number:04}")));
    names.iter().for_each(|name| drop(sim.launch(name, SETTINGS).unwrap()));
    let last = probe(&sim);
    println!("calls, XenStore's bytes and allocated bytes: {first:?} at first, {last:?} at last");
    for ([calls, bytes, allocated], last) in first.into_iter().zip(last) {
        assert_eq!(last[0], calls);
        assert!(
            last[1] <= bytes * 102 / 100 && last[2] <= allocated * 110 / 100,
            "{first:?} {last:?}"
        );
    }
    sim.world().pass(Duration::from_secs(60));
    assert!(cost(&sim, || ())[0] <= 1, "an idle monitor asks only what has changed");

    let sim = sim.restart();
    sim.settle();
    assert_eq!(sim.list().unwrap().len(), GUESTS);
    // A second Toolstack on the same records shows what they take in memory.
    let before = ALLOCATOR.allocated();
    let second = sim.twin();
    let memory = ALLOCATOR.allocated() - before;
    println!("{GUESTS} guests take {memory} bytes");
    assert!(memory < 4 << 20, "{memory}");
    drop(second);

    std::thread::scope(|scope| {
        for name in &names {
            let command = std::thread::Builder::new().stack_size(256 << 10);
            command.spawn_scoped(scope, || sim.destroy(name).unwrap()).unwrap();
        }
    });
    assert_eq!((nodes(&sim), sim.world().free_pages), empty);
}
