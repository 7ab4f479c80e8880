//! Driver VMs with several vCPUs, and disks and vifs with several queues. They need the kernel of `make smp`.

mod network;

use system_harness::{Guest, Host, part, soak};

const BLKBACK: &str = "blkback";
const QUEUES: usize = 3;

/// Waits until more requests have completed than were in flight.
fn advance(guest: &mut Guest) {
    guest.type_line("more");
    guest.expect("moved on");
}

/// Returns the events that each queue of each disk has had, over all of the guest's vCPUs.
fn events(guest: &mut Guest, device: &str) -> Vec<u64> {
    let lines = guest.run(&format!("grep {device} /proc/interrupts")).ok();
    let sum = |line: &str| line.split_whitespace().flat_map(str::parse::<u64>).sum();
    lines.lines().map(sum).collect()
}

/// Two verifiers run at once, so that one volume's writes copy their blocks while the other's go
/// straight to the disk. The disk loses unflushed writes at each rollback.
#[test]
#[ignore = "it needs a second kernel, so `make soak` runs it"]
fn several_vcpus_serve_several_queues_through_rollbacks_and_upgrades() {
    let host = Host::lab("tests/hosts/queues")
        .initrd_volume("verifier", &[part("bin/block-verifier")])
        .boot();
    let volume = |words: &[&str]| {
        host.xoar(&[&["volume"], words, &["--backend", BLKBACK]].concat()).ok();
    };
    let mut guest = host.guest("queues").set("ramdisk='verifier'").set(&format!("vcpus={QUEUES}"));
    for (name, vdev) in [("copied", "xvda"), ("steady", "xvdb")] {
        volume(&["create", name, "6M"]);
        guest = guest.disk(&format!("backend={BLKBACK},vdev={vdev},target={name}"));
    }
    let mut guest = guest.start();
    guest.run("await /dev/xvda /dev/xvdb; mkfifo /tmp/orders").ok();
    let before = events(&mut guest, "blkif");
    assert_eq!(before.len(), 2 * QUEUES);
    let second = "block-verifier /dev/xvdb 1000 <>/tmp/orders >/tmp/verdict 2>&1; touch /tmp/ended";
    guest.run(&format!("(({second}) &)")).ok();
    guest.begin("block-verifier /dev/xvda 1000 </dev/hvc0");
    advance(&mut guest);

    for _ in 0..soak(3, 50) {
        volume(&["snapshot", "copied", "moment"]);
        advance(&mut guest);
        for service in [BLKBACK, "netback"] {
            host.xoar(&["service", "restart", service]).ok();
        }
        volume(&["delete", "moment"]);
        advance(&mut guest);
    }
    assert_eq!([BLKBACK, "netback"].map(|service| host.crashes(service)), [0, 0]);

    let upgrade = |program: &str, version: &str| {
        let program = part(program).display().to_string();
        host.xoar(&["service", "upgrade", BLKBACK, &program, "--version", version])
    };
    upgrade("bin/blkback", "good").ok();
    advance(&mut guest);
    // As /init it has no argument, and exits.
    let message = upgrade("bin/block-verifier", "bad").fails();
    assert!(message.contains("is back at version good"), "{message}");
    advance(&mut guest);

    guest.type_line("stop");
    println!("{}", guest.finish().ok());
    let end = "echo stop >/tmp/orders; until [ -e /tmp/ended ]; do sleep 0.2; done";
    let verdict = guest.run(&format!("{end}; cat /tmp/verdict")).ok();
    assert!(verdict.starts_with("verified"), "{verdict}");
    let after = events(&mut guest, "blkif");
    println!("{verdict}; events: {after:?}");
    assert!(before.iter().zip(&after).all(|(before, after)| *after > before + 20));
    // The upgraded image has started the other vCPUs again.
    let log = host.xoar(&["service", "logs", BLKBACK]).ok();
    assert_eq!(log.matches("serving on 4 vCPUs").count(), 2, "{log}");
    host.assert_xen_is_well();
}
