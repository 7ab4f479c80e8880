//! Decides which frontend gets which volume, and holds the rings of those that are connected.
//! Trusts Xen for who owns a domain, and no Toolstack with a volume of another.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use backend::{DeviceId, Driver, Nodes, Ring, Start};
use linux_agent::{EventChannel, Privcmd, SharedPages, log};
use serde::{Deserialize, Serialize};
use volumes::{Error, Extent, Medium, Owner, Table, Use};
use xen_abi::{Class, Xen};

use crate::blkif::{Access, MAX_SEGMENTS, Reply, Request, SECTOR};
use crate::disk::Disk;

const PROTOCOL: &str = "x86_64-abi";
// The bits of the `info` node.
const CDROM: u32 = 1;
const READ_ONLY: u32 = 4;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    volume: String,
    writable: bool,
    cdrom: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    ring: u32,
    port: u32,
}

pub struct Connection {
    pub ring: Ring<Request, Reply>,
    pub port: EventChannel,
}

struct Device {
    access: Access,
    connection: Option<Connection>,
}

/// The open devices, and so the claims on volumes.
#[derive(Default)]
pub struct Devices(BTreeMap<DeviceId, Device>);

impl Devices {
    pub fn connected(&mut self) -> impl Iterator<Item = (DeviceId, Access, &mut Connection)> {
        self.0.iter_mut().filter_map(|(id, d)| Some((*id, d.access, d.connection.as_mut()?)))
    }

    pub fn use_of(&self, volume: &Extent) -> Use {
        let claims = self.0.values().filter(|device| device.access.offset == volume.offset);
        let uses = claims.map(|device| if device.access.writable { Use::Write } else { Use::Read });
        uses.max().unwrap_or(Use::Unused)
    }
}

/// The disk, its volumes and their users.
pub struct Storage {
    pub xen: Xen<Privcmd>,
    pub disk: Disk,
    /// `None` until it has been read, and while the disk has none.
    pub table: Option<Table<Disk>>,
    pub devices: Devices,
}

impl Storage {
    pub fn new(disk: Disk) -> Result<Self> {
        Ok(Self { xen: Privcmd::open()?, disk, table: None, devices: Devices::default() })
    }

    /// Takes the table out, reading it if need be. Put it back unless the disk has failed.
    pub fn take_table(&mut self) -> Result<Table<Disk>, Error> {
        self.table.take().map_or_else(|| Table::open(self.disk.clone()), Ok)
    }

    /// The owner of the volumes that Toolstack `domid` makes.
    pub fn owner(&self, domid: u16) -> Result<Owner> {
        let toolstack = self.xen.info(domid).ok().filter(|vm| vm.class() == Class::Toolstack);
        let toolstack = toolstack
            .with_context(|| format!("domain {domid} is no Toolstack that may use this BlkBack"))?;
        Ok(Owner::named(toolstack.name()))
    }
}

impl Driver for Storage {
    const KIND: &str = "vbd";
    type Spec = Spec;
    type Link = Link;

    fn spec(&self, _: DeviceId, backend: &mut Nodes) -> Result<Spec> {
        let writable = match backend.required::<String>("mode")?.as_str() {
            "r" => false,
            "w" => true,
            other => bail!("{other:?} is no disk mode; use r or w"),
        };
        let cdrom = backend.optional::<String>("device-type")?.is_some_and(|kind| kind == "cdrom");
        Ok(Spec { volume: backend.required("params")?, writable, cdrom })
    }

    fn link(&self, frontend: &mut Nodes) -> Result<Link> {
        ensure!(
            frontend.optional::<String>("protocol")?.is_none_or(|protocol| protocol == PROTOCOL),
            "BlkBack speaks only {PROTOCOL}; use a 64-bit kernel in the guest"
        );
        Ok(Link { ring: frontend.required("ring-ref")?, port: frontend.required("event-channel")? })
    }

    fn open(&mut self, id: DeviceId, spec: &Spec) -> Result<Vec<(&'static str, String)>> {
        let client = self.xen.info(id.domid).context("the domain is not linked to this BlkBack")?;
        let owner = self.owner(client.owner().unwrap_or(id.domid))?;
        let table = self.take_table()?;
        let table = self.table.insert(table);
        let volume = match client.class() {
            Class::Toolstack => table.find(owner, &spec.volume)?,
            _ => table.find_complete(owner, &spec.volume)?,
        };
        if self.devices.use_of(volume) > if spec.writable { Use::Unused } else { Use::Read } {
            bail!(Error::InUse(spec.volume.clone()));
        }
        let block = self.disk.sector_size();
        let (offset, bytes) = (volume.offset, volume.bytes.next_multiple_of(block));
        let access = Access { offset, bytes, block, writable: spec.writable };
        self.devices.0.insert(id, Device { access, connection: None });

        let info = u32::from(spec.cdrom) * CDROM + u32::from(!spec.writable) * READ_ONLY;
        Ok(vec![
            ("sectors", (bytes / SECTOR).to_string()),
            ("sector-size", block.to_string()),
            ("info", info.to_string()),
            ("feature-flush-cache", "1".into()),
            ("feature-max-indirect-segments", MAX_SEGMENTS.to_string()),
        ])
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        let device = self.devices.0.get_mut(&id).context("the device is not open")?;
        // The port first: only a ring that is ours to serve may be written to.
        let port = EventChannel::bind(id.domid, link.port)?;
        let ring = Ring::attach(SharedPages::map(id.domid, &[link.ring])?, start)?;
        device.connection = Some(Connection { ring, port });
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        let Some(device) = self.devices.0.get_mut(&id) else { return };
        device.connection = None;
        // The host may be about to lose power, and a destroyed guest has sent no flush.
        if device.access.writable
            && let Err(error) = self.disk.flush()
        {
            log!("cannot flush the disk after vbd {id}: {error}");
        }
    }

    fn close(&mut self, id: DeviceId) {
        self.devices.0.remove(&id);
    }
}
