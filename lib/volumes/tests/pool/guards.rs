//! The ranges that a guest may not read.

use volumes::Guard;

use crate::*;

fn guard(pool: &mut Pool, name: &str, content: &[u8]) -> Result<Guard, Error> {
    pool.import(alice(), name, content.len() as u64, content).unwrap();
    Guard::open(pool, alice(), name)
}

#[test]
fn a_guard_forbids_exactly_its_ranges_and_its_first_refusal_outlasts_a_rollback() {
    let disk = Disk::used(16);
    let pool = &mut new_pool(&disk);
    let guard = guard(pool, "guard", &Guard::encode(&[(1024..2048, 0), (8192..9216, 5)])).unwrap();
    let reads = [0..1024, 512..1536, 2048..8192, 4096..MIB, 9216..MIB];
    assert_eq!(reads.map(|read| guard.forbids(&read)), [None, Some(0), None, Some(5), None]);

    assert_eq!(Guard::refusal(&pool.volume("guard")), None);
    [0, 5].into_iter().for_each(|tag| guard.note(pool, tag).unwrap());
    assert_eq!(Guard::refusal(&Pool::open(disk.copy()).unwrap().volume("guard")), Some(0));
    assert!(Guard::open(pool, bob(), "guard").is_err(), "another tenant's");
}

#[test]
fn a_guard_that_is_none_is_refused_and_never_read_as_empty() {
    let pool = &mut new_pool(&Disk::used(16));
    let many = Vec::from_iter((0..9000).map(|at| (2 * at..2 * at + 1, 0)));
    let whole = Guard::encode(&many[..100]);
    let contents = [
        &[0; 512][..],
        &whole[..512],
        &Guard::encode(&[(5..9, 0), (1..2, 0)]),
        &Guard::encode(&many),
    ];
    for (index, content) in contents.into_iter().enumerate() {
        assert!(guard(pool, &format!("guard-{index}"), content).is_err(), "{index}");
    }
}
