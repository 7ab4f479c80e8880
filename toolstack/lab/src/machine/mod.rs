//! The emulated machine for a host: a controller for each driver VM, and what `lab.json` changes.

mod arguments;
mod lab_file;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xoar_config::{Class, Host, Service};
use xoar_image::Multiboot;

use crate::Boot;
use crate::drive::Place;
use crate::network::{self, Api, Nic};
use lab_file::{DiskOptions, IommuVendor, LabFile, Model};

pub const IMAGE: &str = "host.iso";
/// The folder that takes the place of [`IMAGE`] in a quick boot.
pub const MULTIBOOT: &str = "boot";
pub const OVMF: &str = "/usr/share/ovmf/OVMF.fd";
const LAB_FILE: &str = "lab.json";
/// Root ports take the slots of bus 0 from this one up to the chipset's.
const PORT_SLOTS: std::ops::Range<usize> = 2..0x1f;

pub struct Machine {
    pub name: String,
    pub disks: Vec<Disk>,
    pub boot: Boot,
    /// In a quick boot, this is set once the files are written.
    pub multiboot: Option<Multiboot>,
    pub nics: Vec<Nic>,
    pub one_network: bool,
    root_bus: Vec<String>,
    switch: Vec<String>,
    iommu: Option<IommuVendor>,
    option_rom: Option<PathBuf>,
    cpus: u32,
    memory_mib: u32,
    /// Each has a root port and a bus to itself, so that Xen can reset it. The text is the id of
    /// its network or disk.
    slots: Vec<(Model, String)>,
}

pub struct Disk {
    pub id: String,
    pub bytes: u64,
    pub options: DiskOptions,
    place: Place,
    /// Those that its BlkBack is delegated to.
    pub toolstacks: Vec<String>,
}

impl Disk {
    pub fn file(&self) -> String {
        format!("disks/{}.img", self.id)
    }

    pub fn spare_file(&self) -> Option<String> {
        self.options.spare.then(|| format!("disks/{}.spare", self.id))
    }
}

/// Xen spins on a CPU whose thread is not running, so labs that share cores do better with one.
fn cpus() -> Result<u32> {
    match std::env::var("XOAR_LAB_CPUS").as_deref() {
        Err(_) | Ok("3") => Ok(3),
        Ok("1") => Ok(1),
        Ok(other) => bail!("XOAR_LAB_CPUS is '{}'; the lab runs with 1 or 3", other.escape_debug()),
    }
}

impl Machine {
    pub fn for_host(host: &Host, folder: &Path) -> Result<Self> {
        let path = folder.join(LAB_FILE);
        let in_file = || path.display().to_string();
        let mut file = LabFile::read(&path).with_context(in_file)?;
        ensure!(file.memory_mib >= 1024, "{}: memory_mib is at least 1024", in_file());
        let rom = file.option_rom.as_ref().map(|rom| {
            let missing = || format!("{}: cannot read {}", in_file(), rom.display());
            folder.join(rom).canonicalize().with_context(missing)
        });
        let mut machine = Self {
            name: host.name.clone(),
            iommu: file.iommu.then_some(file.iommu_vendor),
            option_rom: rom.transpose()?,
            cpus: cpus()?,
            boot: Boot::default(),
            multiboot: None,
            root_bus: file.root_bus.clone(),
            switch: file.switch.clone(),
            memory_mib: file.memory_mib,
            disks: vec![],
            nics: vec![],
            one_network: file.one_network,
            slots: vec![],
        };
        for (vm, holder) in host.drivers() {
            let usual = match vm.class {
                Class::NetBack => Model::VirtioNet,
                Class::BlkBack => Model::Nvme,
                _ => continue,
            };
            let model = file.devices.remove(&*vm.name).unwrap_or(usual);
            if model != Model::None && model.driver() != Some(vm.class) {
                bail!("{}: {} cannot drive {model:?}; choose another model", in_file(), *vm.name);
            }
            machine.add(model, vm.name.value.clone(), &file, apis(host, vm)?, Some(holder));
        }
        let absent = |name: &&String| machine.slots.iter().all(|(_, id)| id != *name);
        let placed = file.root_bus.iter().chain(&file.switch);
        if let Some(name) = file.devices.keys().chain(placed.filter(absent)).next() {
            bail!("{}: the host has no NetBack or BlkBack '{name}' with a device", in_file());
        }
        let is_volatile = |name: &String| file.disks.get(name).is_some_and(|d| d.volatile_cache);
        if let Some(name) = file.switch.iter().find(|n| file.root_bus.contains(n) || is_volatile(n))
        {
            bail!(
                "{}: '{name}' cannot be on the switch and the root bus, or have a volatile cache there",
                in_file()
            );
        }
        for (name, options) in &file.disks {
            let has_disk = |(model, id): &&(Model, String)| {
                id == name && model.driver() == Some(Class::BlkBack)
            };
            let Some((model, _)) = machine.slots.iter().find(has_disk) else {
                bail!("{}: the host has no BlkBack '{name}' with a disk", in_file());
            };
            options.check(*model).with_context(|| format!("{}: {name}", in_file()))?;
        }
        for (index, &model) in file.extra_devices.iter().enumerate() {
            machine.add(model, format!("extra_{index}"), &file, Vec::new(), None);
        }
        ensure!(machine.slots.len() <= PORT_SLOTS.len(), "the lab has {} slots", PORT_SLOTS.len());
        ensure!(
            !machine.one_network || machine.nics.iter().skip(1).all(|nic| nic.apis.is_empty()),
            "{}: one_network needs every Toolstack's API on the first NetBack",
            in_file()
        );
        Ok(machine)
    }

    fn add(
        &mut self,
        model: Model,
        id: String,
        file: &LabFile,
        apis: Vec<Api>,
        vm: Option<&Service>,
    ) {
        if model.driver() == Some(Class::BlkBack) {
            let delegates = vm.iter().flat_map(|vm| &vm.delegations);
            let toolstacks = delegates.map(|name| name.value.clone()).collect();
            let slot = format!("00:{:02x}.0", PORT_SLOTS.start + self.slots.len());
            let controller = match self.root_bus.contains(&id) {
                true => slot.clone(),
                false => format!("{:02x}:00.0", self.buses() + 1),
            };
            self.disks.push(Disk {
                options: file.disks.get(&id).copied().unwrap_or_default(),
                place: Place { controller, port: slot },
                id: id.clone(),
                bytes: u64::from(file.disk_mib) << 20,
                toolstacks,
            });
        } else if model.driver() == Some(Class::NetBack) || !apis.is_empty() {
            let network = apis.first().map_or(Ipv4Addr::new(10, 0, 2, 0), |api| *api.address.ip());
            let ports = vm.map_or(1, |vm| vm.devices.len());
            self.nics.push(Nic { id: id.clone(), network, apis, ports, cable: None, mac: None });
        }
        self.slots.push((model, id));
    }

    /// How many buses the firmware has numbered before it comes to the next slot.
    fn buses(&self) -> usize {
        let ids = || self.slots.iter().map(|(_, id)| id);
        let ports = ids().filter(|id| !self.root_bus.contains(id) && !self.switch.contains(id));
        let has_switch = ids().any(|id| self.switch.contains(id));
        ports.count() + if has_switch { 2 + self.switch.len() } else { 0 }
    }

    /// The disks that a [`crate::drive`] serves, which [`Self::arguments`] leaves to its caller.
    pub fn volatile_disks(&self) -> impl Iterator<Item = (&Disk, &Place)> {
        self.disks.iter().filter(|disk| disk.options.volatile_cache).map(|disk| (disk, &disk.place))
    }

    /// The connections to shared networks, which QEMU must inherit.
    pub fn cables(&self) -> impl Iterator<Item = &UnixStream> {
        self.nics.iter().flat_map(|nic| &nic.cable)
    }

    /// Every Toolstack's API, the host's first.
    pub fn toolstacks(&self) -> Vec<(&Nic, &Api)> {
        let apis = self.nics.iter().flat_map(|nic| nic.apis.iter().map(move |api| (nic, api)));
        let mut apis: Vec<_> = apis.collect();
        apis.sort_by_key(|(_, api)| !api.host_controls);
        apis
    }
}

/// The APIs that are reached through the NIC of `netback`.
fn apis(host: &Host, netback: &Service) -> Result<Vec<Api>> {
    let mut apis = Vec::<Api>::new();
    for vm in &host.services {
        let Some(management) =
            vm.management.as_ref().filter(|found| found.backend == *netback.name)
        else {
            continue;
        };
        let cannot = |fix| format!("the lab cannot reach {}; {fix}", *vm.name);
        let bridge = netback.bridges.iter().find(|bridge| bridge.name == management.bridge);
        let plain = bridge.is_some_and(|bridge| bridge.uplink && bridge.vlan.is_none());
        ensure!(plain, cannot("manage it on a bridge with an uplink and no VLAN"));
        let ip = network::address_of(management);
        let beside = |other: &Api| other.address.ip().octets()[..3] == ip.octets()[..3];
        ensure!(apis.iter().all(beside), cannot("put the Toolstacks of one NIC in one /24"));
        let is_free = (4..100).contains(&ip.octets()[3]) || management.address.is_none();
        ensure!(is_free, cannot("end its address in 4 to 99"));
        let is_alone = apis.iter().all(|other| *other.address.ip() != ip);
        ensure!(is_alone, cannot("let only one Toolstack of a NIC use DHCP"));
        let address = SocketAddrV4::new(ip, management.port);
        apis.push(Api { toolstack: vm.name.value.clone(), address, host_controls: vm.host });
    }
    Ok(apis)
}
