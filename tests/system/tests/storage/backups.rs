//! Snapshots, differences and backups, as an operator uses them. The other tenant's Toolstack
//! stands for another host, since it shares no volume and no stored guest with the first.

use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use system_harness::{Output, Value, Xoar, noise, part, soak, wait_until};

use crate::{NVME, VIRTIO, create, export, guest, host, volume};

fn path(name: &str) -> String {
    host().path(name)
}

fn run(program: &str, arguments: &[&str]) -> Output {
    Output::of(Command::new(program).args(arguments), b"")
}

fn import(name: &str, content: &[u8]) {
    volume(&["import", name, &host().file(name, content)], NVME).ok();
}

fn content(toolstack: &Xoar, name: &str) -> Vec<u8> {
    toolstack.xoar(&["volume", "export", name, &path("content")]).ok();
    std::fs::read(path("content")).unwrap()
}

/// Counts the unfinished volumes too, which no list shows.
fn volume_count(toolstack: &Xoar) -> Value {
    toolstack.json(&["volume", "df", "--backend", NVME])[0]["volumes"].clone()
}

/// Names the snapshots that the first BlkBack keeps for a guest's next backup.
fn kept_snapshots(guest: &str) -> Vec<String> {
    let list = host().json(&["volume", "list", "--backend", NVME]);
    let names = list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned());
    names.filter(|name| name.starts_with(&format!("backup+{guest}+"))).collect()
}

#[track_caller]
fn refused(output: Output, why: &str) {
    let refusal = output.fails();
    assert!(refusal.contains(why), "{refusal}");
}

/// Rolls BlkBack back again and again for as long as the backup takes, and returns its report.
fn back_up_under_rollbacks(guest: &str, folder: &str) -> Value {
    std::thread::scope(|scope| {
        let backup = scope.spawn(|| host().json(&["backup", guest, folder]));
        wait_until("the backup to begin", || {
            let jobs = host().json(&["volume", "jobs"]);
            jobs.as_array().unwrap().iter().any(|job| job["subject"] == guest)
                || backup.is_finished()
        });
        let mut rollbacks = 0;
        while !backup.is_finished() {
            host().xoar(&["service", "restart", NVME]).ok();
            rollbacks += 1;
            std::thread::sleep(Duration::from_millis(500 * rollbacks));
        }
        println!("{rollbacks} forced rollbacks");
        backup.join().unwrap()
    })
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_verifier_on_ext4_is_backed_up_in_full_and_then_in_part_while_blkback_is_rolled_back() {
    run("/sbin/mke2fs", &["-Fq", "-t", "ext4", "-b", "4096", &path("live.img"), "16M"]).ok();
    volume(&["import", "live", &path("live.img")], NVME).ok();
    // With disks on two BlkBacks, the guest is paused for its snapshots.
    create("live-log", "1M", VIRTIO);
    let disks = guest("live").disk("live,raw,xvda,rw").disk("live-log,raw,xvdb,rw");
    let mut verifier = disks.mount("/dev/xvda").start();
    verifier.run("await /dev/xvdb; echo logged >/dev/xvdb; truncate -s 6M /mnt/file").ok();
    verifier.begin(&format!("block-verifier /mnt/file {} </dev/hvc0", soak(1000, 100)));
    let mut advance = || {
        verifier.type_line("more");
        verifier.expect("moved on");
    };

    let (folder, mut snapshots) = (path("live-backups"), Vec::new());
    for is_incremental in (0..soak(2, 10)).map(|round| round > 0) {
        advance();
        let report = back_up_under_rollbacks("live", &folder);
        assert_eq!(report["incremental"], is_incremental);
        // The kernel alone has more.
        assert_eq!(report["bytes"].as_u64().unwrap() < 8 << 20, is_incremental, "{report}");
        let [snapshot] = &kept_snapshots("live")[..] else { panic!("snapshots pile up") };
        snapshots.push(export(snapshot, NVME));
    }
    assert!(snapshots[0] != snapshots[1]);
    verifier.type_line("stop");
    println!("{}", verifier.finish().ok());

    volume(&["resize", "live-log", "3M"], VIRTIO).ok();
    verifier.run("until [ $(cat /sys/block/xvdb/size) = 6144 ]; do sleep 0.5; done").ok();
    verifier.run("echo grown | dd of=/dev/xvdb bs=1M seek=2 conv=fsync").ok();
    assert!(export("live-log", VIRTIO)[2 << 20..].starts_with(b"grown"));
    refused(volume(&["rename", "live", "dead"], NVME), "the guest live is running");
    let metrics = host().xoar(&["metrics"]).ok();
    let size = r#"xoar_guest_disk_size_bytes{name="live",vdev="xvdb"} 3145728"#;
    assert!(metrics.contains(size) && metrics.contains("xoar_pool_free_bytes{"), "{metrics}");
    drop(verifier);

    for (number, snapshot) in (1..).zip(snapshots) {
        let name = format!("live-{number}");
        host().xoar(&["recover", &folder, "--backup", &number.to_string(), "--name", &name]).ok();
        let copy = export(&format!("{name}+live"), NVME);
        assert!(copy == snapshot, "backup {number} differs from its snapshot");
        let image = host().file("live-copy.img", copy);
        run("/sbin/e2fsck", &["-y", "-E", "journal_only", &image]).ok();
        run("/sbin/e2fsck", &["-f", "-n", &image]).ok();
        host().xoar(&["forget", &name]).ok();
    }
    assert!(export("live-1+live-log", VIRTIO).starts_with(b"logged"));
}

#[test]
fn a_stored_guest_is_recovered_elsewhere_and_nothing_is_overwritten_unasked() {
    let (tenant, folder, first) = (host().toolstack("tenant"), path("shop"), noise(200_000, 1));
    import("shop+root", &first);
    volume(&["clone", "tiny", "shop-kernel"], NVME).ok();
    let config = "name='shop'; type='pvh'; memory=8; kernel='/boot/shop-kernel'; vif=['']
        disk=['/xen/shop/root,raw,xvda,rw,iops=500']";
    host().xoar(&["define", &host().file("shop.cfg", config)]).ok();
    host().xoar(&["backup", "shop", &folder]).ok();

    let file = Path::new(&folder).join("000001-1-shop-kernel.xoar");
    let (whole, before) = (std::fs::read(&file).unwrap(), volume_count(&tenant));
    let mut damaged = whole.clone();
    damaged[1000] ^= 1;
    std::fs::write(&file, damaged).unwrap();
    refused(tenant.xoar(&["recover", &folder]), "000001-1-shop-kernel.xoar");
    assert_eq!(volume_count(&tenant), before);
    std::fs::write(&file, whole).unwrap();

    // The other host has another kernel of that name, which stays as it is.
    tenant.xoar(&["volume", "create", "shop-kernel", "1M"]).ok();
    tenant.xoar(&["recover", &folder]).ok();
    assert!(content(&tenant, "shop+root") == first);
    tenant.xoar(&["start", "-p", "shop"]).ok();
    refused(tenant.xoar(&["recover", &folder, "--replace"]), "is running");
    tenant.xoar(&["destroy", "shop"]).ok();
    tenant.xoar(&["forget", "shop"]).ok();
    refused(tenant.xoar(&["recover", &folder]), "volume `shop+root` exists");

    volume(&["resize", "shop+root", "1M"], NVME).ok();
    refused(host().xoar(&["recover", &folder]), "a guest `shop` is stored");
    host().xoar(&["recover", &folder, "--replace"]).ok();
    assert!(export("shop+root", NVME) == first);
    // A new folder each night leaves the snapshots of the last two.
    host().xoar(&["start", "-p", "shop"]).ok();
    for (night, is_incremental) in [("monday", false), ("tuesday", false), ("tuesday", true)] {
        let report = host().json(&["backup", "shop", &path(night)]);
        assert_eq!(report["incremental"], is_incremental);
        assert_eq!(report["bytes"].as_u64().unwrap() < 200_000, is_incremental, "{report}");
    }
    assert_eq!(kept_snapshots("shop").len(), 2);
    host().xoar(&["destroy", "shop"]).ok();
    host().xoar(&["forget", "shop"]).ok();
}

#[test]
fn a_difference_is_applied_wholly_and_only_to_its_base() {
    let tenant = host().toolstack("tenant");
    let (old, file) = (noise(300_001, 2), path("ledger.diff"));
    let new = [&old[..65_536], &[0; 140_000], &old[205_536..], b"more"].concat();
    import("ledger", &old);
    import("ledger-new", &new);
    volume(&["snapshot", "ledger", "ledger-old"], NVME).ok();
    volume(&["export", "ledger-new", &file, "--since", "ledger-old"], NVME).ok();
    let difference = std::fs::read(&file).unwrap();
    assert!(difference.len() < 12_000, "{}", difference.len());

    let apply = |name, file: &str| tenant.xoar(&["volume", "import", name, file]);
    refused(apply("ledger", &file), "no volume `ledger` to apply it to");
    apply("stranger", &host().file("stranger", noise(old.len(), 3))).ok();
    refused(apply("stranger", &file), "not this difference's base");
    // A raw body with no stated length leaves the host nothing to know its content by.
    let (address, credentials) = host().lab_context("tenant");
    let script = r#"curl --disable --silent --fail --noproxy '*' --connect-to "toolstack.xoar:443:$1" \
        --cacert "$2/ca.pem" --cert "$2/admin.pem" --key "$2/admin.key" --upload-file - \
        https://toolstack.xoar/v1/volumes/ledger/content"#;
    Output::of(Command::new("sh").args(["-c", script, "-", &address, &credentials]), &old).ok();
    let cut = host().file("cut.diff", &difference[..difference.len() - 1]);
    refused(apply("ledger", &cut), "cut short");
    assert!(content(&tenant, "ledger") == old);
    apply("ledger", &file).ok();
    refused(apply("ledger", &file), "not this difference's base");

    tenant.xoar(&["volume", "export", "ledger", &path("ledger.qcow2")]).ok();
    run("qemu-img", &["check", &path("ledger.qcow2")]).ok();
    let compare =
        ["compare", "-f", "raw", "-F", "qcow2", &path("ledger-new"), &path("ledger.qcow2")];
    run("qemu-img", &compare).ok();
}

#[test]
fn a_stored_guest_follows_a_rename_and_boots_the_kernel_that_a_revert_gives_it() {
    let mut kernel = std::fs::read(part("bin/ending-probe")).unwrap();
    import("moving", &kernel);
    kernel.fill(1);
    import("junk", &kernel);
    volume(&["snapshot", "junk", "no-kernel"], NVME).ok();
    let config = "name='mover'; type='pvh'; memory=8; kernel='/boot/moving'";
    host().xoar(&["define", &host().file("mover.cfg", config)]).ok();
    volume(&["rename", "moving", "moved"], NVME).ok();
    host().xoar(&["start", "-p", "mover"]).ok();
    host().xoar(&["destroy", "mover"]).ok();

    refused(volume(&["revert", "moved", "junk"], NVME), "is no snapshot");
    refused(volume(&["revert", "no-kernel", "no-kernel"], NVME), "never changes");
    volume(&["revert", "moved", "no-kernel"], NVME).ok();
    refused(host().xoar(&["start", "-p", "mover"]), "`moved`");
    host().xoar(&["forget", "mover"]).ok();
}

#[test]
fn an_export_that_is_cancelled_or_cut_off_leaves_no_snapshot() {
    // It has a temporary snapshot until its output is read.
    let stalled_export = || {
        let mut command = host().command(&["volume", "export", "vmlinuz", "-", "--backend", NVME]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        child
    };
    let kill = |mut child: Child| child.kill().and_then(|()| child.wait()).unwrap();
    let before = volume_count(&host());

    let export = stalled_export();
    assert_ne!(volume_count(&host()), before);
    let job = host().json(&["volume", "jobs"]).as_array().unwrap().last().unwrap().clone();
    assert!(job["kind"] == "export" && job["done_bytes"].as_u64() > Some(0), "{job}");
    host().xoar(&["volume", "cancel", &job["id"].to_string()]).ok();
    let ended = export.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&ended.stderr).contains("cancelled"), "{:?}", ended.status);
    assert_eq!(volume_count(&host()), before);

    kill(stalled_export());
    wait_until("the snapshot of a client that has gone to go", || volume_count(&host()) == before);

    let export = stalled_export();
    host().xoar(&["service", "restart", "toolstack"]).ok();
    kill(export);
    wait_until("the snapshot from before the restart to go", || volume_count(&host()) == before);
}
