//! Turns a config's disks and vifs into devices, and finds the backends that could serve them.

use xen_abi::{Class, DomId};
use xenstore_client::{path::home, xenbus::BRIDGES};

use crate::device::{Device, Kind, random_mac};
use crate::error::{Error, Result};
use crate::host::{PATIENCE, Volumes};
use crate::services::{ServiceVm, ServiceVms, list};
use crate::store::{Store, read_foreign};

/// A device that has yet to get a backend.
pub struct Wanted {
    pub device: Device,
    /// The backends that have its volume or its bridge.
    pub candidates: Vec<DomId>,
    /// The path by which the config names a disk's volume.
    pub path: Option<String>,
}

pub fn disk(volumes: &dyn Volumes, disk: &xoar_config::Disk) -> Result<Wanted> {
    let xoar_config::Disk { vdev, writable, cdrom, target, constraint_group, .. } = disk.clone();
    let found = volumes.find_disk(disk);
    let (volume, candidates) = found.map_err(|error| error.about(format_args!("disk {vdev}")))?;
    let kind = Kind::Disk { vdev, volume, writable, cdrom, options: disk.options };
    let device =
        Device { kind, devid: disk.number()?, group: constraint_group.unwrap_or_default() };
    Ok(Wanted { device, candidates, path: Some(target) })
}

pub fn vif(
    services: &ServiceVms,
    store: &Store,
    vif: &xoar_config::Vif,
    devid: u32,
) -> Result<Wanted> {
    let xoar_config::Vif { mac, bridge, ip, permit, model, backend, constraint_group, .. } =
        vif.clone();
    let (bridge, candidates) = find_bridge(services, store, backend.as_deref(), bridge.as_deref())?;
    let kind = Kind::Vif { mac: mac.map_or_else(random_mac, Ok)?, bridge, ip, permit, model };
    let device = Device { kind, devid, group: constraint_group.unwrap_or_default() };
    Ok(Wanted { device, candidates, path: None })
}

/// Returns a bridge's name and the NetBacks that have it, of which there is at least one. The
/// default is the first bridge of the first NetBack.
pub fn find_bridge(
    services: &ServiceVms,
    store: &Store,
    backend: Option<&str>,
    bridge: Option<&str>,
) -> Result<(String, Vec<DomId>)> {
    let mut offers = Vec::new();
    for netback in services.backends(Class::NetBack, backend)? {
        let names = bridges(store, netback)?;
        offers.extend(names.split_whitespace().map(|name| (netback.domain.id, name.to_owned())));
    }
    let names = || offers.iter().map(|(_, name)| name.as_str());
    let bridge = bridge.or(names().next()).unwrap_or_default().to_owned();
    let found = Vec::from_iter(offers.iter().filter(|it| it.1 == bridge).map(|it| it.0));
    if found.is_empty() {
        return Err(Error::NoSuchBridge { bridge, known: list(names()) });
    }
    Ok((bridge, found))
}

fn bridges(store: &Store, netback: &ServiceVm) -> Result<String> {
    let path = format!("{}/{BRIDGES}", home(netback.domain.id));
    // The node is missing only while the NetBack starts, so a watch is seldom needed.
    let names = match read_foreign(&mut store.connect()?, &path)? {
        None => store.wait_for(&path, PATIENCE, |store| read_foreign(store, &path))?,
        found => found,
    };
    names.ok_or_else(|| Error::BackendSilent(netback.name.clone()))
}
