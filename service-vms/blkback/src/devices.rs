//! Decides which frontend gets which volume, and holds the rings of those that are connected.
//! Trusts Xen for who owns a domain, and no Toolstack with a volume of another.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use backend::{DeviceId, Driver, Nodes, Start};
use linux_agent::{EventChannel, Poller, Privcmd, SharedPages, log};
use serde::{Deserialize, Serialize};
use volumes::{Controller, Error, Extent, Medium, Owner, Table, Use};
use xen_abi::{Class, Xen};

use crate::blkif::{Access, MAX_SEGMENTS, SECTOR};
use crate::claims::Claims;
use crate::disk::Disk;
use crate::drives;
use crate::ring::{Layout, Ring};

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
    layout: Layout,
}

pub struct Connection {
    pub ring: Ring,
    pub port: EventChannel,
}

struct Device {
    access: Access,
    connection: Option<Connection>,
}

/// The open devices, and so the claims on volumes.
pub struct Devices {
    open: BTreeMap<DeviceId, Device>,
    claims: Claims,
    /// Has every connected device's port, by its key.
    pub poller: Poller,
    /// Those whose rings may hold requests. All others have asked their frontends for an event.
    pub awake: BTreeSet<DeviceId>,
}

impl Devices {
    fn new() -> Result<Self> {
        let (open, claims, awake) = Default::default();
        Ok(Self { open, claims, poller: Poller::new()?, awake })
    }

    pub fn connection(&mut self, id: DeviceId) -> Option<(Access, &mut Connection)> {
        let device = self.open.get_mut(&id)?;
        Some((device.access, device.connection.as_mut()?))
    }

    /// Asks each ring that is awake for an event, and lets those rest that have no request.
    pub fn arm(&mut self) {
        self.awake.retain(|id| {
            let connection = self.open.get(id).and_then(|device| device.connection.as_ref());
            connection.is_some_and(|connection| connection.ring.arm(1) != Ok(false))
        });
    }

    pub fn use_of(&self, volume: &Extent) -> Use {
        self.claims.use_of(volume.offset)
    }
}

/// The disk, its volumes and their users.
pub struct Storage {
    pub xen: Xen<Privcmd>,
    pub controller: Controller<Disk>,
    /// The one with the volumes. Once it is known, it stays the same until the next rollback.
    pub disk: Option<Disk>,
    /// The parts of the table that have been repaired, of which no Toolstack has been told yet.
    pub repairs: Vec<&'static str>,
    /// `None` until it has been read, and while the disk has none.
    pub table: Option<Table<Disk>>,
    pub devices: Devices,
}

impl Storage {
    pub fn new(controller: Controller<Disk>) -> Result<Self> {
        let (xen, devices) = (Privcmd::open()?, Devices::new()?);
        Ok(Self { xen, controller, disk: None, repairs: Vec::new(), table: None, devices })
    }

    /// Takes the table out, reading it if need be. Put it back unless the disk has failed.
    pub fn take_table(&mut self) -> Result<Table<Disk>, Error> {
        let table = match (self.table.take(), &self.disk) {
            (Some(table), _) => return Ok(table),
            (None, Some(disk)) => Table::open(disk.clone()),
            (None, None) => self.controller.open().or_else(|error| {
                // A disk may have appeared since the snapshot.
                let known = std::mem::replace(&mut self.controller, drives::all()).0.len();
                if self.controller.0.len() == known { Err(error) } else { self.controller.open() }
            }),
        };
        table.map(|table| self.adopt(table))
    }

    /// Makes the disk of a table that has just been opened the one that is served.
    pub fn adopt(&mut self, mut table: Table<Disk>) -> Table<Disk> {
        for part in table.take_repairs() {
            log!("{part} was damaged or half written, and is repaired");
            self.repairs.push(part);
        }
        self.disk = Some(table.medium().clone());
        table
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
        let layout = match frontend.optional::<String>("protocol")?.as_deref() {
            None | Some("x86_64-abi") => Layout::Wide,
            Some("x86_32-abi") => Layout::Narrow,
            Some(other) => bail!("{other:?} is no protocol of an x86 guest"),
        };
        let (ring, port) = (frontend.required("ring-ref")?, frontend.required("event-channel")?);
        Ok(Link { ring, port, layout })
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
        // An HVM guest reaches its disk both through its QemuVM and by itself.
        let is_another = |holder| !self.xen.are_one_machine(holder, id.domid);
        if self.devices.claims.rivals(volume.offset, spec.writable).any(is_another) {
            bail!(Error::InUse(spec.volume.clone()));
        }
        let physical = table.medium().sector_size();
        let (offset, bytes) = (volume.offset, volume.bytes.next_multiple_of(SECTOR));
        let access = Access { offset, bytes, writable: spec.writable };
        self.devices.claims.add(offset, spec.writable, id);
        self.devices.open.insert(id, Device { access, connection: None });

        let info = u32::from(spec.cdrom) * CDROM + u32::from(!spec.writable) * READ_ONLY;
        let mut features = vec![
            ("sectors", (bytes / SECTOR).to_string()),
            ("sector-size", SECTOR.to_string()),
            ("info", info.to_string()),
            ("feature-flush-cache", "1".into()),
            ("feature-max-indirect-segments", MAX_SEGMENTS.to_string()),
        ];
        // A guest that knows of it aligns its writes, which then need no read.
        features
            .extend((physical != SECTOR).then(|| ("physical-sector-size", physical.to_string())));
        Ok(features)
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        let device = self.devices.open.get_mut(&id).context("the device is not open")?;
        // The port first: only a ring that is ours to serve may be written to.
        let port = EventChannel::bind(id.domid, link.port)?;
        let ring = Ring::attach(SharedPages::map(id.domid, &[link.ring])?, link.layout, start)?;
        self.devices.poller.add(&port, id.key())?;
        device.connection = Some(Connection { ring, port });
        self.devices.awake.insert(id);
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        if let Some(device) = self.devices.open.get_mut(&id) {
            device.connection = None;
        }
    }

    fn close(&mut self, id: DeviceId) {
        if let Some(Device { access, .. }) = self.devices.open.remove(&id) {
            self.devices.claims.remove(access.offset, access.writable, id);
        }
    }
}
