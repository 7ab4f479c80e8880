//! How owners divide a pool, and what happens when a share is full.

use volumes::Policy;

use crate::*;

const FULL: Outcome = Outcome::Full { is_freeing: false };

fn policy(quotas: [Option<u64>; 2], overcommit: bool) -> Policy {
    Policy { quotas: [alice(), bob()].into_iter().zip(quotas).collect(), overcommit }
}

/// Writes a new volume until that pauses, and returns the bytes that it has taken.
fn fill(pool: &mut Pool, owner: Owner, name: &str) -> u64 {
    pool.run(owner, &create(name, 1 << 30)).unwrap();
    let volume = pool.find(owner, name).unwrap().0;
    let pauses = |offset: &u64| {
        let outcome =
            pool.serve(&mut [Io { volume, write: true, offset: *offset, data: &mut [3; 512] }])[0];
        assert!([Outcome::Done, FULL].contains(&outcome));
        outcome == FULL
    };
    (0..).step_by(BLOCK as usize).find(pauses).unwrap()
}

#[test]
fn a_full_share_stops_its_own_new_blocks_and_nothing_else() {
    let disk = Disk { is_recording: false, ..Disk::blank(66) };
    let mut pool = new_pool(&disk);
    pool.policy = policy([None, None], false);
    pool.ask(&reserve("state", MIB)).unwrap();
    pool.put("base", MIB);
    let space = pool.space(alice()).unwrap();
    assert_eq!((space.size, space.share), (56 * MIB, 28 * MIB));
    assert_eq!(fill(&mut pool, alice(), "greedy"), 26 * MIB - BLOCK);

    assert_eq!(pool.write("state", 0, &[1; 512]), Outcome::Done);
    assert_eq!(pool.write("greedy", 512, &[1; 512]), Outcome::Done);
    pool.ask(&snapshot("base", "backup")).unwrap();
    assert_eq!(pool.write("base", 0, &[1; 512]), FULL);
    assert!(pool.get("base") == pattern(MIB as usize));
    assert!(matches!(pool.ask(&reserve("more", MIB)), Err(Error::Full { .. })));
    assert_eq!(fill(&mut pool, bob(), "other"), 28 * MIB - BLOCK);

    assert_eq!(pool.trim("greedy", 0..2 * BLOCK), Outcome::Done);
    assert_eq!(pool.write("base", 0, &[1; 512]), Outcome::Done);
    pool.empty();
    assert_eq!(fill(&mut pool, alice(), "again"), 28 * MIB - BLOCK);
}

#[test]
fn quotas_add_up_to_no_more_than_the_pool_unless_it_is_overcommitted() {
    let mut pool = new_pool(&Disk::blank(66));
    for (quotas, overcommit, shares) in [
        ([Some(6), None], false, [6, 50]),
        ([Some(6), Some(8)], false, [6, 8]),
        ([Some(48), Some(16)], false, [42, 14]),
        ([Some(48), Some(16)], true, [48, 16]),
        ([Some(99), None], true, [56, 56]),
    ] {
        pool.policy = policy(quotas.map(|quota| quota.map(|mib: u64| mib * MIB)), overcommit);
        assert_eq!([alice(), bob()].map(|owner| pool.space(owner).unwrap().share / MIB), shares);
    }
    // What a Toolstack has left behind counts against nobody's share in particular.
    pool.run(Owner::named("gone"), &reserve("left", 6 * MIB - BLOCK)).unwrap();
    pool.policy = policy([None, None], false);
    assert_eq!(pool.space(alice()).unwrap().share / MIB, 25);
}

#[test]
fn an_overcommitted_pool_that_is_full_can_still_be_emptied() {
    let mut pool = new_pool(&Disk { is_recording: false, ..Disk::blank(34) });
    pool.policy = policy([None, None], true);
    pool.ask(&create("late", MIB)).unwrap();
    assert!(fill(&mut pool, bob(), "all") > 27 * MIB);
    assert_eq!(pool.write("late", 0, &[1; 512]), FULL);
    assert_eq!(pool.levels(), Ok(vec![0, 19]));
    pool.delete(bob(), "all").unwrap();
    assert_eq!(pool.write("late", 0, &[1; 512]), Outcome::Done);
}

#[test]
fn copying_maps_by_discards_cannot_take_more_than_a_share() {
    let mut pool = new_pool(&Disk { is_recording: false, ..Disk::blank(66) });
    pool.policy = policy([Some(MIB), None], false);
    fill(&mut pool, alice(), "base");
    let stops = |number: &u32| {
        pool.ask(&clone("base", &number.to_string())).unwrap();
        pool.trim(&number.to_string(), 0..BLOCK) == FULL
    };
    assert!((0..1000).find(stops).is_some() && pool.used() <= 2 * MIB);
}

#[test]
fn pages_that_one_owner_has_turned_into_maps_come_out_of_its_own_share() {
    let mut pool = new_pool(&Disk { is_recording: false, ..Disk::blank(34) });
    pool.policy = policy([None, None], false);
    let share = pool.space(bob()).unwrap().share;
    pool.put("base", 2 * BLOCK);
    let stops = |number: &u32| {
        pool.ask(&clone("base", &number.to_string())).unwrap();
        pool.trim(&number.to_string(), 0..BLOCK) == FULL
    };
    (0..).find(stops).unwrap();
    pool.empty();
    assert!(pool.space(alice()).unwrap().share < share / 2);
    assert_eq!(pool.space(bob()).unwrap().share, share);
    fill(&mut pool, alice(), "greedy");
    assert!(fill(&mut pool, bob(), "other") >= share - 2 * BLOCK);
}
