//! Resizing guests while they run, and their weights, caps and affinities.

use system_harness::{Guest, GuestBuilder, Output, Value, wait_until};

use crate::HOST;

/// What udev does in a guest that has a rule for new CPUs.
const START_SECOND_CPU: &str = "cpu=/sys/devices/system/cpu/cpu1; \
    until echo 1 >$cpu/online; do sleep 0.2; done 2>/dev/null; taskset 2 nproc --all";

fn xoar(line: &str) -> Output {
    HOST.xoar(&Vec::from_iter(line.split(' ')))
}

fn json(line: &str) -> Value {
    HOST.json(&Vec::from_iter(line.split(' ')))
}

/// It has no balloon driver.
fn unikernel(name: &str) -> GuestBuilder {
    HOST.guest(name).set("kernel='hello'").set("ramdisk=''").set("memory=16")
}

/// What the guest's domain holds, by Xen's count.
fn held_mib(name: &str) -> u64 {
    let path = format!("/v1/guests/{name}/size");
    let size = HOST.curl("toolstack", Some("toolstack"), ("GET", &path), b"").ok();
    let size: Value = serde_json::from_str(&size).unwrap();
    size["held_kib"].as_u64().unwrap() / 1024
}

fn listed_mib(name: &str) -> u64 {
    json(&format!("list {name}"))[0]["memory_mib"].as_u64().unwrap()
}

fn online_vcpus(name: &str) -> usize {
    let vcpus = json(&format!("vcpu-list {name}"));
    vcpus.as_array().unwrap().iter().filter(|vcpu| !vcpu["cpu"].is_null()).count()
}

fn total_kib(guest: &mut Guest) -> u64 {
    guest.run("awk '/^MemTotal/ { print $2 }' /proc/meminfo").ok().parse().unwrap()
}

fn await_total(guest: &mut Guest, kib: u64) {
    guest
        .run(&format!("until grep -q '^MemTotal: *{kib} ' /proc/meminfo; do sleep 0.3; done"))
        .ok();
}

/// Takes a guest that has `mib` up by 32 MiB, which it uses, and then back.
fn grows_and_shrinks(guest: &mut Guest, mib: u64) {
    let (name, total) = (guest.name().to_owned(), total_kib(guest));
    let listed = listed_mib(&name);
    assert!(total < mib << 10 && held_mib(&name) <= listed, "{total} KiB");

    xoar(&format!("mem-set {name} {}", mib + 32)).ok();
    await_total(guest, total + (32 << 10));
    assert_eq!(listed_mib(&name), listed + 32);
    // Nearly all that is free gets a content that Xen cannot take back.
    let fill = "mount -t tmpfs -o size=1g none /tmp && \
        mib=$(awk '/^MemFree/ { print int($2 / 1024) - 12 }' /proc/meminfo) && \
        head -c 1048576 /bin/busybox >/tmp/one && cat $(yes /tmp/one | head -n $mib) >/tmp/full";
    guest.run(fill).ok();
    let most = held_mib(&name);
    assert!(most > mib && most <= listed + 32, "{most} MiB");
    guest.run("umount /tmp").ok();

    xoar(&format!("mem-set {name} {mib}m")).ok();
    await_total(guest, total);
    wait_until("Xen to have the memory back", || listed_mib(&name) == listed);
}

fn starts_and_stops_a_vcpu(guest: &mut Guest) {
    let name = guest.name().to_owned();
    assert_eq!(guest.run("nproc").ok(), "1");
    xoar(&format!("vcpu-set {name} 2")).ok();
    guest.run(START_SECOND_CPU).ok();
    assert_eq!((guest.run("nproc").ok().as_str(), online_vcpus(&name)), ("2", 2));
    xoar(&format!("vcpu-set {name} 1")).ok();
    wait_until("the vCPU to stop", || online_vcpus(&name) == 1);
    assert_eq!(guest.run("cat /sys/devices/system/cpu/online").ok(), "0");
}

#[test]
fn a_pvh_guest_grows_and_shrinks_and_takes_no_more_than_it_was_given() {
    let guest = HOST.guest("elastic").set("memory=128").set("maxmem=192");
    let mut guest = guest.set("maxvcpus=2").start();
    grows_and_shrinks(&mut guest, 128);
    starts_and_stops_a_vcpu(&mut guest);

    // The guest asks for more by itself. Linux counts its attempts from 1.
    let balloon = "cd /sys/devices/system/xen_memory/xen_memory0";
    let total = total_kib(&mut guest);
    guest.run(&format!("{balloon}; echo $((192 << 10)) >target_kb")).ok();
    guest.run("until [ $(cat retry_count) -gt 1 ]; do sleep 0.2; done").ok();
    assert!(total_kib(&mut guest) < total + 1024 && held_mib("elastic") <= 128);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_pv_guest_grows_and_shrinks() {
    let guest = HOST.guest("shimmed").set("type='pv'").set("memory=256").set("maxmem=320");
    let mut guest = guest.start();
    let has_ballooned = "cd /sys/devices/system/xen_memory/xen_memory0; \
        until [ $(cat info/current_kb) = $((256 << 10)) ]; do sleep 0.2; done";
    guest.run(has_ballooned).ok();
    grows_and_shrinks(&mut guest, 256);
}

/// The shim's vCPUs spin while they wait for each other, so on one CPU this takes minutes.
#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_pv_guest_gains_and_loses_a_vcpu() {
    let mut guest = HOST.guest("twofold").set("type='pv'").set("maxvcpus=2").start();
    starts_and_stops_a_vcpu(&mut guest);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_hvm_guest_grows_and_shrinks_and_gains_a_vcpu() {
    xoar("create configs/guests/demo-hvm.cfg maxmem=320 maxvcpus=2").ok();
    let mut guest = HOST.guest("demo-hvm").attach();
    grows_and_shrinks(&mut guest, 256);

    assert_eq!(guest.run("nproc").ok(), "1");
    xoar("vcpu-set demo-hvm 2").ok();
    guest.run(START_SECOND_CPU).ok();
    assert_eq!((guest.run("nproc").ok().as_str(), online_vcpus("demo-hvm")), ("2", 2));
    let size = json("vcpu-set demo-hvm 1");
    assert!(size["warnings"][0].as_str().unwrap().contains("only at a reboot"), "{size}");
    assert_eq!(json("sched-credit2 -d demo-hvm")[0]["enforced_cap"], 100);
    xoar("vcpu-set demo-hvm 2").ok();
}

#[test]
fn memory_is_set_aside_when_it_is_promised_and_counts_until_it_is_given_back() {
    unikernel("deaf").set("memory=64").set("maxmem=2048").create(&["-p"]).ok();
    let _guest = HOST.guest("deaf").connect();
    let free = HOST.free_kib();
    xoar("mem-set deaf 2g").ok();
    assert!(held_mib("deaf") < 64 && free - HOST.free_kib() >= 1900 << 10);
    // The Toolstack asks first at a create, but leaves it to Xen whether a guest can grow.
    let left = HOST.free_kib() >> 10;
    let other = unikernel("other").set("memory=256").set("maxmem=8192");
    other.create(&["-p"]).ok();
    let _other = other.connect();
    let refusal = xoar(&format!("mem-set other {}", left + 64)).fails();
    assert!(refusal.contains("the host has too little free"), "{refusal}");

    unikernel("stubborn").create(&[]).ok();
    let _stubborn = HOST.guest("stubborn").connect();
    xoar("mem-set stubborn 8").ok();
    assert_eq!(listed_mib("stubborn"), 16);
    assert!(xoar("mem-set stubborn 2").fails().contains("page tables"));
    assert!(xoar("mem-set stubborn 17").fails().contains("started with a maxmem of 16 MiB"));
    assert!(xoar("mem-max stubborn 7").fails().contains("`memory` is above `maxmem`"));
}

#[test]
fn weights_caps_pins_and_sizes_outlast_a_restart_of_the_toolstack_and_a_reboot() {
    // The lab keeps guests off the first of several CPUs.
    let last = json("info")["nr_cpus"].as_u64().unwrap() - 1;
    let guest = HOST.tiny_guest("pinned").set("vcpus=2").set("cpu_weight=512").set("cap=150");
    guest
        .set(&format!("cpus='{last}'"))
        .set(&format!("cpus_soft=['all','{last}']"))
        .create(&[])
        .ok();
    let xen_has = || {
        let (vcpus, credit) = (json("vcpu-list pinned"), &json("sched-credit2 -d pinned")[0]);
        let [first, second] = [&vcpus[0], &vcpus[1]]
            .map(|it| format!("{}/{}", it["hard_affinity"], it["soft_affinity"]));
        format!("{} {} {first} {second}", credit["weight"], credit["enforced_cap"]).replace('"', "")
    };
    assert_eq!(xen_has(), format!("512 150 {last}/all {last}/{last}"));

    xoar("sched-credit2 -d pinned -w 9 -c 50").ok();
    xoar("vcpu-pin pinned 0 all 5-7,^6").ok();
    xoar("vcpu-pin pinned 1 - all").ok();
    assert!(xoar("vcpu-pin pinned all 200").fails().contains("none of the CPUs 200"));
    assert!(xoar("vcpu-pin pinned 2 all").fails().contains("has no vCPU 2"));
    assert!(xoar("sched-credit2 -d pinned -c 201").fails().contains("at most 200"));
    assert!(xoar("vcpu-set pinned 3").fails().contains("above `maxvcpus`"));
    xoar("mem-max pinned 16").ok();
    let changed = format!("9 50 all/5,7 {last}/all");
    assert_eq!(xen_has(), changed);

    xoar("service restart toolstack").ok();
    xoar("vcpu-set pinned 1").ok();
    let first_run = json("list pinned")[0]["serial"].clone();
    let mut console = HOST.guest("pinned").connect();
    console.type_line("r");
    wait_until("the reboot", || {
        let listed = json("list");
        listed
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == "pinned" && it["serial"] != first_run)
            && xoar("vcpu-list pinned").status == 0
    });
    assert_eq!(xen_has(), changed);
    let size = json("mem-set pinned 16");
    assert_eq!([&size["memory_mib"], &size["vcpus"], &size["max_vcpus"]], [16, 1, 2]);
    let line = xoar("sched-credit2 -d pinned").ok();
    assert!(line.starts_with("Name  ") && line.ends_with("     9   50"), "{line}");
}
