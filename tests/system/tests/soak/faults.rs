//! The faults. Each returns once it has happened for certain, and the host has come through.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use system_tests::{Host, Value, wait_until};

use crate::host::{self, insist};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Crash(&'static str),
    Hang(&'static str),
    DatabaseStop,
    FullDisk,
}

const RESTARTABLE: [&str; 5] = ["builder", "xenstore-logic", "netback", "blkback", "toolstack"];

fn service(host: &Host, name: &str) -> Value {
    host::list(host, &["list", "--services"]).into_iter().find(|vm| vm["name"] == name).unwrap()
}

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
            // Nothing outside the Builder can make it fail, so Xen stops it wherever it is.
            Self::Crash("builder") => drop(insist(host, &["service", "restart", "builder"])),
            Self::Hang("builder") => {
                insist(host, &["service", "hold", "builder"]);
                sleep(a_while);
                insist(host, &["service", "release", "builder"]);
                insist(host, &["service", "restart", "builder"]);
            }
            Self::Crash("xenstore-logic") => trick_logic(host, "crash"),
            Self::Hang("xenstore-logic") => trick_logic(host, "hang"),
            Self::Crash(vm) => sabotage(host, "crash", vm),
            Self::Hang(vm) => sabotage(host, "hang", vm),
            Self::DatabaseStop => {
                host.xoar(&["lab", "database", "stop"]).ok();
                sleep(2 * a_while);
                host.xoar(&["lab", "database", "start"]).ok();
            }
            Self::FullDisk => fill_disk(host, a_while),
        }
    }
}

fn trick_logic(host: &Host, trick: &str) {
    let crashes = || service(host, "xenstore-logic")["rollbacks"]["crashes"].as_u64();
    let before = crashes();
    wait_until("XenStore-Logic to fail", || {
        host.xoar(&["store", &format!("/rogue/{trick}/x")]).fails();
        crashes() > before
    });
}

/// An order lapses if the VM's timer comes first.
fn sabotage(host: &Host, how: &str, vm: &str) {
    let restarts = || service(host, vm)["restarts"].as_u64().unwrap();
    let crashes = || service(host, vm)["rollbacks"]["crashes"].as_u64().unwrap();
    let before = crashes();
    for _ in 0..20 {
        let life = restarts();
        let order = format!("{how}-{vm}-{life}");
        // The order may take effect before the Toolstack has answered.
        let _ = host.tiny_guest(&order).vif("").disk("shared,raw,xvda,r").create(&["--paused"]);
        wait_until(&format!("{vm} to be rolled back"), || {
            sleep(Duration::from_secs(1));
            restarts() > life
        });
        host::remove(host, &order);
        if host.serial().contains(&format!("saboteur: {order}\n")) {
            return assert_eq!(crashes() - before, u64::from(how == "crash"), "{order}");
        }
    }
    panic!("{vm} never saw its order");
}

/// Takes every free extent, sees that more is refused with the reason, and gives them back.
fn fill_disk(host: &Host, time: Duration) {
    let mut fillers = Vec::new();
    wait_until("the disk to be full", || {
        let refusal = host.xoar(&["volume", "create", "too-much", "1T"]).fails();
        let largest = refusal.split_once("the largest free extent has ").map(|(_, rest)| rest);
        let Some((largest, _)) = largest.and_then(|rest| rest.split_once(',')) else {
            return false;
        };
        if largest != "0" {
            fillers.push(format!("filler-{}", fillers.len()));
            let _ = host.xoar(&["volume", "create", fillers.last().unwrap(), largest]);
        }
        largest == "0"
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
