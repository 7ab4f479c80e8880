//! Finds the delegated backends that have a device's volume or its bridge.

use ring::rand::{SystemRandom, generate};
use xen_abi::{Class, DomId, Info};
use xenstore_client::path::home;
use xoar_config::Mac;

use super::{Device, Kind};
use crate::error::{Result, refusal};
use crate::{PATIENCE, Toolstack, store};

/// A device that has no link yet.
#[derive(Clone, Debug)]
pub struct Wanted {
    /// With the first of `backends`.
    pub device: Device,
    pub backends: Vec<DomId>,
    /// The path by which a config names a disk's volume.
    pub path: Option<String>,
}

impl From<Device> for Wanted {
    fn from(device: Device) -> Self {
        Self { backends: vec![device.backend], device, path: None }
    }
}

impl Toolstack {
    /// The backends of a class that are delegated to this Toolstack, or the one called `name`.
    /// The result is never empty.
    pub fn backends(&self, class: Class, name: Option<&str>) -> Result<Vec<Info>> {
        let mut all = self.roster()?;
        all.retain(|info| info.class() == class && info.delegates().contains(&self.domid));
        let (names, toolstack) = (list(all.iter().map(Info::name)), &self.settings.name);
        all.retain(|info| name.is_none_or(|name| crate::is_called(info, name)));
        match name {
            _ if !all.is_empty() => Ok(all),
            Some(name) => Err(refusal!(
                NotFound,
                "no {class} called `{name}` is delegated to {toolstack}, which has: {names}"
            )),
            None => Err(refusal!(
                NotFound,
                "no {class} is delegated to {toolstack}; \
                 add allow_delegation(\"{toolstack}\") to one"
            )),
        }
    }

    pub fn plan_disk(&self, disk: &xoar_config::Disk) -> Result<Wanted> {
        let holders = self.disk_holders(disk);
        let holders = holders.map_err(|error| error.about(format!("disk {}", disk.vdev)))?;
        let backends: Vec<_> = holders.iter().map(|held| held.backend.domid).collect();
        let kind = Kind::Disk {
            vdev: disk.vdev.clone(),
            volume: holders[0].volume.name.clone(),
            writable: disk.writable,
            cdrom: disk.cdrom,
        };
        let group = disk.constraint_group.clone().unwrap_or_default();
        let device = Device { kind, devid: disk.number()?, backend: backends[0], group };
        Ok(Wanted { device, backends, path: Some(disk.target.clone()) })
    }

    pub fn plan_vif(&self, vif: &xoar_config::Vif, devid: u32) -> Result<Wanted> {
        let mut offers = Vec::new();
        for netback in self.backends(Class::NetBack, vif.backend.as_deref())? {
            offers.extend(bridges(&netback)?.into_iter().map(|bridge| (netback.domid, bridge)));
        }
        let first = offers.first().map(|(_, bridge)| bridge);
        let bridge = vif.bridge.as_ref().or(first).cloned().unwrap_or_default();
        let offering = offers.iter().filter(|(_, offered)| *offered == bridge);
        let backends: Vec<_> = offering.map(|(netback, _)| *netback).collect();
        let Some(&backend) = backends.first() else {
            let known = list(offers.iter().map(|(_, bridge)| bridge.as_str()));
            return Err(refusal!(NotFound, "there is no bridge `{bridge}`; there are: {known}"));
        };
        let mac = vif.mac.map_or_else(random_mac, Ok)?;
        let (ip, permit) = (vif.ip.clone(), vif.permit.clone());
        let kind = Kind::Vif { mac, bridge, ip, permit, model: vif.model };
        let group = vif.constraint_group.clone().unwrap_or_default();
        Ok(Wanted { device: Device { kind, devid, backend, group }, backends, path: None })
    }
}

fn bridges(netback: &Info) -> Result<Vec<String>> {
    let path = format!("{}/status/bridges", home(netback.domid));
    let look = |store: &mut store::Store| store::read_foreign::<String>(store, &path);
    let names = store::wait_for(&path, PATIENCE, look)?.ok_or_else(|| {
        refusal!(Timeout, "{0} has not come up; see `xoar service logs {0}`", netback.name())
    })?;
    Ok(names.split_whitespace().map(String::from).collect())
}

/// In the range that is registered for Xen.
pub fn random_mac() -> Result<Mac> {
    let random = generate(&SystemRandom::new()).map_err(|_| refusal!(Internal, "no randomness"))?;
    let [a, b, c] = random.expose();
    Ok(Mac([0x00, 0x16, 0x3e, a, b, c]))
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names));
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
