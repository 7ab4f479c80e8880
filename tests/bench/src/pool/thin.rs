//! A guest's requests to a thin volume, against the same to one whose blocks are all set aside.

use super::rig::Rig;

const MIB: u32 = 32;
const SMALL_REQUESTS: u32 = 1000;
/// Each is a row, the pattern of `block-load`, its count, and what it counts. The first writes each
/// block of a new volume, and the others find them all there.
const ROWS: [(&str, &str, u32, &str); 5] = [
    ("pool-thin-first-write", "write", MIB, "MiB"),
    ("pool-thin-write", "write", MIB, "MiB"),
    ("pool-thin-read", "read", MIB, "MiB"),
    ("pool-thin-random-write", "random-write", SMALL_REQUESTS, "request"),
    ("pool-thin-random-read", "random-read", SMALL_REQUESTS, "request"),
];

pub fn run(rig: &mut Rig) {
    let (size, turns) = (format!("{MIB}M"), rig.turns());
    let mut volumes = Vec::from_iter((0..turns).map(|turn| format!("thin-{turn}")));
    volumes.iter().for_each(|name| rig.volume(&["create", name, &size]));
    rig.volume(&["create", "reserved", &size, "--reserved"]);
    volumes.insert(0, "reserved".into());
    let mut guest = rig.guest(&volumes);
    for (row, pattern, count, per) in ROWS {
        let mut load = |disk: usize| {
            let letter = char::from(b'a' + disk as u8);
            guest.run(&format!("block-load /dev/xvd{letter} {pattern} {count}")).ok();
        };
        let costs = [rig.cost(count, |turn| load(1 + turn)), rig.cost(count, |_| load(0))];
        rig.record(row, per, costs);
    }
}
