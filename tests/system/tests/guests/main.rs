//! PV guests, unikernels, large guests, guests that boot from their own disks, and the benchmarks'.

mod bootloader;
mod disks;
mod links;
mod shares;
mod spares;
mod workloads;
mod xxl;

use system_harness::{GuestBuilder, Host, Shared, WebServer, noise, part, sha256, soak};

static HOST: Shared = Shared::new(|| {
    let lab = Host::lab(links::with_backends("tests/hosts/guests"));
    workloads::add_volumes(disks::add(lab))
        .volume("tiny", part("bin/ending-probe"))
        .volume("hello", part("bin/hello"))
        .volume("debian", part("guest/debian-disk"))
        .boot()
});

#[test]
fn a_pv_guest_runs_in_the_shim_and_uses_its_disk_and_network() {
    let guest = HOST.guest("classic").set("type='pv'").set("memory=128");
    let mut guest = guest.disk("demo-disk,raw,xvda,rw").mount("/dev/xvda").vif("").start();
    assert_eq!(guest.run("cat /sys/hypervisor/guest_type").ok(), "PV");
    let body = noise(300_000, 1);
    let _server = WebServer::new(&HOST, body.clone());
    guest.run(&format!("wget -q -O /mnt/file {}", WebServer::URL)).ok();
    let read_back = "sync; echo 3 >/proc/sys/vm/drop_caches; sha256sum </mnt/file";
    assert_eq!(guest.run(read_back).ok(), format!("{}  -", sha256(&body)));
    HOST.xoar(&["shutdown", "--wait", "classic"]).ok();
}

#[test]
fn a_pv_guest_has_its_memory_and_the_shims_share_comes_on_top() {
    let unikernel = |mib: u64, vcpus: u32| {
        let guest =
            HOST.guest("small").set("type='pv'").set("kernel='unikernel'").set("ramdisk=''");
        guest.set(&format!("memory={mib}")).set(&format!("vcpus={vcpus}"))
    };
    let sizes = [(2, 1), (64, 32), (8, 1), (16, 1), (4096, 1)];
    for &(mib, vcpus) in &sizes[..soak(2, sizes.len())] {
        unikernel(mib, vcpus).set("on_poweroff=preserve").create(&["-F"]).ok();
        let console = HOST.xoar(&["logs", "small"]).ok();
        let pages = u64::from_str_radix(&console.split_once("pages=").unwrap().1[..8], 16).unwrap();
        let listed = HOST.json(&["list", "small"])[0]["memory_mib"].as_u64().unwrap();
        println!("memory={mib}: the guest has {} KiB of a domain of {listed} MiB", 4 * pages);
        assert!((mib..listed).contains(&(pages / 256)), "{pages} pages of {listed} MiB");
        HOST.xoar(&["destroy", "small"]).ok();
    }
    let free = HOST.free_kib() / 1024;
    let refusal = unikernel(free - free / 100, 1).create(&[]).fails();
    assert!(refusal.contains("MiB for the PV shim: not enough memory"), "{refusal}");
    let refusal = HOST.guest("small").set("type='pv'").set("memory=32").create(&[]).fails();
    assert!(refusal.contains("the kernel and ramdisk alone need"), "{refusal}");
}

#[test]
fn the_example_unikernel_boots() {
    HOST.xoar(&["create", "configs/guests/hello.cfg"]).ok();
    HOST.xoar(&["wait", "hello", "--for", "Hello from hello"]).ok();
    HOST.xoar(&["destroy", "hello"]).ok();
}

fn from_disk(name: &str, volume: &str) -> GuestBuilder {
    let guest = HOST.guest(name).set("kernel=''").set("ramdisk=''").set("memory=384");
    guest.set("bootloader='/usr/lib/xen-4.17/bin/pygrub'").disk(&format!("{volume},raw,xvda,rw"))
}

/// Both boots are in one test, since they share the volume and the second changes it.
#[test]
#[ignore = "slow, so `make soak` runs it"]
fn debian_boots_from_its_own_disk_with_the_kernel_that_it_has_chosen() {
    let facts = "echo $(cut -d. -f1 /etc/debian_version) $(uname -r | cut -d- -f3-) \
                 $(cat /sys/hypervisor/guest_type)";
    let mut guest = from_disk("debian", "debian").set("type='pv'").start();
    assert_eq!(guest.run(facts).ok(), "12 amd64 PV");
    guest.run("cp -P /vmlinuz.old /vmlinuz && cp -P /initrd.img.old /initrd.img && sync").ok();
    drop(guest);

    let mut guest = from_disk("debian", "debian").start();
    assert_eq!(guest.run(facts).ok(), "12 cloud-amd64 PVH");
}
