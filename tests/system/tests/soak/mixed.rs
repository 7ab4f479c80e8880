//! Two hosts, on which snapshots, backups, moves, resizing, manifests, spares, transactions and
//! private applications go on beside the lifecycles, while the first host suffers every fault.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use fastrand::Rng;
use system_harness::{Host, Value, Xoar, part, seed, soak, wait_until};

use crate::accounts::Accounts;
use crate::api::Api;
use crate::churn::{self, Work};
use crate::errands::{self, Errand};
use crate::faults::{self, FULL_DISKS, Fault};
use crate::{crowd, host, verdict};

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn every_kind_of_work_goes_on_through_every_fault_and_leaves_nothing() {
    // A migration must fit between two restarts of a Toolstack.
    let lab = host::lab(360).volume("probe", part("bin/private-probe"));
    let hosts = Host::boot_both(lab.ext4_volume("system", 4).pair());
    let (one, rng) = (&hosts[0], &mut Rng::with_seed(seed().into()));
    verdict::watch(one);
    // The first of each kind makes the service VMs grow their tables, and fills the caches.
    crowd::come_and_go(one, 10);
    let all = || errands::SHORT.iter().chain(errands::LONG);
    all().for_each(|errand| see_through(&hosts, errand, rng));
    let before = hosts.each_ref().map(|host| (Accounts::settled(host), volumes(host)));

    let faults = Fault::shuffled(rng);
    let (stop, done) = (AtomicBool::new(false), Mutex::new(BTreeMap::new()));
    std::thread::scope(|scope| {
        for errands in [errands::SHORT, errands::LONG] {
            let (hosts, stop, done, mut rng) = (&hosts, &stop, &done, rng.fork());
            scope.spawn(move || {
                for errand in errands.iter().cycle().take_while(|_| !stop.load(SeqCst)) {
                    let is_done = verdict::check(|| attempt(hosts, errand, &mut rng));
                    *done.lock().unwrap().entry(errand.name).or_default() +=
                        usize::from(is_done == Some(true));
                    verdict::check(|| clear_away(hosts, errand.name));
                }
            });
        }
        let work = Work { lifecycles: soak(20, 240), faults: &faults, workers: 1 };
        verdict::check(|| churn::run(one, 0, rng.u64(..), work));
        stop.store(true, SeqCst);
    });
    let mut done = done.into_inner().unwrap();
    for errand in all() {
        let count = done.entry(errand.name).or_default();
        if *count == 0 {
            *count += usize::from(verdict::check(|| see_through(&hosts, errand, rng)).is_some());
        }
        verdict::count(&format!("{} errands", errand.name), *count);
    }

    for (host, (accounts, had)) in hosts.iter().zip(before) {
        verdict::check(|| accounts.wait_for_all(host));
        verdict::check(|| assert_eq!(volumes(host), had));
        verdict::check(|| assert_eq!(host::list(host, &["move", "list"]), [Value::Null; 0]));
    }
    faults::check_services(one, &faults);
    faults::check_services(&hosts[1], &[]);
    verdict::check(|| crate::audit::check_that_all_has_ended(one));
    verdict::conclude();
}

/// Runs an errand while no fault is caused. Only the Toolstacks' timers can then cut it short, so a
/// second try begins as they start again.
fn see_through(hosts: &[Host; 2], errand: &Errand, rng: &mut Rng) {
    let mut once = || (attempt(hosts, errand, rng), clear_away(hosts, errand.name)).0;
    if !once() {
        hosts.iter().for_each(|it| _ = host::insist(it, &["service", "restart", "toolstack"]));
        assert!(once(), "the {} errand was cut short twice", errand.name);
    }
}

/// An errand may fail for the same causes as a lifecycle, and on a full disk.
fn attempt(hosts: &[Host; 2], errand: &Errand, rng: &mut Rng) -> bool {
    let count = || hosts.iter().map(|host| Api::new(host).upsets()).sum::<u64>();
    let (upsets, full_disks, started) = (count(), FULL_DISKS.load(SeqCst), Instant::now());
    let Err(failure) = (errand.run)(hosts, rng) else {
        println!("{} took {:.0?}", errand.name, started.elapsed());
        return true;
    };
    let (name, failure) = (errand.name, format!("{failure:#}"));
    let was_full = full_disks % 2 == 1 || FULL_DISKS.load(SeqCst) > full_disks;
    let is_excused = was_full || count() > upsets || failure.contains("Builder was restarted");
    assert!(is_excused, "{name}: {failure}");
    println!("{name} was cut short: {failure}");
    false
}

fn names(xoar: &Xoar, list: &[&str]) -> Vec<String> {
    host::list(xoar, list).iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

fn volumes(xoar: &Xoar) -> Vec<String> {
    let mut all = names(xoar, &["volume", "list"]);
    all.sort();
    all
}

/// Removes what an errand has made by name. What the host has made for it must go by itself.
fn clear_away(hosts: &[Host; 2], name: &str) {
    let kinds: [(&[&str], &[&str]); 3] = [
        (&["list", "--stored"], &["forget"]),
        (&["list"], &["destroy"]),
        (&["volume", "list"], &["volume", "delete"]),
    ];
    for host in hosts {
        for (list, remove) in kinds {
            wait_until(&format!("{list:?} to have nothing of {name}"), || {
                let is_its = |it: &String| it.trim_start_matches("saved+").starts_with(name);
                let left = Vec::from_iter(names(host, list).into_iter().filter(is_its));
                left.iter().for_each(|it| _ = host.xoar(&[remove, &[it]].concat()));
                left.is_empty()
            });
        }
    }
}
