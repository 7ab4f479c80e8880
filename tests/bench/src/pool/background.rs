//! A guest's small requests in a second during each kind of work on other volumes, against those on
//! a host that does nothing else. The guest's clock advances with the host's instructions.

use std::time::Duration;

use system_harness::Guest;
use workloads::{Figure, number_after};
use xoar_lab::icount::NANOSECONDS_PER_INSTRUCTION;

use super::rig::Rig;
use crate::results::Side;

const MIB: u32 = 8;
/// Zeroing is much quicker than a transfer, so it gets more to do.
const ZEROED: &str = "128M";
const COPIES: usize = 5;
const ALONE: Duration = Duration::from_secs(10);

/// Returns the requests and the seconds since the last lap.
fn lap(guest: &mut Guest) -> [f64; 2] {
    guest.type_line("lap");
    let report = guest.expect("@end");
    ["@requests", "@seconds"].map(|label| number_after(&report, label))
}

/// Returns the requests in a second while `work` runs.
fn rate(guest: &mut Guest, work: impl FnOnce()) -> f64 {
    lap(guest);
    work();
    let [requests, seconds] = lap(guest);
    requests / seconds
}

/// An idle host's clock follows real time, so waits for a slow emulator would flatter every row.
/// This counts only the time of the CPU.
fn rate_alone(rig: &Rig, guest: &mut Guest) -> f64 {
    lap(guest);
    let before = rig.xoar.instructions();
    std::thread::sleep(ALONE);
    let [requests, _] = lap(guest);
    let nanoseconds = (rig.xoar.instructions() - before) * NANOSECONDS_PER_INSTRUCTION;
    requests / (nanoseconds as f64 / 1e9)
}

pub fn run(rig: &mut Rig) {
    let (file, copy) = (rig.file(MIB), rig.xoar.file("copy.img", ""));
    let folder = rig.xoar.path("backups");
    rig.volume(&["import", "busy", &file]);
    let mut guest = rig.guest(&["busy".into()]);
    let config = rig.xoar.file("other.cfg", "name='other'; kernel='hello'; disk=['other,,xvda']");
    rig.xoar.xoar(&["define", &config]).ok();
    guest.begin("block-load /dev/xvda mixed </dev/hvc0");
    rate(&mut guest, || ());

    let alone = rate_alone(rig, &mut guest);
    let copies =
        |verb| (0..COPIES).for_each(|n| rig.volume(&[verb, "other", &format!("{verb}-{n}")]));
    let kinds: [(&str, &dyn Fn()); 8] = [
        ("import", &|| rig.volume(&["import", "other", &file])),
        ("export", &|| rig.volume(&["export", "other", &copy])),
        ("snapshot", &|| copies("snapshot")),
        ("clone", &|| copies("clone")),
        ("backup", &|| drop(rig.xoar.xoar(&["backup", "other", &folder]).ok())),
        ("recover", &|| drop(rig.xoar.xoar(&["recover", &folder, "--name", "again"]).ok())),
        ("reserve", &|| rig.volume(&["create", "zeroed", ZEROED, "--reserved"])),
        ("delete", &|| rig.volume(&["delete", "zeroed"])),
    ];
    let rates = kinds.map(|(kind, work)| (kind, rate(&mut guest, work)));
    guest.type_line("stop");
    guest.finish().ok();
    for (kind, beside) in rates {
        for (side, value) in [(Side::Xoar, beside), (Side::Stock, alone)] {
            rig.results.add(side, Figure::rate(format!("pool-beside-{kind}"), value, "requests/s"));
        }
    }
}
