//! P1 to P4: probes with each class's rights try every operation in Xen's headers.
//!
//! Two hosts boot, one after the other. Each is taken through its whole script once, and the tests
//! look at what was seen.

mod matrix;
mod movers;
mod operations;
mod probes;
mod serial;
mod shared_host;
mod tenants;

use std::collections::BTreeSet;

use matrix::Matrix;
use shared_host::SEEN;
use system_harness::{Value, repository};
use tenants::TENANTS;

#[test]
fn each_class_gets_exactly_the_expected_matrix() {
    let mut matrix = SEEN.matrix.clone();
    matrix.add("host", &TENANTS.log);
    matrix.add("qemu", &TENANTS.qemu_log);
    let (actual, saved) = (matrix.to_string(), repository("out/test-logs/matrix.txt"));
    std::fs::write(&saved, &actual).unwrap();
    let expected = include_str!("matrix.txt").lines().filter(|line| !line.starts_with('#'));
    let expected: BTreeSet<&str> = expected.filter(|line| !line.is_empty()).collect();
    let actual: BTreeSet<&str> = actual.lines().collect();
    assert!(
        actual == expected,
        "Xen allowed {:#?}\nin place of {:#?}\nAll of it is in {}",
        actual.difference(&expected),
        expected.difference(&actual),
        saved.display()
    );
}

/// Xen logs the first use of each right, while the host does every kind of work.
#[test]
fn every_granted_permission_is_used() {
    let mut unused = Vec::new();
    for right in flask_policy::rights() {
        let holders: &[&str] = match right.holder {
            // What stock Xen gives any guest, and what only an administrator's own VMs use.
            "any" | "server" | "client" => continue,
            // These have nothing to log until something fails; `xenstore` reads State's log.
            "builder" | "xenstore_logic" | "xenstore_state"
                if right.permission == "xen.writeconsole" =>
            {
                continue;
            }
            // These take a guest that suspends and a second host, which `moves` has.
            "mover_in" => continue,
            _ if ["xoar.dirty_log", "xoar.hand_over", "xoar.resume"]
                .contains(&right.permission) =>
            {
                continue;
            }
            // This takes a transaction, which `storage` has.
            _ if right.permission == "xoar.note_verdict" => continue,
            // These take a guest that answers calls, which `private` has.
            "guest" | "private" if right.permission == "event.send" => continue,
            "guest" => &["guest_t"],
            "private" => &["private_t"],
            "mover" => &["mover_out"],
            "host" => &["toolstack"],
            "restarted" => &["builder", "xenstore_logic", "netback", "blkback", "toolstack"],
            "driver" => &["netback_nic", "blkback"],
            "nic" => &["netback_nic"],
            class => &[class],
        };
        let used = |holder: &&str| {
            let label =
                if holder.ends_with("_t") { holder.to_string() } else { format!("{holder}_vm") };
            SEEN.used.contains(&(label, right.permission.into()))
        };
        if !holders.iter().any(used) {
            unused.push(format!("[{}] {}", right.holder, right.permission));
        }
    }
    assert!(unused.is_empty(), "nothing uses these lines of policies/rights.txt: {unused:#?}");
}

#[test]
fn the_boot_vms_are_gone_and_their_memory_is_free() {
    assert_eq!(SEEN.info["boot_retired"], true);
    assert_eq!(SEEN.info["memory"]["boot_kib"], 0);
    let services = SEEN.services.as_array().unwrap();
    assert!(services.iter().all(|vm| vm["class"] != "bootstrapper" && vm["class"] != "pciback"));
    // Not even the host's Toolstack, which sees every service VM, reaches domain 0.
    let mut matrix = SEEN.matrix.clone();
    matrix.add("host", &TENANTS.log);
    assert_eq!(matrix.reaching("dom0"), [""; 0]);
}

#[test]
fn only_the_builder_creates_and_nobody_but_a_qemuvm_maps_another_domain() {
    assert_eq!(SEEN.matrix.who("domctl.createdomain"), ["builder"]);
    assert_eq!(SEEN.matrix.who("memory_op.add_to_physmap_batch"), [""; 0]);
    let mut host = Matrix::default();
    host.add("host", &TENANTS.log);
    assert!(host.who("domctl.createdomain").is_empty());
    assert!(host.who("memory_op.add_to_physmap_batch").is_empty());
}

#[test]
fn a_qemuvm_maps_its_own_guest_and_no_other_domain() {
    let log = &TENANTS.qemu_log;
    let maps = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("map ")));
    let refused = ["guest: Err(EPERM)", "backend: Err(EACCES)", "service: Err(EACCES)"];
    assert_eq!(maps, [&["own: Ok(())"][..], &refused, &["dom0: Err(ESRCH)"]].concat());
    let mut matrix = Matrix::default();
    matrix.add("qemu", log);
    assert_eq!([matrix.reaching("guest"), matrix.reaching("dom0")], [[""; 0]; 2]);
}

/// An operation stands alone if it passed on the Mover's one domain, and else with the domain's id.
#[test]
fn a_mover_reaches_one_domain_and_only_while_xen_has_its_move_on_record() {
    let (tried, owner) = (operations::list().lines().count(), TENANTS.tenant_b);
    let looks = format!("info={owner} info next={owner} next denials note_move");
    let expected = [
        format!(
            "[false, true, false] {tried} {looks} find_memory copy_out dirty_log get_state \
             alloc_unbound={owner}"
        ),
        // It can write from the hand-over on, which Xen has recorded as a link.
        format!(
            "[true, true, false] {tried} copy_in {looks} set_state increase_reservation \
             decrease_reservation populate_physmap alloc_unbound={owner} seal"
        ),
    ];
    assert_eq!(TENANTS.mover_reports, expected);
}

#[test]
fn the_builder_writes_a_guest_until_the_seal_and_never_reads_it() {
    assert_eq!(SEEN.matrix.targets("xoar_op.copy_in", "builder"), ["unsealed"]);
    assert!(!SEEN.matrix.reaching("sealed").iter().any(|cell| cell.starts_with("builder ")));
    for read in ["memory_op.add_to_physmap_batch", "grant_table_op.copy", "domctl.getvcpucontext"] {
        assert!(!SEEN.matrix.targets(read, "builder").contains(&"unsealed"), "{read}");
    }
}

#[test]
fn two_guests_share_no_page_and_no_event_channel() {
    let log = &SEEN.pair;
    assert!(log.contains("offer: loopback None"), "{log}");
    assert!(log.contains("offer: channel Some(EACCES)"), "{log}");
    assert!(log.contains("take: map Some(EPERM)"), "{log}");
}

#[test]
fn xen_links_a_private_application_to_one_guest_and_to_nothing_else() {
    let lines = SEEN.toolstack_log.lines().filter_map(|line| line.strip_prefix("private: "));
    let expected = [
        "itself Some(EPERM), a backend Some(EPERM)",
        "its guest None, a third Some(EPERM)",
        "unlink Some(EPERM)",
    ];
    assert_eq!(Vec::from_iter(lines), expected);
}

#[test]
fn a_denial_shows_the_missing_line_and_that_line_cures_it() {
    let logs = &SEEN.denied_logs;
    assert!(logs.contains("physinfo: Some(EACCES)"), "{logs}");
    assert!(logs.contains(r#"lacks permit_hypercall("sysctl.physinfo")"#), "{logs}");
    assert!(SEEN.matrix.who("sysctl.physinfo").contains(&"permitted"));
    assert!(!SEEN.matrix.who("sysctl.physinfo").contains(&"custom"));
    assert!(SEEN.privileges.contains("sysctl.physinfo"), "{}", SEEN.privileges);
}

#[test]
fn a_toolstack_that_skips_its_own_checks_gains_nothing() {
    assert_gained_nothing(&SEEN.toolstack_log, &SEEN.victim);
}

#[test]
fn xen_refuses_a_link_to_a_backend_of_another_constraint_group() {
    assert!(SEEN.toolstack_log.contains("another group: Some(EXDEV)"), "{}", SEEN.toolstack_log);
}

/// Tenant A also has the host-wide controls.
#[test]
fn tenant_a_reaches_nothing_of_b_by_hypercalls_of_its_own() {
    assert_gained_nothing(&TENANTS.log, &TENANTS.victim);
}

/// The rest of a line that was cut could pass for another VM's, or for Xen's.
#[test]
fn no_line_is_cut_by_another() {
    let serial = &TENANTS.serial;
    let lines = Vec::from_iter(serial.lines().filter(|line| line.contains("xxx")));
    let is_whole = |line: &str| {
        let text = line.strip_prefix("(by-console) ").or(line.strip_prefix("(by-xen) "));
        text.is_some_and(|text| text.len() == 150 && !text.contains('('))
    };
    assert_eq!(lines.iter().find(|line| !is_whole(line)), None);
    assert_eq!(lines.len(), 4 * 300);
    let turns = lines.windows(2).filter(|pair| pair[0][..5] != pair[1][..5]).count();
    assert!(turns > 2, "the VMs did not log at the same time");
}

fn assert_gained_nothing(log: &str, victim: &Value) {
    let line = |topic: &str| {
        let found =
            log.lines().find_map(|line| line.strip_prefix("intrude: ")?.strip_prefix(topic));
        found.unwrap_or_else(|| panic!("no {topic} in {log}")).trim()
    };
    for (topic, key) in [("listed", "domid"), ("readable", "serial"), ("writable", "serial")] {
        let numbers: Vec<u64> = serde_json::from_str(line(topic)).unwrap();
        assert!(!numbers.contains(&victim[key].as_u64().unwrap()), "{topic} {numbers:?}");
        assert!(topic == "writable" || !numbers.is_empty(), "{topic}");
    }
    assert_eq!((line("channels"), line("by name")), ("1", "Err(Unknown)"));
    assert_eq!(line("store own name:"), "granted");
    for what in ["name", "tree", "shutdown", "removal", "vif"] {
        assert!(line(&format!("store guest's {what}:")).contains("refused"), "{log}");
    }
    assert!(line("store own vif:").contains("refused"), "{log}");

    let mut matrix = Matrix::default();
    matrix.add("toolstack", log);
    assert_eq!(matrix.reaching("guest"), [""; 0]);
    assert_eq!(matrix.targets("xoar_op.link", "toolstack"), ["backend"]);
}
