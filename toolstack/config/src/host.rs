//! A host: a folder with `host.cfg` and a file for each service VM.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use vm_settings::{Management, Reservation};
use xen_abi::Sbdf;

use crate::service::pick;
use crate::settings::{self, Settings};
use crate::spec::required;
use crate::{
    Checked, Class, Diagnostic, Located, Refusal, Service, Source, network, nic_vm, spec, wiring,
};

pub const HOST_FILE: &str = "host.cfg";
const MAX_BASES: usize = 8;

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    /// In the order of the host plan.
    pub services: Vec<Service>,
    /// What each HVM guest's QemuVM is. No such VM exists at boot.
    pub qemu: Option<Service>,
    pub audit: Option<Located<Audit>>,
    /// Added to Xen's command line.
    pub xen_extra: String,
    /// New guests see only the features of the CPU that are set here, in Xen's order.
    pub cpu_baseline: Option<Vec<u32>>,
    /// Xen logs each use of a privilege, and not only the denials.
    pub trace_privileges: bool,
    /// The host's Toolstack takes commands from the serial line.
    pub serial_admin: bool,
    /// The serial line reaches Xen's debug keys, and Xen's log shows guests' registers.
    pub debug_keys: bool,
    /// The tags that name one constraint group for all Toolstacks.
    pub shared_groups: Vec<String>,
    /// The PCI devices that a VM may have although firmware reserves memory for them.
    pub allow_reserved_memory: Vec<Sbdf>,
    /// The PCI devices that may go to different VMs although they are in one IOMMU group.
    pub allow_shared_group: Vec<Sbdf>,
}

/// The PostgreSQL server that takes the audit log.
#[derive(Clone, Debug)]
pub struct Audit {
    pub address: SocketAddr,
    pub server_name: String,
    pub database: String,
    pub user: String,
    /// PEM files: the server's authority, and this host's certificate and key.
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Host {
    /// The Toolstacks that a NetBack's guests could pose as. Bridges with an uplink and the same
    /// name are taken to be one network, as they are when a vif is placed.
    pub fn reservations(&self, netback: &Service) -> Vec<Reservation> {
        let has_uplink = |vm: &Service, name: &str| {
            vm.bridges.iter().any(|bridge| bridge.name == name && bridge.uplink)
        };
        let reserve = |toolstack: &Service| {
            let Management { backend, bridge, mac, address, .. } = toolstack.management.clone()?;
            let own = self.services.iter().find(|vm| *vm.name == backend)?;
            let is_near = *netback.name == backend
                || has_uplink(own, &bridge) && has_uplink(netback, &bridge);
            is_near.then(|| Reservation {
                toolstack: toolstack.name.value.clone(),
                bridge,
                mac,
                address,
            })
        };
        // Two on different NetBacks may have one MAC, and NetBack keeps the later.
        let mut all = Vec::from_iter(&self.services);
        all.sort_by_key(|vm| vm.management.as_ref().map(|it| it.backend == *netback.name));
        all.into_iter().filter_map(reserve).collect()
    }

    /// Reads a folder, or the folder of a `host.cfg`.
    pub fn read(path: impl AsRef<Path>) -> Result<Checked<Self>, Diagnostic> {
        let path = path.as_ref();
        let folder = if path.ends_with(HOST_FILE) { path.with_file_name(".") } else { path.into() };
        let mut files = Files::new();
        gather(&folder.components().collect::<PathBuf>(), 0, &mut files)?;
        let (source, mut file) = files.remove(HOST_FILE).expect("gather reads host.cfg or fails");

        let (mut services, mut warnings) = (Vec::new(), Vec::new());
        for (source, file) in files.into_values() {
            let service = Service::read(file, &source)?;
            services.push(service.value);
            warnings.extend(service.warnings);
        }
        services.sort_by_key(Service::rank);
        wiring::names(&services)?;
        let qemu = services.pop_if(|vm| vm.class == Class::Qemu);
        if let Some(second) = services.last().filter(|vm| vm.class == Class::Qemu) {
            return Err(second.name.span.error("a host has one kind of QemuVM", "remove one file"));
        }

        if let Some(block) = &file.block {
            return Err(block.span.error("host.cfg is no service VM", "give the VM its own file"));
        }
        file.value("base");
        let (name, toolstack) = (file.text("name")?, file.text("toolstack")?);
        let (bridges, management) = (file.list("bridge")?, file.list("management")?);
        let bonds = file.list("bond")?;
        let (audit, xen_extra) = (file.text("audit")?, file.text("xen_extra")?);
        let mut switch = |key| file.choice(key, &[("0", false), ("1", true)]);
        let (trace, serial_admin) = (switch("trace_privileges")?, switch("serial_admin")?);
        let debug_keys = switch("debug_keys")?;
        let shared_groups = read_shared_groups(file.list("shared_groups")?)?;
        let cpu_baseline = crate::baseline::read(&file.list("cpu_baseline")?)?;
        let mut addresses =
            |key| file.list(key)?.iter().map(read_address).collect::<Result<_, _>>();
        let allow_reserved_memory = addresses("allow_reserved_memory")?;
        let allow_shared_group = addresses("allow_shared_group")?;
        // A misspelt `audit` would drop the log, so nothing in this file is only a warning.
        if let Some(unknown) = file.finish()?.into_iter().next() {
            return Err(Diagnostic { severity: crate::Severity::Error, ..unknown });
        }
        let name = name.ok_or_else(|| settings::missing("name", "\"NAME\"", &source))?;
        spec::check_word("a host's name", &name, 63).map_err(|refusal| refusal.at(&name.span))?;

        let start = source.span(0..0);
        wiring::check(&services, &start)?;
        let chosen = toolstack.as_ref().map(|name| name.as_str());
        let index = pick(&services, Class::Toolstack, "toolstack", chosen)
            .map_err(|refusal| refusal.at(toolstack.as_ref().map_or(&start, |name| &name.span)))?;
        services[index].host = true;
        services.iter().try_for_each(wiring::promises)?;
        for text in &bridges {
            network::add_bridge(&mut services, text).map_err(|refusal| refusal.at(&text.span))?;
        }
        for text in &bonds {
            network::add_bond(&mut services, text).map_err(|refusal| refusal.at(&text.span))?;
        }
        for text in &management {
            network::add_management(&mut services, &name, text).map_err(|r| r.at(&text.span))?;
        }
        let nic_vms = services.iter_mut().filter_map(|vm| nic_vm::split_off(vm).transpose());
        let nic_vms = nic_vms.collect::<Result<Vec<_>, _>>()?;
        services.extend(nic_vms);
        wiring::names(&services)?;
        let value = Self {
            name: name.value,
            services,
            qemu,
            audit: audit.as_ref().map(read_audit).transpose()?,
            xen_extra: xen_extra.as_ref().map(check_xen_extra).transpose()?.unwrap_or_default(),
            cpu_baseline,
            trace_privileges: trace.is_some_and(|trace| trace.value),
            serial_admin: serial_admin.is_none_or(|admin| admin.value),
            debug_keys: debug_keys.is_some_and(|keys| keys.value),
            shared_groups,
            allow_reserved_memory,
            allow_shared_group,
        };
        Ok(Checked { value, warnings })
    }

    pub fn service(&self, name: &str) -> Option<&Service> {
        self.services.iter().find(|service| *service.name == name)
    }

    pub fn domid(&self, vm: &Service) -> u16 {
        1 + self.services.iter().take_while(|other| *other.name != *vm.name).count() as u16
    }

    pub fn nic_vm(&self, netback: &Service) -> Option<&Service> {
        netback.nic_vm.as_ref().and_then(|_| self.service(&nic_vm::name(&netback.name)))
    }

    /// Each VM whose file assigns devices, with the VM that gets them: its NIC VM, or itself.
    pub fn drivers(&self) -> impl Iterator<Item = (&Service, &Service)> {
        let files = self.services.iter().filter(|vm| self.netback_of(vm).is_none());
        let holders = files.map(|vm| (vm, self.nic_vm(vm).unwrap_or(vm)));
        holders.filter(|(_, holder)| !holder.devices.is_empty())
    }

    pub fn netback_of(&self, nic_vm: &Service) -> Option<&Service> {
        self.services.iter().find(|vm| self.nic_vm(vm).is_some_and(|it| *it.name == *nic_vm.name))
    }

    pub fn of_class(&self, class: Class) -> impl Iterator<Item = &Service> {
        self.services.iter().filter(move |service| service.class == class)
    }
}

/// By file name: the last file of that name, and the settings of all of them.
type Files = BTreeMap<String, (Source, Settings)>;

/// Reads a folder's files on top of those of its `base`.
fn gather(folder: &Path, depth: usize, files: &mut Files) -> Result<(), Diagnostic> {
    let host = Source::read(folder.join(HOST_FILE))?;
    if let Some(base) = Settings::read(&host)?.text("base")? {
        if depth == MAX_BASES {
            let message = format!("more than {MAX_BASES} hosts build on each other");
            return Err(base.span.error(message, "look for a circle of `base` settings"));
        }
        gather(&folder.join(&*base), depth + 1, files).map_err(|error| Diagnostic {
            span: error.span.clone().or(Some(Box::new(base.span.clone()))),
            ..error
        })?;
    }
    let unreadable = |error| {
        Refusal::new(format!("cannot list {}: {error}", folder.display()), "check the path")
    };
    for entry in std::fs::read_dir(folder).map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // Editors and macOS leave hidden files beside the real ones.
        if name.ends_with(".cfg") && !name.starts_with('.') {
            let source = Source::read(&path)?;
            let mut settings = files.remove(&name).map(|(_, base)| base).unwrap_or_default();
            settings.apply(&source)?;
            files.insert(name, (source, settings));
        }
    }
    Ok(())
}

fn read_audit(text: &Located<String>) -> Result<Located<Audit>, Diagnostic> {
    let read = || {
        let keys = ["address", "server_name", "database", "user", "ca", "certificate", "key"];
        let [address, server_name, database, user, ca, certificate, key] =
            spec::values(text, keys)?;
        let address: SocketAddr =
            spec::parse("address", required("address", address)?, "192.0.2.5:5432")?;
        let file = |key, path| required(key, path).map(|path| text.span.folder().join(path));
        Ok::<_, Refusal>(Audit {
            address,
            server_name: server_name.map_or(address.ip().to_string(), String::from),
            database: required("database", database)?.into(),
            user: required("user", user)?.into(),
            ca: file("ca", ca)?,
            certificate: file("certificate", certificate)?,
            key: file("key", key)?,
        })
    };
    read().map(|audit| text.span.holds(audit)).map_err(|refusal| refusal.at(&text.span))
}

fn read_shared_groups(tags: Vec<Located<String>>) -> Result<Vec<String>, Diagnostic> {
    const MOST: usize = xen_abi::sys::XOAR_MAX_SHARED_GROUPS as usize;
    if let Some(extra) = tags.get(MOST) {
        let message = format!("a host has at most {MOST} shared groups");
        return Err(extra.span.error(message, "remove one"));
    }
    for tag in &tags {
        spec::check_tag("a constraint group", tag).map_err(|refusal| refusal.at(&tag.span))?;
    }
    Ok(tags.into_iter().map(|tag| tag.value).collect())
}

/// Reads a PCI address as `lspci` and the hardware report print it.
fn read_address(text: &Located<String>) -> Result<Sbdf, Diagnostic> {
    let read = || {
        let (rest, function) = text.trim().split_once('.')?;
        let (domain, bus, slot) = match rest.split(':').collect::<Vec<_>>()[..] {
            [bus, slot] => ("0", bus, slot),
            [domain, bus, slot] => (domain, bus, slot),
            _ => return None,
        };
        let part = |text, most| u8::from_str_radix(text, 16).ok().filter(|value| *value <= most);
        let domain = u16::from_str_radix(domain, 16).ok()?;
        Some(Sbdf::new(domain, part(bus, 0xff)?, part(slot, 0x1f)?, part(function, 7)?))
    };
    read().ok_or_else(|| {
        let help = "write it as the hardware report does, such as '0000:3b:00.1'";
        text.span.error(format!("`{}` is not a PCI address", **text), help)
    })
}

/// Xen takes the last of two options, so these could undo what the promises rest on.
fn check_xen_extra(text: &Located<String>) -> Result<String, Diagnostic> {
    for option in text.split_whitespace() {
        let key = option.split('=').next().unwrap_or(option).trim_start_matches("no-");
        if ["flask", "xsm"].contains(&key) || key.starts_with("dom0") {
            let message = format!("Xen's `{key}` option is Xoar's to set");
            return Err(text.span.error(message, "remove it"));
        }
        if !option.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_=,.:/+@".contains(&b)) {
            let message = format!("`{option}` would not pass through the boot loader");
            return Err(text.span.error(message, "use letters, digits and - _ = , . : / + @"));
        }
    }
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}
