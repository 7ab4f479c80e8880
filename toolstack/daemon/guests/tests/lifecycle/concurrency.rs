//! Guests do not wait for each other, and however many have work, their threads are few.

use std::sync::mpsc;
use std::thread::scope;
use std::time::Duration;

use xen_abi::sys;
use xoar_api::{ExitReason, WaitQuery};
use xoar_guests::Error;

use crate::sim::Sim;
use crate::sim::world::SPARE;

/// Opens the gate also when the test fails, so that its threads end.
struct Gate<'a>(&'a Sim);

impl<'a> Gate<'a> {
    fn close(sim: &'a Sim, name: &'static str) -> Self {
        sim.set_gate(Some(name));
        Self(sim)
    }
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        self.0.set_gate(None);
    }
}

#[test]
fn a_create_that_waits_for_its_kernel_or_its_backend_delays_no_other_guest() {
    for gate in ["slow", "backend"] {
        let (sim, (sender, done)) = (&Sim::new(), mpsc::channel());
        scope(|scope| {
            let _gate = Gate::close(sim, gate);
            scope.spawn(|| sim.launch("stuck", "kernel='slow'; disk=['own,raw,xvda,rw']").unwrap());
            sim.await_gate(1).unwrap();
            scope.spawn(move || {
                let rival = sim.launch("rival", "disk=['own,raw,xvda,rw']");
                assert!(matches!(rival, Err(Error::VolumeInUse { .. })));
                let run = sim.launch("brisk", "").unwrap().serial;
                sim.stop("brisk", sys::SHUTDOWN_reboot);
                sim.run_for(2);
                sim.destroy("brisk").unwrap();
                sender.send(sim.exit(run).unwrap()).unwrap();
            });
            assert!(done.recv_timeout(Duration::from_secs(100)).unwrap().restarted_as.is_some());
        });
        assert_eq!(sim.list().unwrap().len(), 1);
    }
}

#[test]
fn a_domain_that_a_held_backend_maps_takes_no_thread_and_goes_when_that_is_released() {
    let sim = Sim::new();
    let runs = [("a", "vif=['bridge=spare']"), ("b", "")]
        .map(|(name, it)| sim.launch(name, it).unwrap().serial);
    sim.world().held.insert(SPARE);
    ["a", "b"].iter().for_each(|name| sim.stop(name, sys::SHUTDOWN_poweroff));
    let start = sim.world().uptime;
    sim.run_for(2);
    assert_eq!(sim.world().uptime - start, Duration::from_secs(2), "the monitor has waited");
    assert_eq!(runs.map(|run| sim.exit(run).is_some()), [false, true]);
    sim.world().held.clear();
    sim.run_for(1);
    assert!(sim.exit(runs[0]).is_some());
}

#[test]
fn of_many_creates_with_one_name_one_succeeds() {
    let sim = Sim::new();
    let created = scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| sim.launch("twin", "vif=['']")))
            .map(|it| it.join().unwrap())
    });
    assert_eq!(created.iter().filter(|it| matches!(it, Err(Error::NameTaken(_)))).count(), 7);
    assert_eq!(sim.list().unwrap().len(), 1);
}

#[test]
fn guests_that_all_power_off_at_once_share_64_threads_and_each_exit_is_known() {
    let sim = &Sim::new();
    let names = Vec::from_iter((0..150).map(|number| format!("g{number}")));
    let runs = Vec::from_iter(names.iter().map(|name| sim.launch(name, "").unwrap().serial));
    names.iter().for_each(|name| sim.stop(name, sys::SHUTDOWN_poweroff));
    scope(|scope| {
        let query = WaitQuery { serial: Some(runs[0]), wait_ms: 60_000 };
        let waiter = scope.spawn(move || sim.wait_for_exit("g0", query).unwrap());
        let mut gate = Some(Gate::close(sim, "destroy"));
        let mut threads = None;
        sim.monitor(|_| {
            threads = sim.await_gate(64);
            gate.take();
            false
        });
        assert_eq!(threads, Some(64));
        sim.run_for(1);
        assert!(waiter.join().unwrap().is_some());
    });
    assert!(runs.iter().all(|run| sim.exit(*run).unwrap().reason == ExitReason::Poweroff));
}
