//! A tenant fills its share of the pool and empties it again, round after round, while BlkBack is
//! rolled back and another tenant goes on writing.

use fastrand::Rng;
use system_harness::{Guest, Host, Value, Xoar, noise, part, repository, seed, soak, wait_until};

const QUOTA_MIB: u64 = 160;
const MIB: u64 = 1 << 20;

fn boot() -> Host {
    let folder = Host::fresh_home();
    let write = |file: &str, text: String| std::fs::write(folder.join(file), text).unwrap();
    let management = [("toolstack", 15), ("tenant", 16)].map(|(name, address)| {
        format!("toolstack={name},bridge=xenbr0,address=10.0.2.{address}/24,gateway=10.0.2.2")
    });
    let base = repository("configs/hosts/public-cloud");
    write("host.cfg", format!("base={base:?}\ntoolstack='toolstack'\nmanagement={management:?}\n"));
    write("toolstack.cfg", format!("disk_quota = {QUOTA_MIB}\n"));
    write("tenant.cfg", "name='tenant'\nimage='toolstack'\nmemory=112\nserviceVM {}\n".into());
    for (name, class) in [("netback", "network"), ("blkback", "storage")] {
        let rights =
            "allow_delegation(toolstack); allow_delegation(tenant); restart_policy [event]";
        write(
            &format!("{name}.cfg"),
            format!("serviceVM {{ assign_pci_class({class}); {rights} }}\n"),
        );
    }
    Host::lab(folder).initrd_volume("verifier", &[part("bin/block-verifier")]).boot()
}

fn pool(xoar: &Xoar, key: &str) -> u64 {
    xoar.json(&["volume", "df"])[0][key].as_u64().unwrap()
}

fn is_waiting(xoar: &Xoar) -> bool {
    xoar.json(&["list", "filler"])[0]["waits_for_space"] == true
}

/// Returns the kinds of the events about room, in their order.
fn events(xoar: &Xoar) -> Vec<String> {
    let lines = xoar.xoar(&["--json", "events", "--past"]).ok();
    let kind =
        |line| serde_json::from_str::<Value>(line).unwrap()["kind"].as_str().map(String::from);
    lines
        .lines()
        .filter_map(kind)
        .filter(|it| it.starts_with("pool_") || it.contains("space"))
        .collect()
}

fn advance(verifier: &mut Guest) {
    verifier.type_line("more");
    verifier.expect("moved on");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_pool_is_filled_and_emptied_again() {
    let (host, rng) = (&boot(), &mut Rng::with_seed(seed().into()));
    let volume = |words: &[&str]| host.xoar(&[&["volume"], words].concat());
    let tenant = host.toolstack("tenant");
    tenant.xoar(&["volume", "create", "ledger", "6M"]).ok();
    let mut verifier =
        tenant.guest("neighbour").set("ramdisk='verifier'").disk("ledger,,xvda").start();
    verifier.run("await /dev/xvda").ok();
    verifier.begin("block-verifier /dev/xvda 2000 </dev/hvc0");

    volume(&["create", "growing", "1G"]).ok();
    let mut filler = host.guest("filler").disk("growing,,xvda").start();
    filler.run("await /dev/xvda; head -c 1048576 /dev/urandom >/tmp/block").ok();
    let (empty, file) = (pool(host, "used_bytes"), host.file("late.img", noise(8 << 20, 1)));
    for round in 0..soak(2, 10) {
        // The guest has more to write than there is room for, until the ballast goes.
        let (room, seen) = (pool(host, "available_bytes") / MIB, events(host).len());
        let ballast = rng.u64(8..room / 4);
        volume(&["create", "ballast", &format!("{ballast}M"), "--reserved"]).ok();
        let mib = room - ballast / 2;
        let blocks = format!("for block in $(seq {mib}); do cat /tmp/block; done");
        filler.begin(&format!("{blocks} | dd of=/dev/xvda bs=1M iflag=fullblock oflag=direct"));
        wait_until("the guest to wait for room", || is_waiting(host));
        assert!(
            host.xoar(&["metrics"]).ok().contains(r#"disk_paused{name="filler",vdev="xvda"} 1"#)
        );

        host.xoar(&["service", "restart", "blkback"]).ok();
        advance(&mut verifier);
        let refusal = volume(&["import", "late", &file]).fails();
        assert!(refusal.contains("no room"), "{refusal}");
        // The Toolstack's own state can still be written.
        let config = host.file("idle.cfg", format!("name='idle-{round}'; kernel='vmlinuz'"));
        host.xoar(&["define", &config]).ok();

        volume(&["delete", "ballast"]).ok();
        filler.finish().ok();
        wait_until("the guest to be shown as going on", || !is_waiting(host));
        volume(&["snapshot", "growing", "full"]).ok();
        let written =
            format!("dd if=/dev/xvda bs=1M count={mib} iflag=direct 2>/dev/null | md5sum");
        assert_eq!(filler.run(&written).ok(), filler.run(&format!("{blocks} | md5sum")).ok());

        filler.run("blkdiscard /dev/xvda").ok();
        volume(&["delete", "full"]).ok();
        wait_until("all room to be free again", || pool(host, "used_bytes") <= empty + MIB);
        wait_until("the last event", || {
            events(host).last().is_some_and(|it| it == "pool_has_room")
        });
        let told = events(host).split_off(seen);
        let order = ["pool_filling", "pool_full", "guest_waits_for_space", "guest_has_space"];
        let places = order.map(|kind| told.iter().position(|it| it == kind));
        assert!(places[0].is_some() && places.is_sorted(), "{told:?}");
        println!("round {round}: {mib} MiB, {told:?}");
    }
    advance(&mut verifier);
    verifier.type_line("stop");
    verifier.finish().ok();
    assert_eq!(host.crashes("blkback"), 0);
    host.assert_xen_is_well();
}
