//! The faults. Each returns once it has happened for certain, and the host has come through.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use system_harness::{DEADLINE, Host, wait_at_most, wait_until};
use xoar_api::{CreateGuest, Route, Service, ServiceAction};

use crate::api::{Api, small_guest};
use crate::host::{self, insist};
use crate::verdict;

/// It goes up as the disk is filled and as it is freed, so it is odd in between.
pub static FULL_DISKS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Crash(&'static str),
    Hang(&'static str),
    DatabaseStop,
    FullDisk,
}

const RESTARTABLE: [&str; 5] = ["builder", "xenstore-logic", "netback", "blkback", "toolstack"];

impl Fault {
    /// One of each.
    pub fn shuffled(rng: &mut Rng) -> Vec<Self> {
        let rest = [Self::DatabaseStop, Self::FullDisk];
        let mut all =
            [&RESTARTABLE.map(Self::Crash)[..], &RESTARTABLE.map(Self::Hang), &rest].concat();
        rng.shuffle(&mut all);
        all
    }

    pub fn inflict(self, host: &Host, rng: &mut Rng) {
        let a_while = Duration::from_millis(rng.u64(1_000..15_000));
        match self {
            Self::Crash("builder") => cut_build(host, None),
            Self::Hang("builder") => cut_build(host, Some(a_while)),
            Self::Crash("xenstore-logic") => trick_logic(host, "crash"),
            Self::Hang("xenstore-logic") => trick_logic(host, "hang"),
            Self::Crash(vm) => sabotage(host, vm, None),
            Self::Hang(vm) => sabotage(host, vm, Some(rng.u64(5..25))),
            Self::DatabaseStop => {
                host.xoar(&["lab", "database", "stop"]).ok();
                sleep(2 * a_while);
                host.xoar(&["lab", "database", "start"]).ok();
            }
            Self::FullDisk => {
                FULL_DISKS.fetch_add(1, SeqCst);
                fill_disk(host, a_while);
                FULL_DISKS.fetch_add(1, SeqCst);
            }
        }
    }
}

/// Nothing outside the Builder can make it fail, so Xen stops it in the middle of a long build.
fn cut_build(host: &Host, standstill: Option<Duration>) {
    const NAME: &str = "half-built";
    /// More than a small guest's whole build takes.
    const BEGUN_NS: u64 = 50_000_000;
    let api = Api::new(host);
    // A command's handshake would give the build the time to end. One that fails is a miss.
    let act = |action| drop(api.0.call::<Service>(&Route::ServiceAction("builder".into(), action)));
    for _ in 0..20 {
        let outcome = std::thread::scope(|scope| {
            let create = scope.spawn(|| host.guest(NAME).create(&["-q", "-p"]));
            let mut first = api.service("builder");
            while !create.is_finished() {
                let now = api.service("builder");
                if now.restarts != first.restarts {
                    first = now;
                } else if now.cpu_ns > first.cpu_ns + BEGUN_NS {
                    if let Some(time) = standstill {
                        act(ServiceAction::Hold);
                        sleep(time);
                        insist(host, &["service", "release", "builder"]);
                    }
                    act(ServiceAction::Restart);
                    break;
                }
                sleep(Duration::from_millis(20));
            }
            create.join().unwrap()
        });
        api.remove(NAME);
        if outcome.stderr.contains("Builder was restarted") {
            return;
        }
        println!("the build was not cut off, and its create ended with {}", outcome.status);
    }
    panic!("no build was cut off");
}

fn trick_logic(host: &Host, trick: &str) {
    let api = Api::new(host);
    let crashes = || api.service("xenstore-logic").rollbacks.crashes;
    let before = crashes();
    wait_until("XenStore-Logic to fail", || {
        host.xoar(&["store", &format!("/rogue/{trick}/x")]).fails();
        crashes() > before
    });
}

/// Crashes a VM, or hangs it for the last seconds of a life. An order lapses with that life.
fn sabotage(host: &Host, vm: &str, hang_seconds: Option<u64>) {
    let api = Api::new(host);
    let how = hang_seconds.map_or("crash".into(), |seconds| format!("hang{seconds}"));
    for _ in 0..20 {
        let before = api.service(vm);
        let order = format!("{how}-{vm}-{}", before.restarts);
        // The order may take effect before the Toolstack has answered.
        let _ = api.create(&CreateGuest { paused: true, ..small_guest(&order, true, true) });
        let timer = Duration::from_millis(before.policy_ms.into());
        wait_at_most(timer + DEADLINE, &format!("a rollback of {vm}"), || {
            (api.service(vm).restarts > before.restarts).then_some(())
        });
        api.remove(&order);
        let has_crashed = api.service(vm).rollbacks.crashes > before.rollbacks.crashes;
        if host.serial().contains(&format!("saboteur: {order}\n"))
            && has_crashed == hang_seconds.is_none()
        {
            return;
        }
    }
    panic!("{vm} never saw its order");
}

/// Rolls NetBack or BlkBack back, whatever it is doing.
pub fn force_rollback(api: &Api, rng: &mut Rng) {
    let vm = ["netback", "blkback"][rng.usize(..2)];
    let before = api.service(vm).restarts;
    let restart = Route::ServiceAction(vm.into(), ServiceAction::Restart);
    api.despite_upsets(|| api.0.call::<Service>(&restart), || ());
    assert!(api.service(vm).restarts > before, "{vm} was not rolled back");
}

pub fn check_services(host: &Host, faults: &[Fault]) {
    verdict::check(|| check_crashes(host, faults));
    verdict::check(|| host.assert_xen_is_well());
}

/// No service VM has crashed in this boot but by one of `faults`.
fn check_crashes(host: &Host, faults: &[Fault]) {
    let services = Api::new(host).services();
    let counts = services.iter().map(|vm| (&vm.name, vm.restarts, vm.rollbacks.crashes));
    println!("restarts and crashes: {:?}", Vec::from_iter(counts));
    for vm in services {
        let crashes = |fault: &&Fault| match **fault {
            Fault::Crash("builder") => false,
            Fault::Crash(name) | Fault::Hang(name @ "xenstore-logic") => name == vm.name,
            _ => false,
        };
        let ordered = faults.iter().filter(crashes).count() as u64;
        assert_eq!(vm.rollbacks.crashes, ordered, "the crashes of {}", vm.name);
    }
}

/// Takes every free extent, sees that more is refused with the reason, and gives them back.
fn fill_disk(host: &Host, time: Duration) {
    let mut fillers = Vec::new();
    wait_until("the disk to be full", || {
        let refusal = host.xoar(&["volume", "create", "too-much", "1T", "--reserved"]).fails();
        let left = refusal.split_once("this Toolstack has ").and_then(|(_, it)| it.split_once(' '));
        let Some(left) = left.and_then(|(left, _)| left.parse::<u64>().ok()) else { return false };
        // A volume also takes some room for its map.
        let is_full = left < 1 << 20;
        if !is_full {
            fillers.push(format!("filler-{}", fillers.len()));
            let (name, size) = (fillers.last().unwrap(), (left / 8 * 7).to_string());
            let _ = host.xoar(&["volume", "create", name, &size, "--reserved"]);
        }
        is_full
    });
    sleep(time);
    wait_until("the fillers to go", || {
        let mut volumes = host::list(host, &["volume", "list"]);
        volumes.retain(|volume| fillers.iter().any(|name| volume["name"] == *name));
        for volume in &volumes {
            let _ = host.xoar(&["volume", "delete", volume["name"].as_str().unwrap()]);
        }
        volumes.is_empty()
    });
}
