//! The Builder: it starts afresh after each build, and leaves a whole domain or none.

use system_harness::{wait_for, wait_until};

use crate::{HOST, unikernel};

#[test]
fn the_builder_rolls_back_after_each_build_and_each_refusal() {
    let before = HOST.restarts("builder");
    unikernel("built", "hello").create(&[]).ok();
    wait_until("a rollback", || HOST.restarts("builder") > before);
    HOST.xoar(&["destroy", "built"]).ok();

    let before = HOST.restarts("builder");
    let message = unikernel("refused", "cut").create(&[]).fails();
    assert!(message.contains("cut short"), "{message}");
    wait_until("a rollback", || HOST.restarts("builder") > before);
    let rollbacks = &HOST.service("builder")["rollbacks"];
    assert_eq!(rollbacks["last_cause"], "self");
}

#[test]
fn too_little_memory_is_refused_with_the_figure() {
    let message = unikernel("tight", "hello").set("ramdisk='slow'").create(&[]).fails();
    assert!(message.contains("need 66 MiB"), "{message}");
    let message = unikernel("vast", "hello").set("memory=100000").create(&[]).fails();
    assert!(message.contains("not enough"), "{message}");
    assert_eq!(HOST.guest_names(), [""; 0]);
}

#[test]
fn a_fresh_builder_destroys_a_half_built_domain() {
    const MIB: u64 = 256;
    let before = HOST.free_kib();
    let guest = unikernel("half", "hello").set("ramdisk='slow'").set(&format!("memory={MIB}"));
    let message = std::thread::scope(|scope| {
        let create = scope.spawn(|| guest.create(&[]).fails());
        // The Builder runs only between a release and the next hold, so it cannot get far.
        wait_for("the domain to get its memory", || {
            HOST.xoar(&["service", "hold", "builder"]).ok();
            let begun = HOST.free_kib() + MIB * 512 < before;
            HOST.xoar(&["service", "release", "builder"]).ok();
            begun.then_some(())
        });
        HOST.xoar(&["service", "restart", "builder"]).ok();
        create.join().expect("the create fails")
    });
    assert!(message.contains("Builder was restarted"), "{message}");
    HOST.wait_for_serial("(builder) destroyed the half-built domain");
    wait_until("its memory to be free", || HOST.free_kib() + 1024 > before);
    assert_eq!(HOST.guest_names(), [""; 0]);

    unikernel("half", "hello").create(&[]).ok();
    HOST.xoar(&["destroy", "half"]).ok();
}

#[test]
fn linux_finds_several_vcpus_and_memory_above_4_gib() {
    let mut guest = HOST.guest("wide").set("vcpus=2").set("memory=3200").start();
    assert_eq!(guest.run("cat /sys/devices/system/cpu/online").ok(), "0-1");
    assert_eq!(
        guest.run("grep 'System RAM' /proc/iomem | tail -n 1").ok(),
        "100000000-107ffffff : System RAM"
    );
}
