//! Live migrations, as an operator makes them.

use std::time::Duration;

use system_harness::traveller::{Traveller, has_secret, light};
use system_harness::{Host, Value, Xoar, soak, wait_until};

use crate::{PAIR, audited_moves, belongings, refused};

pub fn migrate(guest: &mut Traveller, from: &Xoar, to: &Xoar) -> Value {
    let report = from.json(&["migrate", guest.name, &to.context_of("toolstack")]);
    println!("{report}");
    guest.meet(to);
    report
}

/// Rolls every driver VM back by turns, beside their own timers, for as long as `work` takes.
fn under_rollbacks(hosts: &[Host; 2], work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        let victims = ["netback", "blkback"]
            .into_iter()
            .flat_map(|name| hosts.each_ref().map(|host| (host, name)));
        for (host, name) in victims.cycle().take_while(|_| !work.is_finished()) {
            host.xoar(&["service", "restart", name]).ok();
            std::thread::sleep(Duration::from_secs(10));
        }
    });
}

#[test]
fn a_guest_goes_there_and_back_and_loses_no_write_and_no_connection() {
    let ([one, two], trips) = (&*PAIR, soak(1, 20));
    let mut guest = Traveller::start(one, "nomad", light);
    one.xoar(&["config-update", "nomad", "on_crash='preserve'"]).ok();
    one.xoar(&["autostart", "nomad"]).ok();
    let (vifs, before) = (one.json(&["network-list", "nomad"]), belongings(one));
    guest.verify(4000);
    guest.download(one);

    two.xoar(&["volume", "create", "nomad", "1M"]).ok();
    refused(one.xoar(&["migrate", "nomad", "lab-2"]), "this host has another volume called nomad");
    two.xoar(&["volume", "delete", "nomad"]).ok();
    refused(
        one.xoar(&["migrate", "nomad", "lab-2-tenant"]),
        "the other host is no peer of this one",
    );
    assert_eq!(belongings(one), before);

    let restarts = one.restarts("blkback") + two.restarts("netback");
    under_rollbacks(&PAIR, || {
        for _ in 0..trips {
            migrate(&mut guest, one, two);
            assert!(one.guest_names().is_empty() && one.xoar(&["start", "nomad"]).status != 0);
            assert_eq!(two.json(&["network-list", "nomad"])[0]["mac"], vifs[0]["mac"]);
            migrate(&mut guest, two, one);
        }
    });
    assert!(one.restarts("blkback") + two.restarts("netback") >= restarts + trips as u64);
    guest.check();
    let stored = &one.json(&["list", "--stored"])[0];
    assert!(stored["autostart"] == true && stored.to_string().contains("preserve"), "{stored}");
    assert_eq!(belongings(one).1, before.1);
    assert!(
        two.guest_names().is_empty() && two.json(&["move", "list"]) == one.json(&["move", "list"])
    );
    let moves = audited_moves(two, "nomad", 2 * trips);
    assert_eq!(moves.iter().filter(|row| *row == "migrate done").count(), 2 * trips, "{moves:?}");

    assert_has_no_secret(one, "netback");
    one.xoar(&["forget", "nomad"]).ok();
    guest.end(one);
}

/// The service VM has carried all of a traveller's memory.
fn assert_has_no_secret(host: &Xoar, service: &str) {
    let file = host.path("carrier.core");
    host.xoar(&["service", "dump-core", service, &file]).ok();
    let core = std::fs::read(file).unwrap();
    assert!(core.windows(13).any(|it| it == b"Linux version") && !has_secret(&core), "{service}");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_toolstack_holds_nothing_of_a_guest_that_it_has_sent() {
    let [one, two] = &*PAIR;
    let mut guest = Traveller::start(one, "passenger", light);
    migrate(&mut guest, one, two);
    guest.end(two);
    assert_has_no_secret(one, "toolstack");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_pv_guest_migrates_with_its_shim() {
    let [one, two] = &*PAIR;
    let mut guest =
        Traveller::start(one, "classic", |guest| guest.set("type='pv'").set("memory=192"));
    migrate(&mut guest, one, two);
    guest.verify(500);
    guest.check();
    guest.end(two);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_host_is_drained_of_a_guest_that_has_been_resized_and_replugged() {
    let [one, two] = &*PAIR;
    let mut elastic = Traveller::start(one, "elastic", |guest| {
        guest
            .set("maxmem=256")
            .set("maxvcpus=2")
            .set("hostname='elastic'")
            .set("user_data='#x'")
            .vif("")
            .vif("")
    });
    one.xoar(&["network-detach", "elastic", "1"]).ok();
    one.xoar(&["vcpu-set", "elastic", "2"]).ok();
    one.xoar(&["mem-set", "elastic", "160"]).ok();
    elastic.shell.run("until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 0.2; done").ok();
    let devices = "nproc; ls /sys/bus/xen/devices";
    let before = elastic.shell.run(devices).ok();
    one.tiny_guest("stubborn").create(&[]).ok();

    let refusal = one.xoar(&["host", "drain", "lab-2"]).fails();
    assert!(
        refusal.contains("stubborn does not suspend") && refusal.contains("still here: stubborn"),
        "{refusal}"
    );
    assert_eq!(one.guest_names(), ["stubborn"]);
    one.xoar(&["destroy", "stubborn"]).ok();
    elastic.meet(two);
    assert_eq!(elastic.shell.run(devices).ok(), before);
    two.xoar(&["mem-set", "elastic", "250"]).ok();
    elastic.shell.run("until [ $(awk '/MemTotal/ { print $2 }' /proc/meminfo) -gt 180000 ]; do sleep 0.2; done").ok();
    elastic.verify(500);
    elastic.check();
    elastic.end(two);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_interrupted_migration_leaves_the_guest_running_and_nothing_on_the_target() {
    let [one, two] = &*PAIR;
    let (mut guest, before) = (Traveller::start(one, "homebody", light), belongings(two));
    guest.verify(4000);
    for signal in ["-INT", "-KILL"] {
        let mut command = one.command(&["migrate", "homebody", "lab-2"]).spawn().unwrap();
        wait_until("the first round", || {
            let jobs = two.json(&["volume", "jobs"]);
            jobs.as_array().unwrap().iter().any(|job| {
                job["error"].is_null()
                    && job["done_bytes"].as_u64() > Some(8 << 20)
                    && job["total_bytes"].is_null()
            })
        });
        std::process::Command::new("kill")
            .args([signal, &command.id().to_string()])
            .status()
            .unwrap();
        assert!(!command.wait().unwrap().success());
        wait_until("both hosts to tidy up", || {
            let now = belongings(two);
            (now.0, now.1) == (before.0.clone(), before.1.clone())
                && belongings(one).2 == Value::Array(vec![])
        });
    }
    for left in two.json(&["move", "list"]).as_array().unwrap() {
        assert_eq!(left["state"], "discarded");
        two.xoar(&["move", "finish", left["id"].as_str().unwrap()]).ok();
    }
    guest.check();
    guest.end(one);
}
