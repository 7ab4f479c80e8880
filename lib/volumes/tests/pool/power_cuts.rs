//! What is left of a pool when the power fails in the middle of a change.

use volumes::protocol::{Finish, Request};
use volumes::{BLOCK, Controller, Error, Io, Origin, Outcome, Pool, UPDATES};

use crate::disk::{Disk, STALE, Step};
use crate::*;

/// This many writes between two flushes are tried in every combination.
const EXHAUSTIVE: usize = 3;

/// Calls `check` with what a power cut can leave of `steps`. Of the writes that a disk has not
/// flushed, that is every prefix, and selections in which each is absent, whole, or torn: all
/// selections of a few writes, and random ones of more. A rollback leaves one of these too.
pub fn each_power_cut(disks: &[Disk], steps: &[Step], mut check: impl FnMut(Vec<Disk>)) {
    let (flushed, mut unflushed) = (Vec::from_iter(disks.iter().map(Disk::copy)), Vec::new());
    let mut random = fastrand::Rng::with_seed(steps.len() as u64);
    for step in steps.iter().cloned().chain([Step::Flush(0)]) {
        let disk = match step {
            Step::Write(disk, offset, bytes) => {
                unflushed.push((disk, offset, bytes));
                continue;
            }
            Step::Flush(disk) => disk,
        };
        let count = unflushed.len();
        let prefixes =
            (1..=count).map(|end| Vec::from_iter((0..count).map(|at| usize::from(at < end))));
        let mut selections = Vec::from_iter(prefixes);
        if count <= EXHAUSTIVE {
            let digits =
                |number: usize| (0..count as u32).map(|at| number / 4_usize.pow(at) % 4).collect();
            selections = (1..4_usize.pow(count as u32)).map(digits).collect();
        } else {
            selections
                .extend((0..24).map(|_| Vec::from_iter((0..count).map(|_| random.usize(..4)))));
        }
        for selection in selections {
            let cut = Vec::from_iter(flushed.iter().map(Disk::copy));
            for ((disk, offset, bytes), fate) in unflushed.iter().zip(selection) {
                let sector = cut[*disk].sector as usize;
                let kept = [0..0, 0..bytes.len(), 0..sector, sector..bytes.len()][fate].clone();
                cut[*disk].put(offset + kept.start as u64, &bytes[kept]);
            }
            check(cut);
        }
        for (_, offset, bytes) in unflushed.extract_if(.., |write| write.0 == disk) {
            flushed[disk].put(offset, &bytes);
        }
    }
}

/// Each complete volume's name, length, origin, stamp's presence and content.
type State = Vec<(String, u64, Origin, bool, Content)>;

fn state(pool: &mut Pool) -> State {
    let volumes = pool.volumes(alice()).unwrap().into_iter().filter(|it| it.complete);
    volumes
        .map(|it| {
            (it.name.clone(), it.bytes, it.origin, it.stamp.is_some(), pool.content(&it.name))
        })
        .collect()
}

/// Has a volume with a snapshot, one that shares nothing, a reserved one and an unfinished one.
fn prepared(disk: Disk) -> Disk {
    let mut pool = new_pool(&disk);
    pool.put("first", 2 * BLOCK + 700);
    pool.ask(&snapshot("first", "then")).unwrap();
    pool.write("first", BLOCK, &[1; 512]);
    pool.ask(&create("sparse", 1 << 40)).unwrap();
    pool.write("sparse", 5 << 30, &[2; 512]);
    pool.ask(&reserve("kept", 700)).unwrap();
    assert!(pool.import(alice(), "half", MIB, &pattern(300_000)[..]).is_err());
    disk.copy()
}

#[test]
fn a_power_cut_at_any_point_of_a_request_leaves_the_old_volumes_or_the_new() {
    let prepared = prepared(Disk::used(16));
    let mut pool = Pool::open(prepared.copy()).unwrap();
    let both = pairs(&[("first", "one"), ("sparse", "other")]);
    let finish = Finish { bytes: Some(70_000), ..Finish::of(&pool.volume("half")) };
    for request in [
        create("new", 5000),
        create("half", 5000),
        reserve("new", 2 * BLOCK),
        create(UPDATES, 2 * BLOCK),
        clone("first", "copy"),
        Request::Copy { pairs: both, read_only: true, complete: true },
        revert("first", "then"),
        Request::Revert { pairs: pairs(&[("then", "first"), ("half", "sparse")]), consume: true },
        Request::Rename { volume: pool.volume("first").handle(), name: "renamed".into() },
        Request::Finish { volumes: vec![finish] },
        Request::SetOrigin { volume: pool.volume("first").handle(), origin: Origin::written("a") },
        resize("first", MIB),
        resize("kept", 2 * BLOCK),
        pool.deletion("then"),
        pool.deletion("sparse"),
    ] {
        let disk = prepared.copy();
        let mut pool = Pool::open(disk.clone()).unwrap();
        let before = state(&mut pool);
        pool.repeat(&request);
        let (after, used) = (state(&mut pool), pool.used());
        assert!(before != after);
        each_power_cut(std::slice::from_ref(&prepared), &disk.steps.take(), |cut| {
            let mut pool = Pool::open(cut[0].clone()).unwrap();
            let found = state(&mut pool);
            assert!(found == before || found == after, "{request:?}");
            pool.repeat(&request);
            assert!(state(&mut pool) == after && pool.used() == used, "{request:?} repeated");
            pool.empty();
        });
    }
}

/// A write that has had no reply may have changed any of its sectors, and no others.
fn assert_between(found: &State, before: &State, after: &State) {
    assert_eq!(found.len(), before.len());
    for ((found, before), after) in found.iter().zip(before).zip(after) {
        assert!(!found.3 || found.4 == before.4, "{} keeps a stamp that is wrong", found.0);
        let zeros = vec![0; BLOCK as usize];
        for offset in [found, before, after].into_iter().flat_map(|it| it.4.keys()) {
            let [new, one, other] =
                [found, before, after].map(|it| it.4.get(offset).unwrap_or(&zeros).chunks(512));
            let is_either = |(new, (one, other)): (&[u8], (&[u8], &[u8]))| {
                one.starts_with(new)
                    || other.starts_with(new)
                    || new.starts_with(one)
                    || new.starts_with(other)
            };
            assert!(new.zip(one.zip(other)).all(is_either), "{} at {offset}", found.0);
        }
    }
}

fn write_batch(pool: &mut Pool, writes: &[(&str, u64, u64)]) {
    let mut buffers =
        Vec::from_iter(writes.iter().zip(10..).map(|(it, byte)| vec![byte; it.2 as usize]));
    let io = |(&(name, offset, _), data)| Io { volume: pool.key(name), write: true, offset, data };
    let mut requests =
        Vec::from_iter(writes.iter().zip(buffers.iter_mut().map(|it| &mut it[..])).map(io));
    pool.serve_all(alice(), &mut requests).unwrap();
}

#[test]
fn a_power_cut_at_any_point_of_a_write_or_discard_harms_nothing_else_and_shows_no_old_bytes() {
    let changes: [fn(&mut Pool); 9] = [
        |pool| write_batch(pool, &[("sparse", 9 << 30, 1024)]),
        |pool| write_batch(pool, &[("sparse", 0, BLOCK)]),
        // These three blocks are in two nodes of the map.
        |pool| write_batch(pool, &[("sparse", 503 * BLOCK - 512, BLOCK + 1024)]),
        |pool| write_batch(pool, &[("first", 512, 1024)]),
        |pool| write_batch(pool, &[("first", 0, BLOCK + 512)]),
        // The first leaves the block to the second, but only once it is committed.
        |pool| write_batch(pool, &[("left", 0, 512), ("right", 1024, 512)]),
        |pool| write_batch(pool, &[("stamped", 0, 512)]),
        |pool| assert_eq!(pool.trim("first", 512..2 * BLOCK + 512), Outcome::Done),
        |pool| assert_eq!(pool.trim("stamped", 0..BLOCK), Outcome::Done),
    ];
    for disk in [Disk::used(16), Disk { sector: 4096, has_write_zeroes: false, ..Disk::used(16) }] {
        let prepared = prepared(disk);
        let mut pool = Pool::open(prepared.clone()).unwrap();
        ["left", "stamped"].into_iter().for_each(|name| pool.put(name, BLOCK));
        pool.ask(&clone("left", "right")).unwrap();
        pool.ask(&snapshot("stamped", "gone")).unwrap();
        pool.delete(alice(), "gone").unwrap();
        // Free blocks that were zeroed in an earlier life may hold anything by now.
        let data = prepared.find(|piece| piece != [0; 4096]).into_iter().rfind(|at| *at < 8 * MIB);
        let free = (data.unwrap() + 1).next_multiple_of(BLOCK);
        prepared.put(free, &vec![STALE; (8 * MIB - free) as usize]);
        for change in changes {
            let disk = prepared.copy();
            let mut pool = Pool::open(disk.clone()).unwrap();
            let before = state(&mut pool);
            change(&mut pool);
            let (after, steps) = (state(&mut pool), disk.steps.take());
            assert!(before != after && matches!(steps.last(), Some(Step::Flush(_))));
            assert!(state(&mut Pool::open(disk).unwrap()) == after);
            each_power_cut(std::slice::from_ref(&prepared), &steps, |cut| {
                let mut pool = Pool::open(cut[0].clone()).unwrap();
                assert_between(&state(&mut pool), &before, &after);
                change(&mut pool);
                assert!(state(&mut pool) == after);
                pool.empty();
            });
        }
    }
}

#[test]
fn a_power_cut_during_a_checkpoint_or_the_repair_after_it_loses_nothing() {
    let disk = prepared(Disk::used(16));
    let mut pool = Pool::open(disk.clone()).unwrap();
    let (start, before, steps) = (0..)
        .map(|number| {
            let (start, before) = (disk.copy(), state(&mut pool));
            pool.ask(&create(&format!("v{number}"), 1)).unwrap();
            (start, before, disk.steps.take())
        })
        .find(|(.., steps)| steps.len() > 10)
        .unwrap();
    let (after, mut second_cuts) = (state(&mut pool), 0);
    each_power_cut(&[start], &steps, |cut| {
        let left = cut[0].copy();
        let found = state(&mut Pool::open(cut[0].clone()).unwrap());
        assert!(found == before || found == after);
        // A repair rewrites the whole log, so only the first few are cut in turn.
        if cut[0].steps.borrow().len() > 100 && second_cuts < 1 {
            second_cuts += 1;
            each_power_cut(&[left], &cut[0].steps.take(), |again| {
                assert!(state(&mut Pool::open(again[0].clone()).unwrap()) == found);
            });
        }
    });
    assert!(second_cuts > 0);
}

#[test]
fn a_power_cut_while_a_disk_joins_or_a_write_spans_two_loses_nothing() {
    let first = Disk::used(8);
    let second = Disk { number: 1, steps: first.steps.clone(), ..Disk::used(8) };
    let mut pool = new_pool(&first);
    pool.put("data", 700);
    pool.ask(&create("wide", 8 * MIB)).unwrap();
    let (before, start, _) = (state(&mut pool), [first.copy(), second.copy()], first.steps.take());
    let disks = Controller::of([first.clone(), second.clone()]);
    let mut pool = disks.init(false, None).unwrap();
    let size = pool.space(alice()).unwrap().size;
    each_power_cut(&start, &first.steps.take(), |cut| {
        let disks = Controller::of(cut);
        assert!(state(&mut disks.open().unwrap()) == before);
        assert_eq!(disks.init(false, None).unwrap().space(alice()).unwrap().size, size);
    });

    // The log is on the first disk, and these blocks are on the second.
    pool.ask(&reserve("filler", 5 * MIB)).unwrap();
    let (before, start, _) = (state(&mut pool), [first.copy(), second.copy()], first.steps.take());
    write_batch(&mut pool, &[("wide", 0, BLOCK)]);
    let (after, steps) = (state(&mut pool), first.steps.take());
    assert!(steps.iter().any(|step| matches!(step, Step::Write(1, ..))));
    each_power_cut(&start, &steps, |cut| {
        assert_between(&state(&mut Controller::of(cut).open().unwrap()), &before, &after);
    });
}

/// A rollback may leave an update in the drive's cache, where the next life finds it.
#[test]
fn what_opening_a_pool_has_read_is_flushed() {
    let disk = prepared(Disk::blank(16));
    Pool::open(disk.clone()).unwrap();
    assert!(matches!(disk.steps.take()[..], [Step::Flush(_)]));
}

#[test]
fn a_power_cut_leaves_a_disk_that_can_still_be_initialised() {
    let disk = Disk::blank(8);
    new_pool(&disk);
    each_power_cut(&[Disk::blank(8)], &disk.steps.take(), |cut| {
        assert!(matches!(Pool::open(cut[0].copy()), Ok(_) | Err(Error::Blank)));
        new_pool(&cut[0]).ask(&create("a", 1)).unwrap();
    });
}

#[test]
fn a_write_that_the_disk_refuses_maps_no_block() {
    let disk = Disk { has_write_zeroes: false, ..Disk::used(16) };
    let mut pool = new_pool(&disk);
    pool.ask(&create("data", MIB)).unwrap();
    for (bad, is_lost) in [(MIB..2 * MIB, false), (2 * MIB..16 * MIB, true)] {
        disk.unwritable.replace(bad);
        assert_eq!(pool.write("data", 0, &[1; BLOCK as usize]), Outcome::Failed);
        assert_eq!(pool.is_lost(), is_lost);
        assert!(Pool::open(disk.copy()).unwrap().content("data").is_empty());
    }
}
