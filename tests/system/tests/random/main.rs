//! Probes with each class's rights, and a guest, make Xoar's hypercalls with random arguments, all
//! at once. `XOAR_SEED` picks the arguments; how the probes interleave differs from run to run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nanos::abi::sys;
use system_harness::traveller::console;
use system_harness::{Host, Xoar, part, repository, seed, soak};
use xoar_api::{Layout, SavedGuest};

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
    let probe = part("bin/random-probe");
    let host = Host::lab(folder()).with_program("mover", &probe).volume("tiny", &probe);
    let host = host.volume("application", probe).boot();
    let real = host.toolstack("toolstack");
    let start_guest = |name| {
        let [own, private] = [0, 1].map(|it| format!("extra='{}'", options(PROBES.len() + it)));
        let file =
            real.file("keys.cfg", format!("class='private'\nimage='application'\n{private}"));
        real.tiny_guest(name).set(&own).set(&format!("private={file}")).create(&[]).ok();
        for vm in [name.to_owned(), format!("private/{name}/keys")] {
            assert_eq!(
                successes(&console(&real, &vm).expect("probe done"), ""),
                BTreeMap::new(),
                "{vm}"
            );
        }
    };
    start_guest("during");
    let [outgoing, incoming] = movers(&real);
    let reading = [sys::XOAR_find_memory, sys::XOAR_copy_out, sys::XOAR_dirty_log];
    let writing = [sys::XOAR_copy_in, sys::XOAR_seal, sys::XOAR_set_state];
    assert!(reading[..2].iter().all(|it| outgoing.contains(it)), "{outgoing:?}");
    assert!(!writing.iter().any(|it| outgoing.contains(it)), "{outgoing:?}");
    assert!(incoming.contains(&sys::XOAR_copy_in) && incoming.contains(&sys::XOAR_set_state));
    assert!(!reading.iter().any(|it| incoming.contains(it)), "{incoming:?}");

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
    let of_the_boot =
        [sys::XOAR_delegate, sys::XOAR_pci_list, sys::XOAR_retire, sys::XOAR_keep_image];
    let of_movers = (sys::XOAR_note_move..=sys::XOAR_set_state).chain([sys::XOAR_read_keys]);
    for command in of_the_boot.into_iter().chain(of_movers) {
        assert_eq!(who(command), [""; 0], "{command}");
    }
    assert_eq!(who(sys::XOAR_audit_read), ["host"]);
    assert_eq!(seen["custom"], BTreeMap::new());
    // The arguments get past the first checks.
    assert_eq!(who(sys::XOAR_read_image), ["builder"]);
    assert_eq!(who(sys::XOAR_hold), ["host", "toolstack"]);

    start_guest("after");
    host.assert_xen_is_well();
}

/// Returns the commands that have succeeded in outgoing Movers, and in incoming ones.
fn movers(toolstack: &Xoar) -> [BTreeSet<u32>; 2] {
    let layout = Layout { seen_mib: 8, ..Default::default() };
    let config = SavedGuest { layout, disks: Vec::new() }
        .before("name = 'newcomer'\ntype = 'pvh'\nkernel = 'tiny'\nmemory = 8\n");
    let (core, mut seen) = (toolstack.file("probe.core", ""), [BTreeSet::new(), BTreeSet::new()]);
    for _ in 0..soak(2, 25) {
        toolstack.tiny_guest("captive").create(&["-p"]).ok();
        let restore = ("POST", "/v1/restore");
        let answers = [
            toolstack.xoar(&["dump-core", "captive", &core]).fails(),
            toolstack.curl("toolstack", Some("toolstack"), restore, config.as_bytes()).ok(),
        ];
        for (seen, answer) in seen.iter_mut().zip(answers) {
            assert!(answer.contains("succeeded"), "{answer}");
            seen.extend(successes(&answer.replace(';', "\n"), "").into_keys());
        }
        toolstack.xoar(&["destroy", "captive"]).ok();
    }
    println!("commands that succeeded in Movers: {seen:?}");
    seen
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
