//! The partitioned host, with probes in the place of tenant A's Toolstack, the QemuVM and the Movers.
//!
//! The QemuVM's targets are `own`, its guest; `guest`, another of the same tenant; `backend`, its
//! NetBack; `service`, its Toolstack; and `dom0`.

use std::sync::LazyLock;

use system_harness::{Host, Value, part};

use crate::probes::{self, Folder};
use crate::{movers, serial};

pub struct Tenants {
    /// Tenant B's guest, as B lists it.
    pub victim: Value,
    pub log: String,
    pub qemu_log: String,
    /// These are the findings of an outgoing and an incoming Mover of tenant B.
    pub mover_reports: [String; 2],
    pub tenant_b: u64,
    pub serial: String,
}

pub static TENANTS: LazyLock<Tenants> = LazyLock::new(|| {
    let only_b = "management = [ 'toolstack=toolstack-b,address=10.0.2.16/24,gateway=10.0.2.2' ]";
    let folder = Folder::new("partitioned", only_b);
    let targets = "guest={first-guest} service={netback-b} backend={netback-a} dom0=0";
    let script = format!(
        "await-held vm={{blkback-b}}; intrude console={{console}} {targets}; \
         sweep {targets}; destroy {targets};"
    );
    folder.probe("toolstack-a", "toolstack", "", &script);
    let targets = "own={third-guest} guest={first-guest} backend={netback-b} \
                   service={toolstack-b} dom0=0";
    let script = format!("emulate {targets}; sweep {targets}; destroy {targets};");
    folder.probe("qemu", "qemu", "", &script);
    serial::add_talkers(&folder);
    let first_guest = folder.resolve();

    let lab = Host::lab(&folder.0).volume("probe", part("bin/privilege-probe"));
    let host = lab.with_program("mover", &movers::program(&folder)).boot();
    let serial = serial::after_talkers(&host);
    let tenant_b = host.toolstack("toolstack-b");
    let settings = ["kernel='probe'", "ramdisk=''", "memory=4", "extra='ask;'", "vif=['']"];
    let guest = settings.iter().fold(tenant_b.guest("victim"), |guest, line| guest.set(line));
    guest.create(&[]).ok();
    let victim = tenant_b.json(&["list"])[0].clone();
    assert_eq!(victim["domid"], first_guest, "the probe aimed at another domain");
    // The probe sees this, since it has the host-wide controls, and starts.
    tenant_b.xoar(&["service", "hold", "blkback-b"]).ok();
    let log = probes::log(&host, "toolstack-a");
    let after = &tenant_b.json(&["list"])[0];
    assert_eq!(after["serial"], victim["serial"]);
    assert!(matches!(after["state"].as_str(), Some("running" | "blocked")), "{after}");

    let pc = tenant_b.file("pc.cfg", "name = 'pc'\ntype = 'hvm'\nvif = ['']");
    assert_eq!(tenant_b.json(&["create", "--paused", &pc])["domid"], first_guest + 2);
    let qemu_log = tenant_b.guest("pc").connect().expect("probe done");
    let mover_reports = movers::reports(&tenant_b, "victim");
    let tenant_b = tenant_b.service("toolstack-b")["domid"].as_u64().unwrap();
    Tenants { victim, log, qemu_log, mover_reports, tenant_b, serial }
});
