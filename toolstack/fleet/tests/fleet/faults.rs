//! The controller is killed, and hosts lose their link or their power.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::json;
use xoar_fleet::names::Identity;
use xoar_fleet::resources::{Host, Pod};

use crate::rig::{self, Controller, Rig, host_of, wait_for, wait_until};

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";

/// Kills the controller after that many steps of what `begin` starts, and has another go on.
/// Returns false if the work had fewer steps.
fn kill_after(
    rig: &Rig,
    controller: &mut Controller,
    steps: usize,
    begin: impl Fn(),
    is_done: impl Fn() -> bool,
) -> bool {
    controller.trap.kill_after(steps);
    begin();
    wait_until("the trap or the end", || controller.trap.has_sprung() || is_done());
    let was_killed = !controller.trap.disarm();
    if was_killed {
        *controller = rig.controller();
    }
    wait_until("the next controller to finish", is_done);
    was_killed
}

#[test]
fn a_controller_that_is_killed_at_any_step_of_a_create_or_a_delete_leaves_one_guest_or_nothing() {
    let (rig, mut controller) = rig::take();
    let (name, mut kills) = ("blue/web", [0; 2]);
    for steps in 1.. {
        // Every create then has to copy its image.
        rig.world().hosts.values_mut().for_each(|host| host.volumes.clear());
        let create = || rig.create(name, json!({"disk": "1Gi", "dataDisks": ["2Gi"]}));
        let in_create =
            kill_after(&rig, &mut controller, steps, create, || rig.settled(name).is_some());
        let guest = rig.await_running(name);
        rig.only_copy(&guest);
        let (mut world, disks) = (rig.world(), Identity::of(&guest).disks());
        let volumes =
            world.host(&host_of(&guest)).volumes.iter().filter(|it| it.0.1.starts_with(&disks));
        assert_eq!(Vec::from_iter(volumes.map(|it| it.1.0 >> 30)), [1, 2]);
        drop(world);

        let in_delete = kill_after(
            &rig,
            &mut controller,
            steps,
            || rig.delete(name),
            || rig.guest(name).is_none(),
        );
        rig.clear();
        kills = [kills[0] + usize::from(in_create), kills[1] + usize::from(in_delete)];
        if !in_create && !in_delete {
            break;
        }
    }
    println!("killed at {} steps of a create and {} of a delete", kills[0], kills[1]);
    assert!(kills[0] >= 10 && kills[1] >= 7, "{kills:?}");
}

#[test]
fn a_controller_that_is_killed_at_any_step_of_a_move_stops_no_guest_and_leaves_one() {
    let (rig, mut controller) = rig::take();
    rig.create("blue/web", json!({"group": "prod", "dataDisks": ["1Gi"]}));
    let identity = rig.only_copy(&rig.await_running("blue/web"));
    let kills = (1..).take_while(|steps| {
        let before = rig.await_running("blue/web");
        let has_moved =
            || rig.settled("blue/web").is_some_and(|it| host_of(&it) != host_of(&before));
        let was_killed =
            kill_after(&rig, &mut controller, *steps, || rig.evict(&before), has_moved);
        assert_eq!(rig.only_copy(&rig.await_running("blue/web")), identity, "after step {steps}");
        was_killed
    });
    let kills = kills.count();
    println!("killed at {kills} steps of a move");
    assert!(kills >= 16, "{kills}");
    rig.clear();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_power_cut_or_a_cut_link_at_any_step_of_a_move_leaves_one_guest_with_its_disks() {
    let (rig, controller) = rig::take();
    rig.create("blue/web", json!({"dataDisks": ["1Gi"]}));
    let (_, data) = rig.only_copy(&rig.await_running("blue/web"));
    let mut cuts = 0;
    for (is_source, is_power) in [(true, true), (false, true), (true, false), (false, false)] {
        for steps in 1.. {
            // Only the target can have the guest, so the trap knows which host that is.
            let before = rig.await_running("blue/web");
            let (source, boot) = (host_of(&before), rig.only_copy(&before).0);
            let target = if source == "alpha" { "beta" } else { "alpha" };
            rig.patch("blue/web", json!({"spec": {"nodeSelector": {"rack": target}}})).unwrap();
            let victim = if is_source { source } else { target.to_owned() };
            let (simulated, own) = (rig.simulated.clone(), victim.clone());
            controller.trap.act_after(steps, move || match is_power {
                true => simulated.world().cut_power(&own),
                false => simulated.world().host(&own).is_cut_off = true,
            });
            rig.evict(&before);
            let has_moved = || rig.settled("blue/web").filter(|it| host_of(it) == target);
            wait_until("the trap or the end", || {
                controller.trap.has_sprung() || has_moved().is_some()
            });
            if controller.trap.disarm() {
                break;
            }
            cuts += 1;

            rig.await_silence(&victim);
            wait_until("the Guest to run or to say why not", || {
                let (guest, world) = (rig.guest("blue/web").unwrap(), rig.world());
                let vm = world.hosts[&host_of(&guest)].vms.get(&Identity::of(&guest).vm);
                let says = &guest.status.conditions[0];
                says.reason == "HostSilent"
                    || says.status == "True"
                        && guest.status.target.is_none()
                        && vm.is_some_and(|it| it.runs)
            });
            let mut world = rig.world();
            (world.host(&victim).is_off, world.host(&victim).is_cut_off) = (false, false);
            drop(world);
            let after = wait_for("the move to end", || {
                has_moved()
                    .filter(|it| rig.world().host(target).vms.contains_key(&Identity::of(it).vm))
            });
            rig.await_no_leftovers();
            let (now, disks) = rig.only_copy(&after);
            assert!(disks == data && (is_power || now == boot), "after step {steps}");
        }
    }
    println!("cut at {cuts} steps of a move");
    assert!(cuts >= 40, "{cuts}");
    rig.clear();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_guest_that_has_ended_moves_by_its_disks_whatever_fails_at_any_step() {
    let (rig, mut controller) = rig::take();
    rig.create("blue/web", json!({"dataDisks": ["1Gi"]}));
    let (_, data) = rig.only_copy(&rig.await_running("blue/web"));
    let mut faults = 0;
    for victim in ["the controller", "the source", "the target"] {
        for steps in 1.. {
            let before = rig.await_running("blue/web");
            let (source, vm) = (host_of(&before), Identity::of(&before).vm);
            let target = if source == "alpha" { "beta" } else { "alpha" };
            rig.patch("blue/web", json!({"spec": {"nodeSelector": {"rack": target}}})).unwrap();
            // A paused guest neither migrates nor starts again, so it ends only after its eviction.
            rig.world().host(&source).vms.get_mut(&vm).unwrap().runs = false;
            rig.await_reason("blue/web", "NotRunning");
            rig.evict(&before);
            let end = || drop(rig.world().host(&source).vms.remove(&vm));
            let has_moved = || rig.settled("blue/web").is_some_and(|it| host_of(&it) == target);
            let has_failed = if victim == "the controller" {
                kill_after(&rig, &mut controller, steps, end, has_moved)
            } else {
                let host = if victim == "the source" { source.clone() } else { target.into() };
                let (simulated, own) = (rig.simulated.clone(), host.clone());
                controller.trap.act_after(steps, move || simulated.world().cut_power(&own));
                end();
                wait_until("the trap or the end", || controller.trap.has_sprung() || has_moved());
                let was_cut = !controller.trap.disarm();
                if was_cut {
                    rig.await_silence(&host);
                    rig.world().host(&host).is_off = false;
                }
                was_cut
            };
            let after = wait_for("the move to end", || {
                let is_there = rig.world().host(target).vms.contains_key(&vm);
                rig.settled("blue/web").filter(|it| is_there && host_of(it) == target)
            });
            rig.await_no_leftovers();
            assert_eq!(rig.only_copy(&after).1, data, "{victim} failed after step {steps}");
            faults += usize::from(has_failed);
            if !has_failed {
                break;
            }
        }
    }
    println!("{faults} faults in moves of disks");
    assert!(faults >= 20, "{faults}");
    rig.clear();
}

#[test]
fn a_silent_host_causes_no_second_copy_and_one_that_is_out_of_service_gives_up_what_it_may() {
    let (rig, mut controller) = rig::take();
    let on_alpha =
        |disposable| json!({"nodeSelector": {"rack": "alpha"}, "disposable": disposable});
    let guests = [("blue/cache", true), ("blue/db", false), ("blue/old", false)].map(
        |(name, disposable)| {
            rig.create(name, on_alpha(disposable));
            name
        },
    );
    let [cache, db, _] = guests.map(|name| rig.only_copy(&rig.await_running(name)));
    rig.patch("blue/cache", json!({"spec": {"nodeSelector": null}})).unwrap();

    // Neither an eviction, a deletion nor a new controller takes silence for an end.
    rig.world().host("alpha").is_cut_off = true;
    rig.evict(&rig.await_reason("blue/cache", "HostSilent").0);
    rig.delete("blue/old");
    controller.trap.kill();
    controller = rig.controller();
    rig.create("red/new", json!({}));
    assert_ne!(host_of(&rig.await_running("red/new")), "alpha");
    guests.iter().for_each(|name| {
        assert!(rig.await_reason(name, "HostSilent").1.contains("alpha is silent"))
    });
    assert_eq!(rig.only_copy(&rig.guest("blue/cache").unwrap()), cache);
    assert!(controller.metrics.text().contains("xoar_fleet_leader 1"));

    rig.world().cut_power("alpha");
    rig.world().host("alpha").is_cut_off = false;
    rig.kubectl(&format!("taint nodes --selector fleet.xoar/host=alpha {OUT_OF_SERVICE}"));
    assert_ne!(host_of(&rig.await_running("blue/cache")), "alpha");
    rig.await_reason("blue/db", "HostOutOfService");
    wait_until("the deletion", || rig.guest("blue/old").is_none());

    rig.world().host("alpha").is_off = false;
    let back = rig.await_running("blue/db");
    rig.await_no_leftovers();
    assert_eq!((rig.only_copy(&back).1, back.status.restarts), (db.1, 1));
    assert_ne!(rig.only_copy(&rig.await_running("blue/cache")).1, cache.1);
    // A taint that stayed would make the next silence look like a power cut.
    assert!(!rig.kubectl("get nodes -o json").contains("out-of-service"));
    rig.clear();
}

#[test]
fn a_guest_that_waits_to_start_again_stops_blaming_a_host_that_is_back() {
    let (rig, _controller) = rig::take();
    rig.create("blue/web", json!({}));
    let host = host_of(&rig.await_running("blue/web"));
    rig.world().cut_power(&host);
    rig.await_reason("blue/web", "HostSilent");
    // This is the status of a guest that had ended before, and whose wait is not over.
    let waits = json!({"status": {"startedMs": null, "retryMs": i64::MAX >> 20}});
    rig.kubectl(&format!(
        "patch guest web --namespace blue --subresource status --type merge --patch {waits}"
    ));
    rig.world().host(&host).is_off = false;
    rig.await_reason("blue/web", "Starting");
    assert!(rig.world().host(&host).vms.is_empty());
    rig.clear();
}

#[test]
fn a_burst_of_guests_holds_up_no_request_for_a_host() {
    const TURNS: usize = 16;
    let (rig, controller) = rig::take();
    controller.trap.stalls_guests.store(true, SeqCst);
    for number in 0..=TURNS {
        rig.create(&format!("blue/web-{number}"), json!({"group": number.to_string()}));
    }
    wait_until("every turn to be taken", || controller.trap.stalled.load(SeqCst) == TURNS);
    rig.world().host("gamma").is_cut_off = true;
    rig.await_silence("gamma");
    assert_eq!(controller.trap.stalled.load(SeqCst), TURNS, "a request had to time out first");
    rig.world().host("gamma").is_cut_off = false;
    rig.clear();
}

#[test]
fn of_a_burst_in_one_group_only_the_first_two_guests_make_requests() {
    let (rig, controller) = rig::take();
    controller.trap.stalls_guests.store(true, SeqCst);
    (0..8).for_each(|number| rig.create(&format!("blue/web-{number}"), json!({})));
    wait_until("the controller to have seen all", || {
        controller.metrics.text().contains("xoar_fleet_guests{state=\"Pending\"} 8")
    });
    wait_until("the first two", || controller.trap.stalled.load(SeqCst) >= 2);
    assert_eq!(controller.trap.stalled.load(SeqCst), 2);
    rig.clear();
}

#[test]
fn a_standby_does_nothing_until_the_leader_has_stopped() {
    let (rig, first) = rig::take();
    drop(first);
    let lease = Duration::from_secs(6);
    let leads = |it: &Controller| it.metrics.text().contains("xoar_fleet_leader 1");
    let leader = rig.controller_with("only", lease);
    wait_until("the first to lead", || leads(&leader));
    let standby = rig.controller_with("standby", lease);
    standby.trap.kill_after(1);
    rig.create("blue/one", json!({}));
    rig.await_running("blue/one");
    assert!(standby.trap.disarm() && !leads(&standby));

    // The leader is cut off, and has to find out by its own clock.
    leader.trap.kill();
    wait_until("the standby to lead", || leads(&standby));
    assert!(!leads(&leader));
    wait_until("the leader to end", || leader.task.is_finished());
    rig.create("blue/two", json!({}));
    rig.await_running("blue/two");
    wait_until("the metrics", || {
        standby.metrics.text().contains("xoar_fleet_guests{state=\"Running\"} 2")
    });
    rig.clear();
    drop(standby);
    rig.kubectl("delete lease xoar-fleet --namespace xoar-system");
}

#[test]
fn a_guest_that_the_cluster_has_forgotten_is_reported_and_left_alone() {
    let (rig, controller) = rig::take();
    rig.create("blue/web", json!({}));
    let guest = rig.await_running("blue/web");
    let identity = rig.only_copy(&guest);
    drop(controller);
    // This is what a cluster looks like that was put back from an older backup.
    let (id, strip) = (Identity::of(&guest), json!({"metadata": {"finalizers": null}}));
    rig.patch("blue/web", strip.clone()).unwrap();
    rig.delete("blue/web");
    rig.kubectl(&format!(
        "patch pod {} --namespace xoar-system --type merge --patch {strip}",
        id.room(0)
    ));
    rig.evict(&guest);
    wait_until("the Pods to go", || rig.list::<Pod>().is_empty());

    let _controller = rig.controller();
    wait_until("the report", || {
        rig.list::<Host>().iter().any(|it| it.status.strays == [id.vm.clone()])
    });
    assert_eq!(rig.only_copy(&guest), identity);
    let mut world = rig.world();
    world.host(&host_of(&guest)).vms.clear();
    world.host(&host_of(&guest)).volumes.clear();
}
