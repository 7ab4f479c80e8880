//! A guest's disks outlive their BlkBack's rollbacks and upgrades.

use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use system_harness::{Output, part, soak, wait_until};

use crate::worker::{Worker, worker};
use crate::{NVME, SCRAMBLED, VIRTIO, create, export, guest, host, restart, volume};

/// The timer's, in `tests/hosts/storage`.
const INTERVAL_MS: u32 = 10_000;

/// `block-verifier` at work on a new volume.
struct Verifier(Worker);

impl Verifier {
    fn start(name: &str, blkback: &str, pause_ms: u32) -> Self {
        create(name, "6M", blkback);
        Self::on(worker(&[("xvda", &format!("target={name}"))]), pause_ms)
    }

    /// Each of its threads rests that long after a request.
    fn on(mut guest: Worker, pause_ms: u32) -> Self {
        guest.begin(&format!("block-verifier /dev/xvda {pause_ms} </dev/hvc0"));
        let mut verifier = Self(guest);
        verifier.advances();
        verifier
    }

    /// Waits until more requests have completed than were in flight.
    fn advances(&mut self) {
        self.0.type_line("more");
        self.0.expect("moved on");
    }

    fn finish(mut self) -> Worker {
        self.0.type_line("stop");
        println!("{}", self.0.finish().ok());
        self.0
    }
}

/// Runs Postmark again and again on ext4, until there is a file `/tmp/stop`.
fn start_postmark(guest: &mut Worker) {
    // Without `dirsync`, Postmark's files would come and go without leaving the guest's cache.
    guest.run("rm -f /tmp/stop /tmp/ended; mount -o dirsync,discard /dev/xvdb /mnt").ok();
    guest.run(r"printf 'set number 50\nset transactions 100\nrun\nquit\n' >/tmp/plan").ok();
    let again = "cd /mnt; until [ -e /tmp/stop ]; do postmark /tmp/plan; done; cd /";
    guest.run(&format!("(({again}; touch /tmp/ended) >/tmp/log 2>&1 &)")).ok();
}

fn finish_postmark(mut guest: Worker, blkback: &str) {
    guest.run("touch /tmp/stop; until [ -e /tmp/ended ]; do sleep 0.5; done; umount /mnt").ok();
    guest.run("grep -q 'Deleting files...Done' /tmp/log && ! grep -i error /tmp/log").ok();
    drop(guest);
    let image = host().file("files.img", export("files", blkback));
    Output::of(Command::new("/sbin/e2fsck").args(["-f", "-n", &image]), b"").ok();
}

/// Rollbacks by Xen's timer take turns with rollbacks that are forced at random moments. A snapshot
/// before each of those makes the verifier's writes copy their blocks.
fn survive_rollbacks(blkback: &str) {
    let (crashed, name) = (host().crashes(blkback), format!("verify-{blkback}"));
    create(&name, "6M", blkback);
    let files = format!("backend={blkback},target=files");
    let mut guest = worker(&[("xvda", &format!("target={name}")), ("xvdb", &files)]);
    start_postmark(&mut guest);
    let mut verifier = Verifier::on(guest, soak(300, 0));
    for _ in 0..soak(1, 50) {
        let random = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().subsec_micros();
        volume(&["snapshot", &name, "moment"], blkback).ok();
        std::thread::sleep(Duration::from_millis((random % (INTERVAL_MS / 5)).into()));
        restart(blkback);
        let forced = host().restarts(blkback);
        volume(&["delete", "moment"], blkback).ok();
        wait_until("Xen's timer", || host().restarts(blkback) > forced);
        verifier.advances();
    }
    finish_postmark(verifier.finish(), blkback);
    assert_eq!(host().crashes(blkback), crashed);
}

#[test]
fn a_verifier_and_postmark_survive_fast_rollbacks_on_nvme() {
    survive_rollbacks(NVME);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_verifier_and_postmark_survive_slow_rollbacks_on_virtio() {
    survive_rollbacks(VIRTIO);
}

#[test]
fn a_recovery_box_of_random_bytes_is_discarded_and_reported() {
    let reports = || {
        let log = host().xoar(&["service", "logs", SCRAMBLED]).ok();
        log.matches("the recovery box is damaged and was discarded").count()
    };
    let mut verifier = Verifier::start("scrambled", SCRAMBLED, 0);
    let before = reports();
    for _ in 0..soak(2, 40) {
        restart(SCRAMBLED);
        verifier.advances();
    }
    verifier.finish();
    assert!(reports() > before);
    assert_eq!(host().crashes(SCRAMBLED), 0);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn guests_and_disks_come_and_go_while_blkback_restarts() {
    std::thread::scope(|scope| {
        let work = scope.spawn(|| {
            create("plugged", "1M", NVME);
            let mut guest = guest("visitor").start();
            for round in 0..soak(2, 20) {
                host().xoar(&["block-attach", "visitor", "plugged,raw,xvdb,rw"]).ok();
                guest.run("await /dev/xvdb").ok();
                let written = guest.run(r"head -c 40 /dev/xvdb | tr -d '\0'").ok();
                assert_eq!(written, "x".repeat(round));
                guest.run(&format!("printf x{written} >/dev/xvdb")).ok();
                host().xoar(&["block-detach", "visitor", "xvdb"]).ok();
                guest.run("until [ ! -e /dev/xvdb ]; do sleep 0.1; done").ok();
            }
            host().xoar(&["block-attach", "visitor", "plugged,raw,xvdb,rw"]).ok();
            drop(guest);
            // BlkBack has let go of the destroyed guest's ring, and of its volume.
            assert!(!host().guest_names().contains(&"visitor".into()));
            host().xoar(&["volume", "delete", "plugged"]).ok();
        });
        while !work.is_finished() {
            restart(NVME);
            std::thread::sleep(Duration::from_secs(2));
        }
    });
}

#[test]
fn an_upgrade_and_a_failed_upgrade_keep_a_verifier_alive() {
    // At full speed it would leave little of the lab's CPU for sending the images.
    let mut verifier = Verifier::start("upgraded", VIRTIO, 2000);
    let upgrade = |program: &str, version: &str| {
        let program = part(program).display().to_string();
        host().xoar(&["service", "upgrade", VIRTIO, &program, "--version", version])
    };
    let old = host().service(VIRTIO);
    upgrade("bin/blkback", "good").ok();
    assert_eq!(host().service(VIRTIO)["domid"], old["domid"]);
    verifier.advances();
    // As /init it has no argument, and exits.
    let message = upgrade("bin/block-verifier", "bad").fails();
    assert!(message.contains("is back at version good"), "{message}");
    assert_eq!(host().service(VIRTIO)["version"], "good");
    verifier.advances();
    verifier.finish();
}
