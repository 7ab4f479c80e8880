//! Probes with each class's rights, and a guest, make Xoar's hypercalls with random arguments, all
//! at once. `XOAR_SEED` picks the arguments; how the probes interleave differs from run to run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nanos::abi::sys;
use system_harness::{Host, part, repository, seed, soak};

const RESTARTED: &str = "restart_policy [event, 'watchdog=1h']";
const TENANT: &str = "allow_delegation(probe-toolstack); restart_policy [timer, '1h']";
const SHARED: &str =
    "allow_delegation(probe-toolstack); allow_delegation(probe-host); restart_policy [event]";
const BUILDER: &str = "serve(probe-toolstack); serve(probe-host); restart_policy [event]";
const DRIVER: &str = "assign_pci_device(0, 3, 0); restart_policy [event]";

/// Each probe's name, class, block and options.
const PROBES: [(&str, &str, &str, &str); 11] = [
    ("custom", "custom", "", ""),
    ("driver", "custom", DRIVER, "snapshot=call device=1"),
    ("state", "xenstore-state", "", ""),
    ("logic", "xenstore-logic", RESTARTED, "snapshot=call"),
    ("console", "console", "", ""),
    ("netback", "netback", TENANT, "snapshot=suspend"),
    ("blkback", "blkback", SHARED, "snapshot=suspend"),
    ("nic", "nic", RESTARTED, "snapshot=suspend"),
    ("builder", "builder", BUILDER, "snapshot=call"),
    ("toolstack", "toolstack", "", ""),
    ("host", "toolstack", RESTARTED, "snapshot=call"),
];

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn random_arguments_leave_the_host_working_and_gain_nothing() {
    let host = Host::lab(folder()).volume("tiny", part("bin/random-probe")).boot();
    let real = host.toolstack("toolstack");
    let start_guest = |name| {
        real.tiny_guest(name).set(&format!("extra='{}'", options(PROBES.len()))).create(&[]).ok();
        successes(&real.guest(name).connect().expect("probe done"), "")
    };
    assert_eq!(start_guest("during"), BTreeMap::new());

    let mut seen = BTreeMap::new();
    for (name, ..) in PROBES {
        let prefix = format!("(probe-{name}) ");
        host.wait_for_serial(&format!("{prefix}probe done"));
        seen.insert(name, successes(&host.serial(), &prefix));
    }
    println!("successes by command, with seed {}: {seen:?}", seed());
    let who = |command| {
        let able = seen.iter().filter(|(_, successes)| successes.contains_key(&command));
        Vec::from_iter(able.map(|(name, _)| *name))
    };
    for command in [sys::XOAR_copy_in, sys::XOAR_seal, sys::XOAR_read_image] {
        assert!(who(command).iter().all(|name| *name == "builder"), "{command}: {seen:?}");
    }
    for command in [sys::XOAR_delegate, sys::XOAR_pci_list, sys::XOAR_retire, sys::XOAR_keep_image]
    {
        assert_eq!(who(command), [""; 0], "{command}");
    }
    assert_eq!(who(sys::XOAR_audit_read), ["host"]);
    assert_eq!(seen["custom"], BTreeMap::new());
    // The arguments get past the first checks.
    assert_eq!(who(sys::XOAR_read_image), ["builder"]);
    assert_eq!(who(sys::XOAR_hold), ["host", "toolstack"]);

    assert_eq!(start_guest("after"), BTreeMap::new());
    host.assert_xen_is_well();
}

fn options(probe: usize) -> String {
    format!("seed={} calls={}", seed() * 100 + probe as u32, soak(4_000, 100_000))
}

/// The default host, whose host-wide controls belong to a probe.
fn folder() -> PathBuf {
    let folder = Host::fresh_home();
    let write = |file: &str, text: &str| std::fs::write(folder.join(file), text).unwrap();
    let base = repository("configs/hosts/public-cloud");
    write("host.cfg", &format!("base = {base:?}\ntoolstack = 'probe-host'\n"));
    write("lab.json", r#"{ "extra_devices": ["e1000e"] }"#);
    for (index, (name, class, block, more)) in PROBES.into_iter().enumerate() {
        let config = format!(
            "name = 'probe-{name}'\nclass = '{class}'\nimage = 'random-probe'\nmemory = 4\n\
             extra = '{} {more}'\nserviceVM {{ {block} }}\n",
            options(index)
        );
        write(&format!("probe-{name}.cfg"), &config);
    }
    folder
}

/// How often each command succeeded, from the lines of a log that have `prefix`.
fn successes(log: &str, prefix: &str) -> BTreeMap<u32, u32> {
    let start = format!("{prefix}succeeded ");
    let pair = |line: &str| {
        let (command, count) = line.split_once(&start)?.1.trim().split_once(' ')?;
        command.parse().ok().zip(count.parse().ok())
    };
    log.lines().filter_map(pair).collect()
}
