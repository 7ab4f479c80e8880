//! Writes the policy's source for one host.

use std::fmt::{self, Write};

use xen_abi::Class;

use crate::tables::{GATES, RIGHTS};
use crate::vm::{Vm, context, identifier};

/// The type of each of Xen's initial labels, but for the Bootstrapper's.
const INITIAL: [(&str, &str); 12] = [
    ("xenboot", "xenboot_t"),
    ("xen", "xen_t"),
    ("domio", "hardware_t"),
    ("domxen", "hardware_t"),
    ("unlabeled", "unlabeled_t"),
    ("security", "security_t"),
    ("ioport", "hardware_t"),
    ("iomem", "hardware_t"),
    ("irq", "hardware_t"),
    ("device", "device_t"),
    ("domU", "unlabeled_t"),
    ("domDM", "unlabeled_t"),
];

fn rule(out: &mut String, verb: &str, source: &str, targets: &str, what: &str) -> fmt::Result {
    writeln!(out, "{verb} {{ {source} }} {{ {targets} }}:{};", what.replacen('.', " ", 1))
}

/// Everything that follows Xen's own definitions. With `trace`, Xen logs each use of a privilege.
pub fn source(plan: &[Vm], trace: bool) -> Result<String, fmt::Error> {
    let implied =
        [Class::Guest, Class::Private, Class::Bootstrapper, Class::MoverOut, Class::MoverIn];
    let implied = implied.map(|class| Vm::new(class.name(), class));
    let vms: Vec<&Vm> = implied.iter().chain(plan).collect();
    let mut text = String::new();
    let out = &mut text;
    let verbs: &[&str] = if trace { &["allow", "auditallow"] } else { &["allow"] };
    let grant = |out: &mut String, source: &str, targets: &str, permission: &str| {
        verbs.iter().try_for_each(|verb| rule(out, verb, source, targets, permission))
    };

    let classes = Class::ALL.iter().map(|class| class.name());
    for kind in classes.chain(["mover", "host", "restarted", "driver"]) {
        writeln!(out, "attribute {};", identifier(kind))?;
    }
    out.write_str(include_str!("../base.te"))?;
    for vm in &vms {
        let (label, own) = (vm.label(), vm.own_label());
        writeln!(out, "type {label}, vm, {};\ntype {own}, itself;", vm.kinds().join(", "))?;
        writeln!(out, "type_transition {label} {label}:domain {own};")?;
    }

    for vm in &vms {
        let label = vm.label();
        for right in RIGHTS.iter().filter(|right| right.holder == "any") {
            rule(out, "allow", &label, &vm.targets(right.targets), right.permission)?;
        }
        let own = vm.own_rights().map(|right| (right.targets, right.permission));
        let permitted = vm.permitted().map(|(_, gate)| (gate.target, gate.permission));
        for (targets, permission) in own.chain(permitted) {
            grant(out, &label, &vm.targets(targets), permission)?;
        }
    }
    for (server, client) in plan.iter().flat_map(|vm| vm.clients.iter().map(move |c| (vm, c))) {
        let (server, client) = (server.label(), Vm::new(client, Class::Custom).label());
        for (holder, source, target) in [("server", &server, &client), ("client", &client, &server)]
        {
            for right in RIGHTS.iter().filter(|right| right.holder == holder) {
                grant(out, source, target, right.permission)?;
            }
        }
    }
    for right in RIGHTS.iter().filter(|right| right.holder.ends_with("_t")) {
        grant(out, right.holder, right.targets, right.permission)?;
    }

    for gate in GATES.iter() {
        let Some(promise) = gate.promise else { continue };
        let sources = promise.except.iter().fold("vm".to_owned(), |set, kind| set + " -" + kind);
        let targets = match gate.target {
            "other" => "vm",
            _ => "vm itself xen_t security_t device_t hardware_t",
        };
        rule(out, "neverallow", &sources, targets, gate.permission)?;
    }

    out.write_str("role system_r;\nrole system_r types { vm itself ")?;
    out.write_str("xenboot_t xen_t security_t device_t hardware_t unlabeled_t };\n")?;
    out.write_str("user system_u roles system_r;\n")?;
    writeln!(out, "sid dom0 {}", context("bootstrapper"))?;
    for (sid, label) in INITIAL {
        writeln!(out, "sid {sid} system_u:system_r:{label}")?;
    }
    Ok(text)
}
