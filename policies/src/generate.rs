//! Writes the policy's source for one host.

use std::fmt::{self, Write};

use xen_abi::Class;

use crate::tables::{GATES, Gate, RIGHTS, Right};

pub const GUEST_CONTEXT: &str = "system_u:system_r:guest_t";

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

/// What the policy needs to know of a VM in the host plan.
#[derive(Clone, Debug)]
pub struct Vm {
    /// Lower-case letters, digits and hyphens, a letter first.
    pub name: String,
    pub class: Class,
    /// It is the Toolstack with the host-wide controls.
    pub host: bool,
    /// It has a restart policy.
    pub restarted: bool,
    /// It has a PCI device.
    pub driver: bool,
    /// The arguments of its `serve` lines.
    pub clients: Vec<String>,
    /// The arguments of its `permit_hypercall` lines.
    pub permits: Vec<String>,
}

/// The FLASK context of the service VM with this name.
pub fn context(name: &str) -> String {
    format!("system_u:system_r:{}_vm", identifier(name))
}

fn identifier(name: &str) -> String {
    name.replace('-', "_")
}

impl Vm {
    pub fn new(name: &str, class: Class) -> Self {
        let (host, restarted, driver) = (false, false, false);
        Self {
            name: name.into(),
            class,
            host,
            restarted,
            driver,
            clients: Vec::new(),
            permits: Vec::new(),
        }
    }

    /// Its type as others see it.
    pub fn label(&self) -> String {
        match self.class {
            Class::Guest => "guest_t".into(),
            _ => format!("{}_vm", identifier(&self.name)),
        }
    }

    fn own_label(&self) -> String {
        match self.class {
            Class::Guest => "guest_self_t".into(),
            _ => format!("{}_self", identifier(&self.name)),
        }
    }

    /// Its sections of `rights.txt`, which are also its attributes.
    fn kinds(&self) -> Vec<String> {
        let passing = [Class::Guest, Class::Qemu, Class::Bootstrapper, Class::PciBack];
        let stays = !passing.contains(&self.class);
        let kinds = [
            (self.class.name(), true),
            ("service", stays),
            ("host", self.host),
            ("restarted", self.restarted),
            ("driver", self.driver),
        ];
        kinds.iter().filter(|(_, applies)| *applies).map(|(kind, _)| identifier(kind)).collect()
    }

    /// The lines of `rights.txt` that it has and a guest has not.
    pub fn own_rights(&self) -> impl Iterator<Item = &'static Right> + use<> {
        let kinds = self.kinds();
        RIGHTS.iter().filter(move |right| kinds.iter().any(|kind| kind == right.holder))
    }

    /// What each of `permits` opens, by its index.
    pub(crate) fn permitted(&self) -> impl Iterator<Item = (usize, &'static Gate)> {
        self.permits.iter().enumerate().flat_map(|(index, name)| {
            let opened = GATES.iter().filter(|gate| gate.operations.contains(&name.as_str()));
            opened.map(move |gate| (index, gate))
        })
    }

    fn targets(&self, targets: &str) -> String {
        let target = |name| match name {
            "self" => self.own_label(),
            "vm" => format!("{} guest", self.own_label()),
            "other" => "guest".into(),
            _ => String::from(name),
        };
        targets.split(',').map(target).collect::<Vec<_>>().join(" ")
    }
}

fn rule(out: &mut String, verb: &str, source: &str, targets: &str, what: &str) -> fmt::Result {
    writeln!(out, "{verb} {{ {source} }} {{ {targets} }}:{};", what.replacen('.', " ", 1))
}

/// Everything that follows Xen's own definitions. With `trace`, Xen logs each use of a privilege.
pub fn source(plan: &[Vm], trace: bool) -> Result<String, fmt::Error> {
    let implied = [Vm::new("guest", Class::Guest), Vm::new("bootstrapper", Class::Bootstrapper)];
    let vms: Vec<&Vm> = implied.iter().chain(plan).collect();
    let mut text = String::new();
    let out = &mut text;
    let verbs: &[&str] = if trace { &["allow", "auditallow"] } else { &["allow"] };
    let grant = |out: &mut String, source: &str, targets: &str, permission: &str| {
        verbs.iter().try_for_each(|verb| rule(out, verb, source, targets, permission))
    };

    let classes = Class::ALL.iter().map(|class| class.name());
    for kind in classes.chain(["host", "restarted", "driver"]) {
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
