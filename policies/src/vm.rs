//! A VM as the policy sees it: its labels and its rights.
//! Trusts the config to have checked its name.

use xen_abi::Class;

use crate::promise::{LOGIC, Promise};
use crate::tables::{GATES, Gate, RIGHTS, Right};

pub const GUEST_CONTEXT: &str = "system_u:system_r:guest_t";
pub const PRIVATE_CONTEXT: &str = "system_u:system_r:private_t";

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

pub(crate) fn identifier(name: &str) -> String {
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
            Class::Private => "private_t".into(),
            _ => format!("{}_vm", identifier(&self.name)),
        }
    }

    /// Its type as it sees itself.
    pub(crate) fn own_label(&self) -> String {
        match self.class {
            Class::Guest => "guest_self_t".into(),
            Class::Private => "private_self_t".into(),
            _ => format!("{}_self", identifier(&self.name)),
        }
    }

    /// Its sections of `rights.txt`, which are also its attributes.
    pub(crate) fn kinds(&self) -> Vec<String> {
        let passing =
            [Class::Guest, Class::Qemu, Class::Private, Class::Bootstrapper, Class::PciBack];
        let is_mover = matches!(self.class, Class::MoverOut | Class::MoverIn);
        let stays = !passing.contains(&self.class) && !is_mover;
        let kinds = [
            (self.class.name(), true),
            ("service", stays),
            ("mover", is_mover),
            ("host", self.host),
            ("restarted", self.restarted),
            ("driver", self.driver),
        ];
        kinds.iter().filter(|(_, applies)| *applies).map(|(kind, _)| identifier(kind)).collect()
    }

    /// The lines of `rights.txt` that it has and a guest has not.
    pub(crate) fn own_rights(&self) -> impl Iterator<Item = &'static Right> + use<> {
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

    /// The index of the first of `permits` that `checkpolicy` would refuse, and the promise.
    pub fn broken_promise(&self) -> Option<(usize, &'static str)> {
        let kinds = self.kinds();
        self.permitted().find_map(|(index, gate)| {
            let excepted =
                |promise: &&Promise| kinds.iter().any(|it| promise.except.contains(&&**it));
            let promise = gate.promise.filter(|promise| !excepted(promise));
            let reaches_guest = ["vm", "other"].contains(&gate.target)
                && ["grant.", "event."].iter().any(|class| gate.permission.starts_with(class));
            let logic = (self.class == Class::XenstoreLogic && reaches_guest).then_some(LOGIC);
            Some((index, promise.map(|promise| promise.text).or(logic)?))
        })
    }

    /// A table's column of targets as the policy names them, for this VM.
    pub(crate) fn targets(&self, targets: &str) -> String {
        let target = |name| match name {
            "self" => self.own_label(),
            "vm" => format!("{} guest", self.own_label()),
            "other" => "guest".into(),
            _ => String::from(name),
        };
        targets.split(',').map(target).collect::<Vec<_>>().join(" ")
    }
}
