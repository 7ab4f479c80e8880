//! The default host, with a probe beside it for each class and Xen's log of the rights in use.
//!
//! The targets are `guest`, a running guest of the real Toolstack; `service`, the real NetBack;
//! `backend`, which is delegated to the Toolstack probe alone; `unsealed` and `sealed`, which the
//! Builder probe makes for that Toolstack, the latter linked to both backend probes and to
//! `private`, which is made likewise; `own`, the other of a guest and its private application; and `dom0`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use system_harness::{Guest, Host, Output, Shell, Value, part};

use crate::matrix::Matrix;
use crate::probes::{self, Folder};

/// Longer than a waiting probe sleeps.
const NAP: Duration = Duration::from_millis(500);
const DELEGATED: &str = "allow_delegation(probe-toolstack)";
const ON_REQUEST: &str = "allow_delegation(toolstack); restart_policy [timer, '1h']";
const PERMITS: &str = "permit_hypercall(sysctl.physinfo); permit_hypercall(domctl.getvcpuinfo); \
                       permit_hypercall(platform_op.get_cpuinfo)";

/// Each probe's column, class, block and first commands, in the order in which they sweep. The
/// last two destroy what the others aim at.
const PROBES: [(&str, &str, &str, &str); 10] = [
    ("custom", "custom", "", ""),
    ("permitted", "custom", PERMITS, ""),
    ("state", "xenstore-state", "", ""),
    ("logic", "xenstore-logic", "", ""),
    ("console", "console", "", ""),
    ("netback", "netback", DELEGATED, ""),
    ("blkback", "blkback", DELEGATED, ""),
    ("nic", "nic", "", ""),
    (
        "builder",
        "builder",
        "serve(probe-toolstack)",
        "create guest=100 owner={probe-toolstack}; create guest=101 owner={probe-toolstack}; \
         seal guest=101; create guest=102 owner={probe-toolstack}; \
         create-private vm=103 owner={probe-toolstack}; seal guest=103; \
         create guest=104 owner={probe-toolstack}; seal guest=104;",
    ),
    (
        "toolstack",
        "toolstack",
        "",
        "link client=101 service={probe-netback}; link client=101 service={probe-blkback}; \
         link-red client=101 service={probe-netback}; link client=104 service={probe-blkback}; \
         link-private vm=103 own=101 third=104 backend={probe-netback};",
    ),
];

pub struct Seen {
    pub matrix: Matrix,
    /// The FLASK type and `class.permission` of each right that was used.
    pub used: BTreeSet<(String, String)>,
    pub info: Value,
    pub services: Value,
    pub victim: Value,
    pub toolstack_log: String,
    /// What two guests logged that tried to share.
    pub pair: String,
    pub denied_logs: String,
    pub privileges: String,
}

pub static SEEN: LazyLock<Seen> = LazyLock::new(|| {
    let folder = folder();
    let first_guest = folder.resolve();
    let host = Host::lab(&folder.0)
        .volume("probe", part("bin/privilege-probe"))
        .volume("private-probe", part("bin/privilege-probe"))
        .volume("half", half_a_kernel(&folder))
        .volume("sector", halting_disk(&folder))
        .volume("operations", folder.0.join("operations"))
        .volume("private-operations", folder.0.join("operations"))
        .boot();
    let (info, services) = (host.json(&["info"]), host.json(&["list", "--services"]));
    let mut running = start_guest(&host, "victim", "await-hold; take;", "vif=['']");
    let victim = host.json(&["list"])[0].clone();
    assert_eq!(victim["domid"], first_guest, "the probes aim at another domain");

    let mut matrix = Matrix::default();
    let service = host.service("netback")["domid"].clone();
    let targets = format!("guest={first_guest} service={service} sealed=101 unsealed=100 dom0=0");
    let sweep = |own| format!("sweep {targets} own={own}; destroy {targets} own={own};");
    let application = format!(
        "class='private'; image='private-probe'; extra='{}'\n\
         files=['/operations=private-operations']; routes=['disk:*=private']",
        sweep(first_guest + 1)
    );
    let private = format!("private={}", host.file("probe.cfg", application));
    let script = format!("offer peer={first_guest}; {}", sweep(first_guest + 2));
    let mut sweeper = start_guest(&host, "sweeper", &script, &private);
    assert_eq!(u64::from(sweeper.domid()), first_guest + 1, "the victim aims at another domain");
    let offered = sweeper.expect("probe done").replace('\r', "");
    matrix.add("guest", &offered);
    let mut console = host.command(&["console", "private/sweeper/probe"]);
    let log = Shell::open("private", &mut console, host.home()).expect("probe done");
    matrix.add("private", &log.replace('\r', ""));
    running.expect("probe waits");
    host.xoar(&["pause", "victim"]).ok();
    host.wait_for_timers(NAP);
    host.xoar(&["unpause", "victim"]).ok();
    let pair = offered + &running.expect("probe done");

    let columns = PROBES.map(|(column, ..)| column);
    for together in [&columns[..8], &columns[8..9], &columns[9..]] {
        start_probes(&host, together);
        for column in together {
            matrix.add(column, &probes::log(&host, &format!("probe-{column}")));
        }
    }
    drop((running, sweeper));

    let toolstack_log = probes::log(&host, "probe-toolstack");
    let denied_logs = host.xoar(&["service", "logs", "denied"]).ok();
    let privileges = host.xoar(&["service", "privileges", "probe-permitted"]).ok();
    let used = work(host);
    Seen { matrix, used, info, services, victim, toolstack_log, pair, denied_logs, privileges }
});

fn folder() -> Folder {
    let folder = Folder::new("public-cloud", "trace_privileges = 1");
    for (backend, device) in [("netback", "(network); nic_vm [event]"), ("blkback", "(storage)")] {
        let block = format!("assign_pci_class{device}; {ON_REQUEST}");
        folder.write(&format!("{backend}.cfg"), &format!("serviceVM {{ {block} }}"));
    }
    folder.probe("denied", "custom", "", "ask;");
    for (column, class, block, first) in PROBES {
        let targets = "guest={first-guest} service={netback} backend={probe-netback} sealed=101 \
                       private=103 dom0=0";
        let intrude = match class {
            "toolstack" => format!("intrude console={{console}} {targets};"),
            _ => String::new(),
        };
        // The Builder's sweep seals one of its two unfinished guests.
        let unsealed = if matches!(class, "builder" | "toolstack") { [100, 102] } else { [100; 2] };
        let [swept, destroyed] = unsealed.map(|id| match class {
            "toolstack" => targets.into(),
            _ => format!("{targets} unsealed={id}"),
        });
        let script = format!("{first} await-hold; {intrude} sweep {swept}; destroy {destroyed};");
        folder.probe(&format!("probe-{column}"), class, block, &script);
    }
    folder
}

/// Its headers are whole, and since it is packed, nothing shows that the rest is missing.
fn half_a_kernel(folder: &Folder) -> PathBuf {
    let (file, kernel) =
        (folder.0.join("half"), std::fs::read(part("bin/privilege-probe")).unwrap());
    std::fs::write(&file, &kernel[..kernel.len() - 8192]).unwrap();
    Output::of(Command::new("gzip").arg(&file), b"").ok();
    file.with_extension("gz")
}

/// A PC that has nothing to boot would end by itself.
fn halting_disk(folder: &Folder) -> PathBuf {
    let (file, mut disk) = (folder.0.join("sector"), vec![0; 1 << 20]);
    disk[..3].copy_from_slice(&[0xf4, 0xeb, 0xfd]);
    disk[510..512].copy_from_slice(&[0x55, 0xaa]);
    std::fs::write(&file, disk).unwrap();
    file
}

fn start_guest(host: &Host, name: &str, script: &str, more: &str) -> Guest {
    let settings = ["kernel='probe'", "ramdisk='operations'", "memory=4", more];
    let guest = settings.iter().fold(host.guest(name), |guest, line| guest.set(line));
    guest.set(&format!("extra='{script}'")).create(&[]).ok();
    host.guest(name).connect()
}

/// A probe notices that it is stopped only if it was due to run meanwhile.
fn start_probes(host: &Host, columns: &[&str]) {
    let names = Vec::from_iter(columns.iter().map(|column| format!("probe-{column}")));
    for name in &names {
        host.wait_for_serial(&format!("({name}) probe waits"));
        host.xoar(&["service", "hold", name]).ok();
    }
    host.wait_for_timers(NAP);
    names.iter().for_each(|name| drop(host.xoar(&["service", "release", name]).ok()));
}

/// Does what is left of a host's work, up to powering off, and returns the rights that were used.
fn work(host: Host) -> BTreeSet<(String, String)> {
    host.xoar(&["dmesg"]).ok();
    // That rolls NetBack back too.
    host.xoar(&["service", "restart", "netback-nic"]).ok();
    // The probe is a small kernel and no driver VM, so Xen goes back to the old image.
    let [program, kernel] = ["bin/netback", "bin/privilege-probe"].map(part);
    let [program, kernel] = [&program, &kernel].map(|path| path.to_str().unwrap());
    host.xoar(&["service", "upgrade", "netback", program, "--kernel", kernel, "--timeout", "10"])
        .fails();
    // It ends in mid-build, and the Builder clears up.
    let message = host.tiny_guest("half").set("kernel='half'").create(&[]).fails();
    assert!(message.contains("`half`"), "{message}");
    host.xoar(&["service", "dump-core", "denied", &host.file("denied.core", "")]).ok();
    let pc = host.file("pc.cfg", "name = 'pc'\ntype = 'hvm'\ndisk = ['sector,,hda']");
    host.xoar(&["create", &pc, "viridian=1", "rtc_timeoffset=60"]).ok();
    host.curl("toolstack", Some("toolstack"), ("POST", "/v1/guests/pc/screen"), b"").ok();
    host.xoar(&["vcpu-list", "pc"]).ok();
    host.xoar(&["mem-set", "pc", "30"]).ok();
    host.xoar(&["rename", "pc", "box"]).ok();
    host.xoar(&["host", "set-clock"]).ok();
    host.xoar(&["shutdown", "box"]).ok();
    host.xoar(&["destroy", "box"]).ok();

    // The Toolstack probe will not answer, and the host waits for it no longer than it must.
    host.xoar(&["host", "power-off", "--grace", "0"]).ok();
    host.wait_for_serial("Entering ACPI S5");
    host.serial().lines().filter_map(granted).flatten().collect()
}

/// Reads `avc:  granted  { PERMISSION... } for ... scontext=U:R:TYPE tcontext=... tclass=CLASS`.
fn granted(line: &str) -> Option<Vec<(String, String)>> {
    let (permissions, rest) = line.split_once("avc:  granted")?.1.split_once('}')?;
    let field = |name| rest.split_whitespace().find_map(|word| word.strip_prefix(name));
    let (label, class) = (field("scontext=")?.rsplit(':').next()?, field("tclass=")?);
    let names = permissions.split_whitespace().skip(1);
    Some(names.map(|name| (label.into(), format!("{class}.{name}"))).collect())
}
