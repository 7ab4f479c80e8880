//! Lists a guest's devices, with the state of both ends.

use xoar_api::{Connection, Disk, Vif};

use super::ledger::Record;
use crate::Toolstack;
use crate::devices::{Device, Ends, Kind};
use crate::error::Result;
use crate::store::Store;

impl Toolstack {
    pub fn disks(&self, guest: &str) -> Result<Vec<Disk>> {
        self.disks_of(&self.record(guest)?)
    }

    pub fn vifs(&self, guest: &str) -> Result<Vec<Vif>> {
        self.vifs_of(&self.record(guest)?)
    }

    pub(super) fn disks_of(&self, record: &Record) -> Result<Vec<Disk>> {
        let mut disks = Vec::new();
        for device in &record.devices {
            if let Kind::Disk { vdev, volume, writable, .. } = device.kind.clone() {
                disks.push(Disk {
                    vdev,
                    volume,
                    writable,
                    connection: self.connection(record, device)?,
                });
            }
        }
        Ok(disks)
    }

    pub(super) fn vifs_of(&self, record: &Record) -> Result<Vec<Vif>> {
        let mut vifs = Vec::new();
        for device in &record.devices {
            if let Kind::Vif { mac, bridge, ip, .. } = device.kind.clone() {
                let ip = ip.iter().map(ToString::to_string).reduce(|all, next| all + " " + &next);
                let connection = self.connection(record, device)?;
                vifs.push(Vif { mac: mac.to_string(), bridge, ip, connection });
            }
        }
        Ok(vifs)
    }

    fn connection(&self, record: &Record, device: &Device) -> Result<Connection> {
        let ends = Ends::of(record.domid, device);
        let (frontend_state, backend_state) = ends.states(&mut Store::open()?)?;
        Ok(Connection {
            devid: device.devid,
            backend: self.xen.info(device.backend)?.name().into(),
            backend_domid: device.backend,
            backend_path: ends.backend,
            constraint_group: Some(device.group.clone()).filter(|group| !group.is_empty()),
            frontend_state,
            backend_state,
        })
    }
}
