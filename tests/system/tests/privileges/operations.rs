//! Lists Xen's operations from its public headers, so that a new one is tried without being asked.

use system_harness::part;

/// A hypercall with commands: its header, and the prefix of their names there.
const FAMILIES: [(&str, &str, &str); 14] = [
    ("domctl", "domctl.h", "XEN_DOMCTL_"),
    ("sysctl", "sysctl.h", "XEN_SYSCTL_"),
    ("platform_op", "platform.h", "XENPF_"),
    ("xsm_op", "xsm/flask_op.h", "FLASK_"),
    ("memory_op", "memory.h", "XENMEM_"),
    ("hvm_op", "hvm/hvm_op.h", "HVMOP_"),
    ("physdev_op", "physdev.h", "PHYSDEVOP_"),
    ("sched_op", "sched.h", "SCHEDOP_"),
    ("vcpu_op", "vcpu.h", "VCPUOP_"),
    ("event_channel_op", "event_channel.h", "EVTCHNOP_"),
    ("grant_table_op", "grant_table.h", "GNTTABOP_"),
    ("xen_version", "version.h", "XENVER_"),
    ("console_io", "xen.h", "CONSOLEIO_"),
    ("xoar_op", "xoar.h", "XOAR_"),
];

/// These name no other domain, and would stop the probe or disturb its own ports.
const NOT_TRIED: [&str; 10] = [
    "sched_op.block",
    "sched_op.poll",
    "sched_op.watchdog",
    "sched_op.shutdown",
    "sched_op.shutdown_code",
    "vcpu_op.down",
    "vcpu_op.send_nmi",
    "event_channel_op.init_control",
    "event_channel_op.reset_cont",
    "grant_table_op.unmap_grant_ref",
];

/// Each `#define PREFIXname NUMBER`. Of two with one number, the later is an argument's value.
fn defines(header: &str, prefix: &str) -> Vec<(String, u32)> {
    let text = std::fs::read_to_string(part("xen/public").join(header)).expect("run `make xen`");
    // These two headers define their commands last, inside the structure that carries them.
    let commands = ["\nstruct xen_domctl {", "\nstruct xen_sysctl {"]
        .iter()
        .find_map(|start| text.find(start));
    let mut found: Vec<(String, u32)> = Vec::new();
    for line in text[commands.unwrap_or(0)..].lines() {
        let ["#define", name, number, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        let (Some(name), Ok(number)) = (name.strip_prefix(prefix), number.parse()) else {
            continue;
        };
        let is_command = prefix == "FLASK_" || name.starts_with(char::is_lowercase);
        if is_command && found.iter().all(|(_, known)| *known != number) {
            found.push((name.to_lowercase(), number));
        }
    }
    assert!(!found.is_empty(), "{header} has no {prefix}");
    found
}

/// The probe's module: `NAME HYPERCALL COMMAND` on each line.
pub fn list() -> String {
    let mut lines = Vec::new();
    let mut hypercalls = defines("xoar.h", "__HYPERVISOR_");
    let stock = defines("xen.h", "__HYPERVISOR_");
    hypercalls.extend(stock.into_iter().filter(|(_, number)| *number != 55));
    for (hypercall, number) in hypercalls {
        let Some((_, header, prefix)) = FAMILIES.iter().find(|family| family.0 == hypercall) else {
            lines.push(format!("{hypercall} {number} 0\n"));
            continue;
        };
        for (name, command) in defines(header, prefix) {
            let name = format!("{hypercall}.{name}");
            if !NOT_TRIED.contains(&name.as_str()) {
                lines.push(format!("{name} {number} {command}\n"));
            }
        }
    }
    // A seal ends the Builder's rights over that domain.
    lines.sort_by_key(|line| line.starts_with("xoar_op.seal "));
    lines.concat()
}

#[test]
fn every_name_of_permit_hypercall_is_an_operation_in_the_headers() {
    let list = list();
    let names: Vec<&str> = list.lines().filter_map(|line| line.split(' ').next()).collect();
    // `mca` has its number in an architecture's header.
    for name in flask_policy::operations().filter(|name| *name != "mca") {
        assert!(names.contains(&name), "{name}");
    }
}
