//! What each request does, and what it refuses.

use volumes::protocol::{Finish, MAX_REPLY, Page, Range, encode};
use volumes::{MAX_BYTES, MAX_TOGETHER, MAX_VOLUMES, Medium, Origin, Stamp, UPDATES};

use crate::disk::STALE;
use crate::*;

#[test]
fn a_new_grown_or_discarded_range_never_shows_earlier_bytes() {
    for (sector, has_write_zeroes) in [(512, true), (4096, false)] {
        let mut pool = new_pool(&Disk { sector, has_write_zeroes, ..Disk::used(16) });
        for (name, request) in [
            ("thin", create("thin", 700)),
            ("thick", reserve("thick", 700)),
            (UPDATES, create(UPDATES, 700)),
        ] {
            pool.ask(&request).unwrap();
            assert_eq!(pool.get(name), [0; 700]);
        }
        for name in ["thin", "thick"] {
            assert_eq!(pool.write(name, 0, &[1; 512]), Outcome::Done);
            pool.ask(&resize(name, MIB + 1)).unwrap();
            assert!(pool.get(name)[512..] == [0; MIB as usize - 511]);
        }
        pool.put("data", 5 * BLOCK);
        assert_eq!(pool.trim("data", 512..3 * BLOCK + 512), Outcome::Done);
        let mut expected = pattern(5 * BLOCK as usize);
        expected[512..3 * BLOCK as usize + 512].fill(0);
        assert!(pool.get("data") == expected);
        assert_eq!(pool.volume("data").mapped_bytes, 3 * BLOCK);
    }
}

/// The disk does the read first, as a real one may.
#[test]
fn a_read_beside_the_first_write_of_a_block_never_sees_the_disks_old_bytes() {
    for (has_write_zeroes, outcome) in [(true, Outcome::Done), (false, Outcome::Later)] {
        let mut pool = new_pool(&Disk { has_write_zeroes, ..Disk::used(16) });
        pool.ask(&create("data", MIB)).unwrap();
        let (volume, mut new, mut found) = (pool.key("data"), [1; BLOCK as usize], [STALE; 512]);
        let write = Io { volume, write: true, offset: 0, data: &mut new };
        let read = Io { volume, write: false, offset: 512, data: &mut found };
        assert_eq!(pool.serve(&mut [write, read]), [Outcome::Done, outcome]);
        assert!(outcome == Outcome::Later || !found.contains(&STALE));
    }
}

#[test]
fn a_snapshot_keeps_its_bytes_takes_no_room_and_takes_no_write() {
    let mut pool = new_pool(&Disk::used(16));
    pool.put("disk", 600_001);
    let used = pool.used();
    pool.ask(&snapshot("disk", "monday")).unwrap();
    pool.ask(&clone("monday", "copy")).unwrap();
    assert_eq!(pool.used(), used);
    assert_eq!(pool.write("disk", 512, &[0; 512]), Outcome::Done);
    assert_eq!(pool.write("monday", 512, &[0; 512]), Outcome::Failed);
    assert_eq!(pool.trim("monday", 0..BLOCK), Outcome::Failed);
    for refused in [resize("monday", MIB), revert("monday", "disk")] {
        assert_eq!(pool.ask(&refused), Err(Error::ReadOnly("monday".into())));
    }
    assert!(pool.get("monday") == pattern(600_001) && pool.get("copy") == pattern(600_001));
    assert!(pool.get("disk") != pattern(600_001));
    let changed = Range { offset: 0, bytes: BLOCK, mapped: true };
    assert_eq!(pool.all_ranges(alice(), "disk", Some("monday")), Ok(vec![changed]));
    pool.repeat(&revert("disk", "monday"));
    assert!(pool.get("disk") == pattern(600_001) && pool.used() == used);
}

#[test]
fn a_stamp_follows_the_content_and_goes_with_any_change() {
    let mut pool = new_pool(&Disk::blank(16));
    pool.put("disk", MIB);
    assert_eq!(pool.volume("disk").stamp, None);
    pool.ask(&snapshot("disk", "monday")).unwrap();
    let stamp = pool.volume("monday").stamp.unwrap();
    assert_eq!(stamp.to_string().parse(), Ok(stamp));
    let changes: [fn(&mut Pool); 3] = [
        |pool| _ = pool.write("disk", 0, &[1; 512]),
        |pool| _ = pool.trim("disk", 0..BLOCK),
        |pool| _ = pool.ask(&resize("disk", 2 * MIB)),
    ];
    for change in changes {
        assert_eq!(pool.volume("disk").stamp, Some(stamp));
        change(&mut pool);
        assert_eq!(pool.volume("disk").stamp, None);
        pool.ask(&revert("disk", "monday")).unwrap();
    }
    let copy =
        Request::Copy { pairs: pairs(&[("disk", "next")]), read_only: false, complete: false };
    pool.ask(&copy).unwrap();
    let (stamp, volume) = (Some(Stamp([7; 16])), pool.volume("next").handle());
    let volumes = vec![Finish { volume, bytes: Some(70_001), stamp, read_only: true }];
    pool.ask(&Request::Finish { volumes }).unwrap();
    let next = pool.volume("next");
    assert_eq!((next.stamp, next.read_only, next.mapped_bytes), (stamp, true, 2 * BLOCK));
    pool.ask(&clone("next", "grown")).unwrap();
    pool.ask(&resize("grown", MIB)).unwrap();
    assert!(pool.get("grown") == [pattern(70_001), vec![0; MIB as usize - 70_001]].concat());
}

#[test]
fn a_request_for_several_volumes_changes_all_or_none() {
    let mut pool = new_pool(&Disk::blank(16));
    ["a", "b", "c"].into_iter().zip(1..).for_each(|(name, bytes)| pool.put(name, bytes));
    let copy = |names| Request::Copy { pairs: pairs(names), read_only: true, complete: true };
    let commit = |names| Request::Revert { pairs: pairs(names), consume: true };
    let before = pool.volumes(alice());
    for (request, error) in [
        (copy(&[("a", "x"), ("b", "c")]), Error::Exists("c".into())),
        (copy(&[("a", "x"), ("y", "z")]), Error::NotFound("y".into())),
        (copy(&[("a", "x"), ("b", "x")]), Error::Twice("x".into())),
        (copy(&[("a", "x"); MAX_TOGETHER + 1]), Error::TooManyTogether),
        (commit(&[("a", "b"), ("y", "c")]), Error::NotFound("y".into())),
        (commit(&[("a", "b"), ("a", "c")]), Error::Twice("a".into())),
        (commit(&[("a", "a")]), Error::Twice("a".into())),
    ] {
        assert_eq!(pool.ask(&request), Err(error));
        assert_eq!(pool.volumes(alice()), before);
    }
}

#[test]
fn an_interrupted_import_is_not_usable_and_can_be_made_again() {
    let disk = Disk::blank(8);
    assert!(new_pool(&disk).import(alice(), "image", 2 * MIB, &pattern(400_000)[..]).is_err());
    let mut pool = Pool::open(disk).unwrap();
    assert_eq!(pool.ask(&clone("image", "copy")), Err(Error::Incomplete("image".into())));
    pool.put("image", 2 * MIB);
    assert_eq!(pool.ask(&create("image", 1)), Err(Error::Exists("image".into())));
}

#[test]
fn a_deleted_volume_leaves_none_of_its_bytes_on_the_disk() {
    let disk = Disk::blank(64);
    let mut pool = new_pool(&disk);
    let secrets = || disk.find(|piece| piece.starts_with(&[9; 512])).len() as u64 * 4096;
    // An import that is replaced, a discard and a revert all give blocks up.
    assert!(pool.import(alice(), "secret", MIB, &[9; 600_000][..]).is_err());
    pool.import(alice(), "secret", 20 * MIB, &vec![9; 20 << 20][..]).unwrap();
    pool.trim("secret", 0..MIB);
    pool.ask(&snapshot("secret", "then")).unwrap();
    pool.write("secret", 0, &[9; 4096]);
    pool.ask(&revert("secret", "then")).unwrap();
    pool.delete(alice(), "secret").unwrap();
    assert_eq!(secrets(), 19 * MIB);

    let delete = pool.deletion("then");
    let first = pool.apply(alice(), 1, &delete, &Busy(Use::Unused));
    assert_eq!(first, Ok(Progress::Unfinished { bytes_left: 19 * MIB }));
    pool.reclaim().unwrap();
    let mut pool = Pool::open(disk.clone()).unwrap();
    assert_eq!(pool.volumes(alice()), Ok(vec![]));
    assert_eq!((secrets(), pool.space(alice()).unwrap().freeing), (3 * MIB, 3 * MIB));
    pool.ask(&delete).unwrap();
    assert_eq!((secrets(), pool.used()), (0, 0));
}

#[test]
fn whatever_gets_the_content_of_a_private_file_is_private() {
    let disk = Disk::blank(8);
    let mut pool = new_pool(&disk);
    ["key", "disk", "other"].iter().for_each(|name| pool.put(name, 700));
    let volume = pool.volume("key").handle();
    for request in [
        Request::SetOrigin { volume: volume.clone(), origin: Origin::PRIVATE },
        clone("key", "copy"),
        revert("disk", "copy"),
        revert("key", "other"),
        Request::Rename { volume, name: "renamed".into() },
    ] {
        pool.ask(&request).unwrap();
    }
    let mut pool = Pool::open(disk).unwrap();
    let is_private = |name| pool.volume(name).origin == Origin::PRIVATE;
    assert_eq!(["renamed", "copy", "disk", "other"].map(is_private), [true, true, true, false]);
}

#[test]
fn a_volume_remembers_its_path_and_its_clone_has_none() {
    let (disk, origin) = (Disk::blank(8), Origin::written("/xen/elm/disk"));
    let mut pool = new_pool(&disk);
    pool.put("disk", 700);
    let volume = pool.volume("disk").handle();
    for request in [
        Request::SetOrigin { volume: volume.clone(), origin },
        clone("disk", "copy"),
        revert("disk", "copy"),
        resize("disk", MIB + 1),
    ] {
        pool.ask(&request).unwrap();
    }
    let mut pool = Pool::open(disk).unwrap();
    let found = ["disk", "copy"].map(|name| pool.volume(name)).map(|it| (it.origin, it.bytes));
    assert_eq!(found, [(origin, MIB + 1), (Origin::default(), 700)]);
    let rename = |name: &str| Request::Rename { volume: volume.clone(), name: name.into() };
    assert_eq!(pool.ask(&rename("copy")), Err(Error::Exists("copy".into())));
    pool.ask(&rename("other")).unwrap();
    assert_eq!(
        (pool.volume("other").origin, pool.volumes(alice()).unwrap().len()),
        (Origin::default(), 2)
    );
}

#[test]
fn a_part_of_a_large_sector_is_written_without_harm_to_the_rest() {
    let (mut expected, mut disk) = (pattern(16 << 10), Disk { sector: 4096, ..Disk::blank(4) });
    disk.put(0, &expected);
    for (first, count) in (0..16).flat_map(|first| (1..=16).map(move |count| (first, count))) {
        let (offset, new) = (first * 512, vec![(first * 16 + count) as u8; count * 512]);
        let mut old = new.clone();
        disk.read_part(offset as u64, &mut old).unwrap();
        assert!(old == expected[offset..][..new.len()]);
        disk.write_part(offset as u64, &new).unwrap();
        expected[offset..][..new.len()].copy_from_slice(&new);
        assert!(disk.get(0, expected.len()) == expected);
    }
}

#[test]
fn another_owner_can_neither_see_nor_touch_a_volume() {
    let mut pool = new_pool(&Disk::blank(8));
    pool.put("secret", 100);
    pool.run(bob(), &create("own", 1)).unwrap();
    let (secret, own) = (pool.volume("secret"), pool.find(bob(), "own").unwrap().1);
    let list = Answer::List(Page { items: vec![own.clone()], next: None });
    assert_eq!(pool.run(bob(), &Request::List { from: 0 }), Ok(list));
    for request in [
        Request::Find { name: "secret".into() },
        clone("secret", "copy"),
        revert("own", "secret"),
        revert("secret", "own"),
        resize("secret", 200),
        Request::Finish { volumes: vec![Finish::of(&secret)] },
        Request::Rename { volume: secret.handle(), name: "mine".into() },
        Request::Ranges { volume: own.handle(), since: Some(secret.handle()), from: 0 },
        Request::Unreserve { name: "secret".into() },
    ] {
        assert_eq!(pool.run(bob(), &request), Err(Error::NotFound("secret".into())));
    }
    pool.run(bob(), &Request::Delete { volume: secret.handle(), wait: true }).unwrap();
    pool.apply(bob(), secret.id, &create("secret", 1), &Busy(Use::Unused)).unwrap();
    assert_eq!(pool.get("secret"), pattern(100));
}

#[test]
fn a_volume_in_use_can_be_copied_and_grown_and_nothing_else() {
    let mut pool = new_pool(&Disk::blank(8));
    pool.put("a", 100);
    for (id, request) in (1..).zip([snapshot("a", "b"), clone("a", "c"), resize("a", 200)]) {
        pool.apply(alice(), id, &request, &Busy(Use::Write)).unwrap();
    }
    let rename = Request::Rename { volume: pool.volume("a").handle(), name: "d".into() };
    for request in [pool.deletion("a"), revert("a", "b"), rename] {
        assert_eq!(
            pool.apply(alice(), 9, &request, &Busy(Use::Read)),
            Err(Error::InUse("a".into()))
        );
    }
}

#[test]
fn limits_are_refused() {
    let mut pool = new_pool(&Disk::large(1));
    for name in ["", "a/b", "-a", "..", "a b", "é", &"x".repeat(37)] {
        assert!(matches!(pool.ask(&create(name, 1)), Err(Error::BadName(_))), "{name}");
    }
    assert_eq!(pool.ask(&create("a", 0)), Err(Error::Empty));
    assert_eq!(pool.ask(&create("a", MAX_BYTES + 1)), Err(Error::TooLarge));
    assert!(matches!(pool.ask(&reserve("a", MAX_BYTES)), Err(Error::Full { .. })));
    pool.ask(&create("a", MAX_BYTES)).unwrap();
    assert_eq!(pool.write("a", MAX_BYTES - 512, &[1; 512]), Outcome::Done);
    assert_eq!(pool.write("a", MAX_BYTES, &[1; 512]), Outcome::Failed);
    assert_eq!(pool.ask(&resize("a", u64::MAX)), Err(Error::TooLarge));
    assert!(matches!(pool.ask(&resize("a", 5)), Err(Error::WouldShrink { .. })));

    let names = Vec::from_iter((1..MAX_VOLUMES).map(|number| format!("{number:036}")));
    for names in names.chunks(MAX_TOGETHER) {
        let pairs = names.iter().map(|name| Pair::new("a", name)).collect();
        let reply = pool.ask(&Request::Copy { pairs, read_only: true, complete: true });
        assert!(reply.is_ok() && encode(&reply).len() <= MAX_REPLY);
    }
    assert_eq!(pool.ask(&create("b", 1)), Err(Error::TooMany));
    pool.run(bob(), &create("b", 1)).unwrap();
    assert!(encode(&pool.ask(&Request::List { from: 0 })).len() <= MAX_REPLY);
    assert_eq!(pool.volumes(alice()).unwrap().len(), MAX_VOLUMES);
    let finish = Finish {
        bytes: Some(MAX_BYTES),
        stamp: Some(Stamp([255; 16])),
        ..Finish::of(&pool.volume(&names[0]))
    };
    let request = Request::Finish { volumes: vec![finish; MAX_TOGETHER] };
    assert!(serde_json::to_vec(&request).unwrap().len() <= MAX_REPLY);
    pool.empty();
}

#[test]
fn a_disk_is_written_only_on_request_and_other_data_is_refused() {
    let blank = Disk::blank(4);
    assert_eq!(Pool::open(blank.clone()).err(), Some(Error::Blank));
    assert!(blank.steps.borrow().is_empty());

    for (offset, disk) in [(1080, Disk::blank(4)), (4 * MIB - 1, Disk::blank(4))] {
        disk.put(offset, &[0x53]);
        assert_eq!(Pool::open(disk.clone()).err(), Some(Error::Foreign));
        assert_eq!(Pool::format(disk.clone(), false).err(), Some(Error::Foreign));
        assert!(disk.steps.borrow().is_empty());
        Pool::format(disk.clone(), true).unwrap().put("kept", 1);
        assert_eq!(Pool::format(disk, true).unwrap().get("kept"), [1]);
    }
}
