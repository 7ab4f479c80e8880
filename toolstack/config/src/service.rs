//! One service VM's file.

use vm_settings::{Bridge, Management};
use xen_abi::sys::XOAR_MAX_BACKEND_VCPUS;

use crate::block::{NicVm, Privileges};
use crate::settings::{self, Settings};
use crate::{
    Checked, Class, Device, Diagnostic, Located, Refusal, Restart, Source, parse_size, show_size,
    spec, spelling,
};

/// The classes that a file may have, in the order of the host plan.
pub const CLASSES: [Class; 10] = [
    Class::XenstoreState,
    Class::XenstoreLogic,
    Class::Console,
    Class::Builder,
    Class::NetBack,
    Class::BlkBack,
    Class::Toolstack,
    Class::Custom,
    Class::Nic,
    Class::Qemu,
];
/// All of a service VM's memory lies below the BARs of its devices.
pub(crate) const MAX_MEMORY_MIB: u32 = 2048;
const LEAST_QUOTA: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Service {
    pub name: Located<String>,
    pub class: Class,
    /// One of Xoar's programs or, with a `/`, a file: a PVH kernel or a static Linux program.
    pub image: Located<String>,
    /// A file for a kernel of the administrator's own.
    pub ramdisk: Option<Located<String>>,
    /// Added to the kernel's command line.
    pub extra: String,
    /// Linux modules, where the class's own choice is not wanted.
    pub drivers: Vec<Located<String>>,
    /// What the audit log calls this image.
    pub version: String,
    pub memory_mib: Located<u32>,
    pub vcpus: u32,
    /// A Toolstack's limits.
    pub max_guests: Option<u32>,
    pub max_guest_memory_mib: Option<u32>,
    /// The bytes that a Toolstack may use in the pool of each of its BlkBacks.
    pub disk_quota: Option<u64>,
    /// Whether a BlkBack lets its Toolstacks' shares add up to more than its pool.
    pub overcommit: bool,
    pub devices: Vec<Located<Device>>,
    pub permits: Vec<Located<String>>,
    pub delegations: Vec<Located<String>>,
    /// The service VMs that are linked to this one from boot on.
    pub clients: Vec<Located<String>>,
    pub restart: Option<Located<Restart>>,
    /// A NetBack's entry. Once the host is read, [`crate::Host::nic_vm`] has the devices.
    pub(crate) nic_vm: Option<Located<NicVm>>,
    /// From `host.cfg`: whether this is the Toolstack with the host-wide controls.
    pub host: bool,
    /// From `host.cfg`: a NetBack's bridges.
    pub bridges: Vec<Bridge>,
    /// From `host.cfg`: whether a NetBack's NICs are a bond.
    pub is_bond: bool,
    /// From `host.cfg`: how a Toolstack is reached.
    pub management: Option<Management>,
}

impl Service {
    pub(crate) fn read(mut file: Settings, source: &Source) -> Result<Checked<Self>, Diagnostic> {
        let (name, image, memory) =
            (file.text("name")?, file.text("image")?, file.count("memory")?);
        let class = file.choice("class", &CLASSES.map(|class| (class.name(), class)))?;
        let (ramdisk, extra) = (file.text("ramdisk")?, file.text("extra")?);
        let (drivers, version) = (file.list("drivers")?, file.text("version")?);
        let limits = [file.count("max_guests")?, file.count("max_guest_memory")?];
        let disk_quota = file.text("disk_quota")?.map(quota).transpose()?;
        let overcommit = file.choice("overcommit", &[("0", false), ("1", true)])?;
        let vcpus = file.count("vcpus")?.filter(|vcpus| vcpus.value != 1);
        file.choice("type", &[("pvh", ())])?;
        for key in ["kernel", "disk", "vif", "pci"] {
            if let Some(value) = file.value(key) {
                let help = "it runs `image` from memory, with the devices of its serviceVM block";
                return Err(value.span.error(format!("a service VM has no `{key}`"), help));
            }
        }
        let block = file.block.take();
        let warnings = file.finish()?;

        let block = block.ok_or_else(|| {
            let help = "add serviceVM { }, or keep a guest's file outside the host's folder";
            source.span(0..0).error("the file has no serviceVM block", help)
        })?;
        let block_span = block.span.clone();
        let Privileges { devices, permits, delegations, clients, restart, nic_vm } =
            Privileges::read(block)?;
        let name = name.ok_or_else(|| settings::missing("name", "\"NAME\"", source))?;
        spec::check_service_name(&name).map_err(|refusal| refusal.at(&name.span))?;
        let image = image.ok_or_else(|| settings::missing("image", "\"./FILE\"", source))?;
        let memory_mib = memory.ok_or_else(|| settings::missing("memory", "MIB", source))?;
        if *memory_mib > MAX_MEMORY_MIB {
            let message = format!("a service VM has at most {MAX_MEMORY_MIB} MiB");
            return Err(memory_mib.span.error(message, "memory is in MiB"));
        }
        if let Some(version) = &version {
            spec::check_tag("a version", version).map_err(|refusal| refusal.at(&version.span))?;
        }
        let stock = CLASSES.into_iter().find(|class| class.name() == *image);
        if stock == Some(Class::Nic) {
            let help = "remove this file, and add nic_vm [event] to a NetBack's block";
            return Err(image.span.error("a NIC VM has no file of its own", help));
        }
        let class = class.map(|class| class.value).or(stock).unwrap_or(Class::Custom);
        if let Some(limit) = limits.iter().flatten().next().filter(|_| class != Class::Toolstack) {
            return Err(limit.span.error("only a Toolstack has guests", "remove the limit"));
        }
        if let Some(quota) = disk_quota.as_ref().filter(|_| class != Class::Toolstack) {
            return Err(quota
                .span
                .error("only a Toolstack has volumes", "put it in a Toolstack's file"));
        }
        if let Some(setting) = overcommit.as_ref().filter(|_| class != Class::BlkBack) {
            return Err(setting
                .span
                .error("only a BlkBack has a pool", "put it in a BlkBack's file"));
        }
        if let Some(entry) = nic_vm.as_ref().filter(|_| class != Class::NetBack) {
            return Err(entry.span.error("only a NetBack has a NIC VM", "remove the line"));
        }
        if let Some(vcpus) = &vcpus {
            if !matches!(class, Class::NetBack | Class::BlkBack) {
                let message = "only a NetBack or a BlkBack can have more than one vCPU";
                return Err(vcpus.span.error(message, "remove vcpus"));
            }
            if vcpus.value > XOAR_MAX_BACKEND_VCPUS {
                let message = format!("a driver VM has at most {XOAR_MAX_BACKEND_VCPUS} vCPUs");
                return Err(vcpus.span.error(message, "give it fewer"));
            }
        }
        let lines = devices.len() + permits.len() + delegations.len() + clients.len();
        if class == Class::Qemu && (lines > 0 || restart.is_some()) {
            let message = "a QemuVM has rights over its guest alone, and goes with it";
            return Err(block_span.error(message, "leave the block empty"));
        }
        let [max_guests, max_guest_memory_mib] = limits.map(|limit| limit.map(|limit| limit.value));
        let value = Self {
            name,
            class,
            image,
            ramdisk,
            extra: extra.map(|extra| extra.value).unwrap_or_default(),
            drivers,
            version: version.map_or(env!("CARGO_PKG_VERSION").into(), |version| version.value),
            memory_mib,
            vcpus: vcpus.map_or(1, |vcpus| vcpus.value),
            max_guests,
            max_guest_memory_mib,
            disk_quota: disk_quota.map(|quota| quota.value),
            overcommit: overcommit.is_some_and(|setting| setting.value),
            devices,
            permits,
            delegations,
            clients,
            restart,
            nic_vm,
            host: false,
            bridges: Vec::new(),
            is_bond: false,
            management: None,
        };
        Ok(Checked { value, warnings })
    }

    /// The VM as the FLASK policy sees it.
    pub fn in_policy(&self) -> flask_policy::Vm {
        flask_policy::Vm {
            name: self.name.value.clone(),
            class: self.class,
            host: self.host,
            restarted: self.restart.is_some(),
            driver: !self.devices.is_empty(),
            clients: self.clients.iter().map(|name| name.value.clone()).collect(),
            permits: self.permits.iter().map(|name| name.value.clone()).collect(),
        }
    }

    pub fn is_delegated_to(&self, toolstack: &str) -> bool {
        self.delegations.iter().any(|delegate| delegate.value == toolstack)
    }

    /// Its place in the plan. Xoar's own program comes first in its class, and so is the one that
    /// Xen takes for the host's XenStore or Console.
    pub(crate) fn rank(&self) -> impl Ord + use<> {
        let class = CLASSES.iter().position(|class| *class == self.class);
        let serves_all = class < CLASSES.iter().position(|class| *class == Class::NetBack);
        let stock = [&*self.name, &*self.image].iter().any(|name| *name == self.class.name());
        (class, serves_all && !stock, self.name.value.clone())
    }
}

/// A bare number is in MiB, as a config's other sizes are.
fn quota(Located { value, span }: Located<String>) -> Result<Located<u64>, Diagnostic> {
    let unit = if value.trim().bytes().all(|byte| byte.is_ascii_digit()) { "M" } else { "" };
    match parse_size(&format!("{value}{unit}")) {
        Ok(bytes @ LEAST_QUOTA..) => Ok(span.holds(bytes)),
        Ok(_) => Err(span.error(
            format!("`disk_quota` is below {}", show_size(LEAST_QUOTA)),
            "the Toolstack's own volumes take up to 20M of it",
        )),
        Err(_) => Err(span.error(format!("`{value}` is no size"), "write disk_quota = \"500G\"")),
    }
}

/// The index of the VM of `class` that `key` names. The only one needs no naming.
pub(crate) fn pick(
    services: &[Service],
    class: Class,
    key: &str,
    name: Option<&str>,
) -> Result<usize, Refusal> {
    let of_class = services.iter().enumerate().filter(|(_, vm)| vm.class == class);
    let mut matching = of_class.clone().filter(|(_, vm)| name.is_none_or(|name| *vm.name == name));
    let message = match (matching.next(), matching.next(), name) {
        (Some((index, _)), None, _) => return Ok(index),
        (.., Some(name)) => format!("the host has no {class} named `{name}`"),
        _ => format!("`{key}` must say which {class} is meant"),
    };
    let names = of_class.map(|(_, vm)| vm.name.as_str());
    Err(Refusal::new(message, spelling::one_of(name.unwrap_or_default(), names)))
}
