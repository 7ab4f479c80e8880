//! Turns a config's disks and vifs into devices, and finds the backends that could serve them.

use vm_settings::Bridge;
use vm_settings::network::{Bridges, DEFAULT_MTU, Standing};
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
    let found = volumes.find_disk(disk);
    let (volume, candidates) = found.map_err(|it| it.about(format_args!("disk {}", disk.vdev)))?;
    Ok(Wanted { device: device(disk, volume)?, candidates, path: Some(disk.target.clone()) })
}

/// Resolves a disk whose volume is still being copied, to its BlkBack or else to the only one.
pub fn coming_disk(services: &ServiceVms, disk: &xoar_config::Disk) -> Result<Wanted> {
    let candidates = vec![services.backends(Class::BlkBack, disk.backend.as_deref())?[0].domain.id];
    Ok(Wanted { device: device(disk, disk.target.clone())?, candidates, path: None })
}

fn device(disk: &xoar_config::Disk, volume: String) -> Result<Device> {
    let xoar_config::Disk { vdev, writable, cdrom, constraint_group, .. } = disk.clone();
    let kind = Kind::Disk { vdev, volume, writable, cdrom, options: disk.options };
    Ok(Device { kind, devid: disk.number()?, group: constraint_group.unwrap_or_default() })
}

pub fn vif(
    services: &ServiceVms,
    store: &Store,
    vif: &xoar_config::Vif,
    devid: u32,
) -> Result<Wanted> {
    let xoar_config::Vif {
        mac, bridge, ip, permit, model, rate, backend, constraint_group, ..
    } = vif.clone();
    let (bridge, candidates) = find_bridge(services, store, backend.as_deref(), bridge.as_deref())?;
    let mac = mac.map_or_else(random_mac, Ok)?;
    let mtu = vif.mtu.or(Some(bridge.mtu).filter(|mtu| *mtu != DEFAULT_MTU));
    let (manifest, recorder) = (vif.manifest.clone(), vif.recorder);
    let kind =
        Kind::Vif { mac, bridge: bridge.name, ip, permit, model, mtu, rate, manifest, recorder };
    let device = Device { kind, devid, group: constraint_group.unwrap_or_default() };
    Ok(Wanted { device, candidates, path: None })
}

/// Returns a bridge that this Toolstack may use, and the NetBacks that have it, of which there is
/// at least one. The default is the first bridge of the first NetBack. Where their MTUs differ,
/// the bridge has the smallest.
pub fn find_bridge(
    services: &ServiceVms,
    store: &Store,
    backend: Option<&str>,
    bridge: Option<&str>,
) -> Result<(Bridge, Vec<DomId>)> {
    let (mut offers, own) = (Vec::new(), services.toolstack().domid);
    for netback in services.backends(Class::NetBack, backend)? {
        let open = |it: &Bridge| it.is_given_to(own) && it.standing != Standing::Closing;
        let bridges = bridges_of(store, netback)?.into_iter().filter(open);
        offers.extend(bridges.map(|bridge| (netback.domain.id, bridge)));
    }
    let names = || offers.iter().map(|(_, bridge)| bridge.name.as_str());
    let name = bridge.or(names().next()).unwrap_or_default();
    let found = offers.iter().filter(|(_, bridge)| bridge.name == name);
    match found.clone().map(|(_, bridge)| bridge).min_by_key(|bridge| bridge.mtu) {
        Some(bridge) => Ok((bridge.clone(), found.map(|(id, _)| *id).collect())),
        None => Err(Error::NoSuchBridge { bridge: name.into(), known: list(names()) }),
    }
}

/// Returns all bridges of a NetBack, as it lists them.
pub fn bridges_of(store: &Store, netback: &ServiceVm) -> Result<Vec<Bridge>> {
    let path = format!("{}/{BRIDGES}", home(netback.domain.id));
    // The node is missing only while the NetBack starts, so a watch is seldom needed.
    let bridges: Option<Bridges> = match read_foreign(&mut store.connect()?, &path)? {
        None => store.wait_for(&path, PATIENCE, |store| read_foreign(store, &path))?,
        found => found,
    };
    bridges.map(|it| it.0).ok_or_else(|| Error::BackendSilent(netback.name.clone()))
}
