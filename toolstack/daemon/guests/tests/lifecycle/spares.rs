//! Pools of spares, and a `take` that is cut off at each of its steps.

use std::collections::BTreeSet;

use xen_abi::sys;
use xoar_api::{DomainState, GuestAction, Take};
use xoar_config::Source;
use xoar_guests::guest::Config;
use xoar_guests::{Error, Keeper};

use crate::sim::Sim;
use crate::sim::port::Fault;
use crate::sim::world::BLKBACK;

fn pattern(more: &str) -> Config {
    let text = format!(
        "name='job'; type='pvh'; memory=8; kernel='tiny'; disk=['root,raw,xvda,rw']; spares=2
         vif=['mac=00:16:3e:00:00:01,manifest=build']; allow=['build: tcp:192.0.2.1:22']; {more}"
    );
    Config::parse(&Source::new("test", &text), &[]).unwrap().value
}

fn tend(sim: &Sim, keeper: &Keeper, patterns: &[Config], seconds: u32) {
    for _ in 0..seconds {
        keeper.tend(sim, patterns);
        sim.run_for(1);
        sim.world().domains.values_mut().for_each(|info| info.state |= sys::XOAR_STATE_blocked);
    }
}

fn filled() -> (Sim, Keeper) {
    let (sim, keeper) = (Sim::new(), Keeper::default());
    tend(&sim, &keeper, &[pattern("")], 12);
    (sim, keeper)
}

fn spares(sim: &Sim) -> Vec<xoar_api::Guest> {
    sim.list().unwrap().into_iter().filter(|guest| guest.spare_of.is_some()).collect()
}

fn request() -> Take {
    let (allow, disks) = (vec!["udp:192.0.2.2:53".into()], vec!["data".into()]);
    Take { name: Some("mine".into()), allow, disks, ..Take::default() }
}

#[test]
fn each_spare_has_its_own_addresses_and_disk_and_no_rule_until_it_is_taken() {
    let (sim, keeper) = filled();
    let mut own = BTreeSet::from(["00:16:3e:00:00:01".to_owned(), "root".into()]);
    for spare in spares(&sim) {
        assert_eq!(spare.state, DomainState::Paused);
        assert!(sim.manifests(&spare.name).unwrap()[0].rules.is_empty());
        assert!(matches!(sim.act(&spare.name, GuestAction::Unpause), Err(Error::IsSpare(_))));
        let (vif, disk) = (sim.vifs(&spare.name).unwrap(), sim.disks(&spare.name).unwrap());
        own.extend([vif[0].mac.clone(), disk[0].volume.clone(), spare.uuid.unwrap()]);
    }
    assert_eq!(own.len(), 8);

    let oldest = spares(&sim)[0].serial;
    let taken = sim.take(&pattern(""), &request()).unwrap();
    assert!(taken.warnings.is_empty() && taken.guest.state != DomainState::Paused);
    assert_eq!((taken.guest.serial, taken.guest.spare_of), (oldest, None));
    assert_eq!(sim.manifests("mine").unwrap()[0].rules, ["tcp:192.0.2.1:22", "udp:192.0.2.2:53"]);
    assert_eq!(sim.disks("mine").unwrap()[1].vdev, "xvdb");
    tend(&sim, &keeper, &[pattern("")], 12);
    assert_eq!(keeper.describe(&sim, &pattern("")).ready, 2);

    // Its disk outlasts a reboot, and not its end.
    sim.act("mine", GuestAction::Reboot).unwrap();
    sim.run_for(8);
    assert_eq!(sim.seeds().len(), 3);
    assert!(matches!(
        sim.begin_leaving("mine", "1", xoar_api::MoveState::Saving),
        Err(Error::HasScratch(_))
    ));
    sim.destroy("mine").unwrap();
    tend(&sim, &keeper, &[], 3);
    assert!(sim.world().guests().count() == 0 && sim.world().provided.is_empty());
}

#[test]
fn a_take_that_is_refused_uses_no_spare_up() {
    let (sim, _) = filled();
    sim.launch("holder", "disk=['held,raw,xvda,rw']").unwrap();
    let before = spares(&sim);
    type Edit = fn(&mut Take);
    let edits: [(Edit, &str); 5] = [
        (|it| it.name = Some("holder".into()), "exists"),
        (|it| it.name = Some("a b".into()), "cannot be a guest's name"),
        (|it| it.allow.push("tcp:192.0.2.300:1".into()), "not a valid rule"),
        (|it| it.disks.push("held".into()), "holder"),
        (|it| it.disks.push("other,raw,xvda,ro".into()), "xvda"),
    ];
    for (edit, why) in edits {
        let mut request = request();
        edit(&mut request);
        let refusal = sim.take(&pattern(""), &request).unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
        assert!(spares(&sim) == before && sim.users_of(BLKBACK, "data").is_empty());
    }
}

#[test]
fn takers_at_once_each_get_their_own_and_an_empty_pool_starts_one() {
    let (sim, _) = filled();
    let taken = std::thread::scope(|scope| {
        let takers = [(); 5].map(|()| scope.spawn(|| sim.take(&pattern(""), &Take::default())));
        takers.map(|taker| taker.join().unwrap().unwrap())
    });
    assert_eq!(BTreeSet::from_iter(taken.iter().map(|it| it.guest.serial)).len(), 5);
    assert_eq!(taken.iter().filter(|it| it.warnings.is_empty()).count(), 2);
}

#[test]
fn a_changed_pattern_gets_new_spares_and_one_that_crashes_says_so() {
    let (sim, keeper) = filled();
    let (old, changed) = (spares(&sim), [pattern("memory=16; spares=1")]);
    assert!(!sim.take(&changed[0], &Take::default()).unwrap().warnings.is_empty());
    tend(&sim, &keeper, &changed, 3);
    let [new] = &spares(&sim)[..] else { panic!("{:?}", spares(&sim)) };
    assert!(new.memory_mib == 16 && old.iter().all(|it| it.serial != new.serial));
    sim.stop(&new.name, sys::SHUTDOWN_reboot);
    sim.run_for(3);
    tend(&sim, &keeper, &changed, 1);
    assert!(keeper.describe(&sim, &changed[0]).error.unwrap().contains("ended as it booted"));
    tend(&sim, &keeper, &changed, 12);
    let pool = keeper.describe(&sim, &changed[0]);
    assert_eq!((pool.ready, pool.error), (1, None));
}

#[test]
fn a_take_that_is_cut_off_at_any_step_leaves_an_untouched_spare_a_whole_guest_or_nothing() {
    let (sim, _) = filled();
    sim.take_cost();
    sim.take(&pattern(""), &request()).unwrap();
    let (calls, mut outcomes) = (sim.take_cost().calls, BTreeSet::new());
    for fault in (0..calls).flat_map(|call| [Fault::FailAt(call), Fault::StopAt(call)]) {
        let (sim, _) = filled();
        sim.inject(Some(fault));
        let _ = sim.take(&pattern(""), &request());
        sim.inject(None);
        let sim = if let Fault::StopAt(_) = fault { sim.restart() } else { sim };
        sim.run_for(8);
        for spare in spares(&sim) {
            assert!(
                spare.name.starts_with("spare+job+") && spare.state == DomainState::Paused,
                "{fault:?}"
            );
            assert!(spare.disks == 1 && sim.manifests(&spare.name).unwrap()[0].rules.is_empty());
        }
        let mine = sim.describe("mine").ok();
        assert!(
            mine.iter().all(|it| it.disks == 2 && it.state != DomainState::Paused),
            "{fault:?}"
        );
        let count = sim.world().guests().count();
        assert_eq!(
            (sim.seeds().len(), sim.users_of(BLKBACK, "data").len()),
            (count, mine.iter().len()),
            "{fault:?}"
        );
        outcomes.insert((spares(&sim).len(), mine.is_some()));
    }
    assert_eq!(outcomes, [(1, false), (1, true), (2, false)].into());
}

#[test]
fn a_spare_from_before_a_change_of_its_volumes_is_replaced_and_not_handed_out() {
    for volume in ["root", "tiny"] {
        let (sim, keeper) = filled();
        let old = Vec::from_iter(spares(&sim).iter().map(|it| it.serial));
        sim.world().changes.insert(volume.into(), 1);
        assert!(!old.contains(&sim.take(&pattern(""), &Take::default()).unwrap().guest.serial));
        tend(&sim, &keeper, &[pattern("")], 12);
        assert_eq!(keeper.describe(&sim, &pattern("")).ready, 2);
        assert!(spares(&sim).iter().all(|it| !old.contains(&it.serial)));
    }
}

#[test]
fn no_spare_is_kept_while_a_guest_can_write_to_its_base() {
    let (sim, keeper) = filled();
    sim.launch("editor", "disk=['root,raw,xvda,rw']").unwrap();
    tend(&sim, &keeper, &[pattern("")], 12);
    assert!(spares(&sim).is_empty());
    assert!(keeper.describe(&sim, &pattern("")).error.unwrap().contains("editor can write"));
    sim.destroy("editor").unwrap();
    tend(&sim, &keeper, &[pattern("")], 12);
    assert_eq!(keeper.describe(&sim, &pattern("")).ready, 2);
}

#[test]
fn a_taken_spares_disk_is_no_part_of_one_that_it_has() {
    let sim = Sim::new();
    sim.take(&pattern("disk=['root,raw,xvda1,rw']"), &request()).unwrap();
    assert!(sim.disks("mine").unwrap().iter().any(|it| it.vdev == "xvdb"));
}
