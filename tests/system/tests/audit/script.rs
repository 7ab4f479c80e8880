//! Lives through two boots of one host with a database, and notes what only the running host can show.

use std::fs::File;

use system_harness::{Host, HostBuilder, Value, Xoar, part, wait_for, wait_until};
use volumes::{Image, Overlay, Owner, Pool};

/// Room for 32 records.
const SPOOL_BYTES: usize = 24 << 10;
const VIF: &str = "bridge=xenbr0";
const MAX_FILLERS: usize = 100;

pub struct History {
    /// The `xoar` command, with the host switched off.
    pub xoar: Xoar,
    /// What `xoar list` said of each guest called `web`, in order.
    pub webs: [Value; 4],
    /// What `audit exposed netback --at now` gave while the last of them ran.
    pub exposed_while_running: Value,
    /// The guests that were created and destroyed until ring and spool were full.
    pub fillers: Vec<String>,
    /// What the next create was told.
    pub refusal: String,
    /// What `info` and `metrics` said at that point.
    pub backlog: (Value, String),
}

pub fn live() -> History {
    let lab = Host::lab("tests/hosts/audit");
    let spool = lab.file("spool", vec![0; SPOOL_BYTES]);
    let host = boot(lab.volume("audit-spool", spool).volume("tiny", part("bin/pciback")));
    let first = create_paused(&host, "web", true);
    host.xoar(&["destroy", "web"]).ok();
    create_paused(&host, "offline", false);
    let [second, third] = unplug_upgrade_and_reboot(&host);
    restart_during_an_outage(&host);
    host.xoar(&["lab", "database", "stop"]).ok();
    create_paused(&host, "last-words", false);
    wait_until_spooled(&host, "last-words", 3);

    let host = boot(host.cut_power());
    host.xoar(&["host", "set-clock", "2020-01-01 02:00 UTC+2"]).ok();
    let fourth = create_paused(&host, "web", true);
    let (fillers, refusal, backlog) = fill_ring_and_spool(&host);
    wait_until("the host to take the database's time", || {
        !host.json(&["info"])["time"].as_str().unwrap().starts_with("2020")
    });
    let exposed_while_running = host.json(&["audit", "exposed", "netback", "--at", "now"]);
    let xoar = Xoar::clone(&host.power_off());
    let webs = [first, second, third, fourth];
    History { xoar, webs, exposed_while_running, fillers, refusal, backlog }
}

fn boot(lab: HostBuilder) -> Host {
    let host = lab.with_audit().boot();
    host.wait_for_serial("audit: the spool is open");
    host
}

/// A guest that never runs is quick to make, and has the same dependencies.
pub fn paused(host: &Host, name: &str) -> system_harness::GuestBuilder {
    host.tiny_guest(name).set("memory=16")
}

pub fn create_paused(host: &Host, name: &str, online: bool) -> Value {
    let guest = if online { paused(host, name).vif(VIF) } else { paused(host, name) };
    guest.create(&["-p"]).ok();
    host.json(&["list", name])[0].clone()
}

fn unplug_upgrade_and_reboot(host: &Host) -> [Value; 2] {
    host.guest("web").vif(VIF).create(&[]).ok();
    let before = host.json(&["list", "web"])[0].clone();
    host.xoar(&["wait", "web", "--for", "guest: ready"]).ok();
    host.xoar(&["network-detach", "web", "0"]).ok();
    host.xoar(&["network-attach", "web", VIF]).ok();
    let image = part("bin/netback").display().to_string();
    let upgrade = host.xoar(&["service", "upgrade", "netback", &image, "--version", "patched"]);
    assert!(upgrade.stderr.contains("next boot returns netback"), "{upgrade:?}");
    upgrade.ok();
    host.xoar(&["reboot", "-w", "web"]).ok();
    let after = wait_for("the rebooted guest", || {
        let guests = host.json(&["list"]);
        let mut guests = guests.as_array()?.iter().filter(|guest| guest["name"] == "web");
        guests
            .find(|guest| guest["serial"] != before["serial"] && guest["state"] != "paused")
            .cloned()
    });
    // It stays until the power fails, and need not use the emulator's time meanwhile.
    host.xoar(&["pause", "web"]).ok();
    [before, after]
}

fn restart_during_an_outage(host: &Host) {
    wait_for_record(host, "web", "pause");
    host.xoar(&["lab", "database", "stop"]).ok();
    create_paused(host, "unheard", true);
    wait_until_spooled(host, "unheard", 4);
    host.xoar(&["service", "restart", "netback"]).ok();
    host.xoar(&["service", "restart", "toolstack"]).ok();
    host.xoar(&["destroy", "unheard"]).ok();
    host.xoar(&["lab", "database", "start"]).ok();
    wait_for_record(host, "unheard", "destroy");
}

fn fill_ring_and_spool(host: &Host) -> (Vec<String>, String, (Value, String)) {
    create_paused(host, "doomed", false);
    host.xoar(&["lab", "database", "stop"]).ok();
    let mut fillers = Vec::new();
    let refusal = loop {
        let name = format!("filler{}", fillers.len());
        let created = paused(host, &name).create(&["-p"]);
        if created.status != 0 {
            break created.fails();
        }
        host.xoar(&["destroy", &name]).ok();
        fillers.push(name);
        assert!(fillers.len() < MAX_FILLERS, "no create is refused, so records are being dropped");
    };
    let backlog = (host.json(&["info"])["audit"].clone(), host.xoar(&["metrics"]).ok());
    let power_off = host.xoar(&["host", "power-off"]).fails();
    assert!(power_off.contains("audit records would be lost"), "{power_off}");
    host.xoar(&["destroy", "doomed"]).ok();
    assert_eq!(host.guest_names(), ["web"]);

    host.xoar(&["lab", "database", "start"]).ok();
    wait_for_record(host, "doomed", "destroy");
    create_paused(host, "afterwards", false);
    (fillers, refusal, backlog)
}

pub fn wait_for_record(host: &Host, guest: &str, kind: &str) {
    wait_until(&format!("the {kind} record of {guest}"), || {
        let records = host.json(&["audit", "log", "--kind", kind]);
        records.as_array().unwrap().iter().any(|record| record["subject"] == guest)
    });
}

/// Looks at the host's disk from outside.
fn wait_until_spooled(host: &Host, guest: &str, records: usize) {
    wait_until(&format!("{records} records of {guest} in the spool"), || {
        let disk = File::open(host.home().join("lab/disks/blkback.img")).unwrap();
        let (pool, mut spool) = (Pool::open(Overlay::new(Image::new(disk, 512))), Vec::new());
        // BlkBack may be in the middle of a change, and then the next look sees more.
        let _ =
            pool.and_then(|mut it| it.export(Owner::named("toolstack"), "audit-spool", &mut spool));
        spool.windows(guest.len()).filter(|bytes| *bytes == guest.as_bytes()).count() >= records
    });
}
