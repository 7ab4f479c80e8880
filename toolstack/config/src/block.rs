//! The `serviceVM` block: the paper's Figures 3 and 6. Nothing in it is ever ignored.

use std::fmt;

use vm_settings::RestartMode;
use xen_abi::sys::{XOAR_MAX_DELEGATES, XOAR_MAX_DEVICES};

use crate::settings::{self, choose, name_of, number};
use crate::syntax::{Block, Entry};
use crate::{Diagnostic, Located, Refusal, spec, spelling};

const ENTRIES: [&str; 7] = [
    "assign_pci_device",
    "assign_pci_class",
    "permit_hypercall",
    "allow_delegation",
    "restart_policy",
    "nic_vm",
    "serve",
];

/// The value is PCI's base class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceClass {
    Storage = 1,
    Network = 2,
}

const DEVICE_CLASSES: [(&str, DeviceClass); 2] =
    [("network", DeviceClass::Network), ("storage", DeviceClass::Storage)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Address {
        domain: u16,
        bus: u8,
        slot: u8,
        function: u8,
    },
    /// The first free device of the class.
    Class(DeviceClass),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Address { domain, bus, slot, function: 0 } => {
                write!(f, "assign_pci_device({domain}, {bus}, {slot})")
            }
            Self::Address { domain, bus, slot, function } => {
                write!(f, "assign_pci_device({domain}, {bus}, {slot}, {function})")
            }
            Self::Class(class) => {
                write!(f, "assign_pci_class(\"{}\")", name_of(class, &DEVICE_CLASSES))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    /// Timer or event.
    pub policy: xen_abi::Policy,
    /// The timer's period, or the watchdog's; 0 for no watchdog.
    pub milliseconds: u32,
    pub mode: RestartMode,
}

/// The VM that drives a NetBack's NICs for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NicVm {
    pub restart: Restart,
    pub memory_mib: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Privileges {
    pub devices: Vec<Located<Device>>,
    pub permits: Vec<Located<String>>,
    pub delegations: Vec<Located<String>>,
    pub clients: Vec<Located<String>>,
    pub restart: Option<Located<Restart>>,
    pub nic_vm: Option<Located<NicVm>>,
}

impl Privileges {
    pub fn read(block: Block) -> Result<Self, Diagnostic> {
        let mut privileges = Self::default();
        for Located { value: Entry { name, arguments }, span } in block.value {
            let arguments = arguments.into_iter().map(|value| settings::text("an argument", value));
            let arguments: Vec<_> = arguments.collect::<Result<_, _>>()?;
            let arguments: Vec<&str> = arguments.iter().map(|text| text.trim()).collect();
            let here = |refusal: Refusal| refusal.at(&span);
            match (name.as_str(), &arguments[..]) {
                ("assign_pci_device", address) => {
                    privileges.devices.push(span.holds(device(address).map_err(here)?));
                }
                ("assign_pci_class", [class]) => {
                    let class = choose("device class", class, &DEVICE_CLASSES).map_err(here)?;
                    privileges.devices.push(span.holds(Device::Class(class)));
                }
                ("permit_hypercall", [hypercall]) => {
                    check_hypercall(hypercall).map_err(here)?;
                    privileges.permits.push(span.holds(hypercall.to_string()));
                }
                ("allow_delegation", [toolstack]) => {
                    if !privileges.delegations.iter().any(|known| known.value == *toolstack) {
                        privileges.delegations.push(span.holds(toolstack.to_string()));
                    }
                }
                ("serve", [client]) => privileges.clients.push(span.holds(client.to_string())),
                ("restart_policy", parameters) => {
                    let restart = span.holds(restart(parameters).map_err(here)?);
                    if let Some(first) = privileges.restart.replace(restart) {
                        return Err(here(spec::twice(&name)).against(&first.span));
                    }
                }
                ("nic_vm", parameters) => {
                    let nic_vm = span.holds(nic_vm(parameters).map_err(here)?);
                    if let Some(first) = privileges.nic_vm.replace(nic_vm) {
                        return Err(here(spec::twice(&name)).against(&first.span));
                    }
                }
                _ if ENTRIES.contains(&name.as_str()) => {
                    let help = "write one entry for each value";
                    return Err(span.error(format!("`{name}` takes one argument"), help));
                }
                _ => {
                    let message = format!("unknown serviceVM entry `{name}`");
                    return Err(span.error(message, spelling::one_of(&name, ENTRIES)));
                }
            }
        }
        at_most(&privileges.devices, XOAR_MAX_DEVICES, "devices")?;
        at_most(&privileges.delegations, XOAR_MAX_DELEGATES, "delegations")?;
        Ok(privileges)
    }
}

fn at_most<T>(entries: &[Located<T>], limit: u32, what: &str) -> Result<(), Diagnostic> {
    entries.get(limit as usize).map_or(Ok(()), |extra| {
        let message = format!("a service VM has at most {limit} {what}");
        Err(extra.span.error(message, "add another service VM"))
    })
}

fn check_hypercall(name: &str) -> Result<(), Refusal> {
    if flask_policy::operations().any(|known| known == name) {
        return Ok(());
    }
    let same_operation = |known: &&str| known.split('.').nth(1) == Some(name);
    let nearest = flask_policy::operations()
        .find(same_operation)
        .or_else(|| spelling::nearest(name, flask_policy::operations()))
        .unwrap_or_default();
    Err(Refusal::new(format!("unknown hypercall `{name}`"), format!("did you mean \"{nearest}\"?")))
}

fn device(address: &[&str]) -> Result<Device, Refusal> {
    let help = "write assign_pci_device(DOMAIN, BUS, SLOT), then the function if it is not 0; \
                lspci's 0000:3b:00.1 is (0, 0x3b, 0, 1)";
    let part = |what: &str, text: &str, most: u32| match number(what, text) {
        // `lspci` pads with zeros and means hexadecimal, so 010 is more likely a slip than octal.
        Ok(value)
            if value <= most && (value < 8 || !text.starts_with("0") || text.contains('x')) =>
        {
            Ok(value)
        }
        _ => Err(Refusal::new(format!("`{text}` is not a PCI {what}"), help)),
    };
    let ([domain, bus, slot], [] | [_]) = address.split_at(address.len().min(3)) else {
        return Err(Refusal::new("this is not a PCI address", help));
    };
    Ok(Device::Address {
        domain: part("domain", domain, 0xffff)? as u16,
        bus: part("bus", bus, 0xff)? as u8,
        slot: part("slot", slot, 0x1f)? as u8,
        function: part("function", address.get(3).unwrap_or(&"0"), 7)? as u8,
    })
}

fn restart(parameters: &[&str]) -> Result<Restart, Refusal> {
    use xen_abi::Policy::{Event, Timer};
    let usage = "write [timer, \"10s\"], [event] or [event, \"watchdog=100ms\"]";
    let (kind, parameters) = parameters.split_first().unwrap_or((&"", &[]));
    let policy = choose("restart policy", kind, &[("timer", Timer), ("event", Event)])?;
    let (mut time, mut mode) = (None, None);
    for parameter in parameters {
        let pair = parameter.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
        match (policy, pair) {
            (Timer, None) if time.is_none() => time = Some(milliseconds(parameter)?),
            (Event, Some(("watchdog", value))) if time.is_none() => {
                time = Some(milliseconds(value)?);
            }
            (_, Some(("mode", value))) if mode.is_none() => {
                let modes = [("fast", RestartMode::Fast), ("slow", RestartMode::Slow)];
                mode = Some(choose("mode", value, &modes)?);
            }
            _ => return Err(Refusal::new(format!("`{parameter}` has no place here"), usage)),
        }
    }
    if policy == Timer && time.is_none() {
        return Err(Refusal::new("the timer has no period", usage));
    }
    Ok(Restart { policy, milliseconds: time.unwrap_or(0), mode: mode.unwrap_or_default() })
}

/// A restart policy, and perhaps `memory=`.
fn nic_vm(parameters: &[&str]) -> Result<NicVm, Refusal> {
    let (mut memory_mib, mut policy) = (None, Vec::new());
    for parameter in parameters {
        match parameter.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            Some(("memory", value)) if memory_mib.is_none() => {
                memory_mib = Some(number("memory", value)?);
            }
            Some(_) => {
                let usage =
                    "write [event] or [timer, \"24h\"], and after that perhaps \"memory=64\"";
                return Err(Refusal::new(format!("`{parameter}` has no place here"), usage));
            }
            None => policy.push(*parameter),
        }
    }
    Ok(NicVm { restart: restart(&policy)?, memory_mib })
}

fn milliseconds(text: &str) -> Result<u32, Refusal> {
    // The library would take `M` for months.
    humantime::parse_duration(&text.to_lowercase())
        .ok()
        .and_then(|time| u32::try_from((time.as_micros() + 500) / 1000).ok())
        .filter(|milliseconds| *milliseconds > 0)
        .ok_or_else(|| {
            let help = "write a number and ms, s, m or h, from \"1ms\" to \"1000h\"";
            Refusal::new(format!("`{text}` is not a time"), help)
        })
}
