//! What a guest keeps of its disk's speed beside another's floods, on a host that counts
//! instructions. In the tests' QEMU the disk of such a host takes no time.

use system_harness::{Host, part};

const REQUESTS: u32 = 600;
const ALL_DISKS: &str = "/dev/xvda /dev/xvdb /dev/xvdc /dev/xvdd";

#[track_caller]
pub fn numbers<const N: usize>(text: &str) -> [f64; N] {
    let found = Vec::from_iter(text.split_whitespace().filter_map(|word| word.parse().ok()));
    found.try_into().unwrap_or_else(|_| panic!("no {N} numbers in {text:?}"))
}

#[test]
#[ignore = "it boots a host of its own, so `make soak` runs it"]
fn a_guest_keeps_two_fifths_of_its_requests_beside_any_flood_and_half_beside_a_deletion() {
    let host = Host::lab("tests/hosts/guests").counting_instructions();
    let host = host.initrd_volume("flood", &[part("bin/block-flood")]).boot();
    let start = |name: &str, vdevs: &[&str]| {
        let with_disk = |guest: system_harness::GuestBuilder, vdev: &&str| {
            host.xoar(&["volume", "create", "--reserved", &format!("{name}-{vdev}"), "16M"]).ok();
            guest.disk(&format!("{name}-{vdev},raw,{vdev},rw"))
        };
        let mut guest =
            vdevs.iter().fold(host.guest(name).set("ramdisk='flood'"), with_disk).start();
        guest.run(&format!("await /dev/{}", vdevs.join(" /dev/"))).ok();
        guest
    };
    let (mut modest, mut flooder) =
        (start("modest", &["xvda"]), start("flooder", &["xvda", "xvdb", "xvdc", "xvdd"]));
    let work = format!("block-flood read 4096 4096 1 {REQUESTS} /dev/xvda");
    let mut seconds = || numbers::<2>(&modest.run(&work).ok())[1];
    let alone = seconds();
    println!("{alone} s alone");
    let mut kept = |beside: &str| {
        let part = alone / seconds();
        println!("{part:.2} beside {beside}");
        part
    };

    let floods = [
        ("write 4096 4096 32", "/dev/xvda"),
        ("read 1048576 1048576 4", "/dev/xvda"),
        ("write 131072 131072 32", ALL_DISKS),
    ];
    let parts = floods.map(|(load, disks)| {
        let begun =
            "before=$(cat /sys/block/xvda/stat); until [ \"$(cat /sys/block/xvda/stat)\" != \"$before\" ]; do :; done";
        flooder.run(&format!("(block-flood {load} 9999s {disks} &); {begun}")).ok();
        let part = kept(&format!("{load} on {disks}"));
        flooder.run("killall block-flood").ok();
        part
    });
    host.xoar(&["volume", "create", "--reserved", "large", "4G"]).ok();
    let freeing = || host.json(&["volume", "df"])[0]["freeing_bytes"].as_u64().unwrap();
    let deleting = std::thread::scope(|scope| {
        scope.spawn(|| host.xoar(&["volume", "delete", "large"]).ok());
        system_harness::wait_until("the deletion to begin", || freeing() > 0);
        let part = kept("a deletion");
        assert!(freeing() > 0, "the deletion ended too soon to count");
        part
    });
    // These floods take little of the one CPU for themselves, so an even share leaves more than half.
    assert!(parts[1..].iter().all(|part| *part >= 0.55), "{parts:?}");
    assert!(parts[0] >= 0.4 && deleting >= 0.5, "{parts:?} {deleting}");
}
