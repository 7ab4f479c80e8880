//! Holds the pool, and decides which frontend gets which of its volumes.
//! Trusts Xen for who owns a domain, and no Toolstack with a volume of another.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use backend::{Counters, DeviceId, Driver, Nodes, Start};
use linux_agent::{EventChannel, Privcmd, SharedPages};
use serde::{Deserialize, Serialize};
use volumes::protocol::{column, disk};
use volumes::{BLOCK, Controller, Error, Guard, MAX_GUARDED, Owner, Policy, Pool};
use xen_abi::{Class, Xen};

use crate::blkif::{Access, MAX_SEGMENTS, SECTOR};
use crate::devices::{Connection, Device, Devices, Pause};
use crate::disk::Disk;
use crate::drives;
use crate::limit::Limit;
use crate::queue::Queue;
use crate::ring::{Layout, Ring};
use crate::turns::{Party, Turns};

// The bits of the `info` node.
const CDROM: u32 = 1;
const READ_ONLY: u32 = 4;
/// The guards of one Toolstack's disks have at most this many ranges, which bounds their memory.
const GUARDED_RANGES: usize = 4 * MAX_GUARDED;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    volume: String,
    writable: bool,
    cdrom: bool,
    discard: bool,
    max_iops: u64,
    max_bytes_per_second: u64,
    guard: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    ring: u32,
    port: u32,
    layout: Layout,
}

/// The disks, their volumes and their users.
pub struct Storage {
    pub xen: Xen<Privcmd>,
    queue: Queue,
    pub controller: Controller<Disk>,
    policy: Policy,
    /// `None` until it has been opened, and while the disks have none.
    pub pool: Option<Pool>,
    /// This counts how often the pool has been opened.
    openings: u64,
    pub devices: Devices,
    pub counters: Counters<{ column::COUNTERS }>,
    pub turns: Turns,
    started: Instant,
}

impl Storage {
    pub fn new(settings: &vm_settings::BlkBack) -> Result<Self> {
        let quotas = settings.quotas.iter().map(|(name, quota)| (Owner::named(name), *quota));
        let queue = Queue::new()?;
        Ok(Self {
            xen: Privcmd::open()?,
            controller: drives::wait(&queue)?,
            queue,
            policy: Policy { quotas: quotas.collect(), overcommit: settings.overcommit },
            pool: None,
            openings: 0,
            devices: Devices::new()?,
            counters: Counters::default(),
            turns: Turns::default(),
            started: Instant::now(),
        })
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns the pool, and first opens it if need be.
    pub fn pool(&mut self) -> Result<&mut Pool, Error> {
        self.pool.take_if(|pool| pool.is_lost());
        match self.pool {
            Some(ref mut pool) => Ok(pool),
            None => {
                let opened = match self.controller.open() {
                    // A disk may have appeared since the snapshot.
                    Err(_) if self.look_for_disks() => self.controller.open(),
                    other => other,
                };
                self.adopt(opened)
            }
        }
    }

    /// Says whether a disk has appeared or gone since the last look.
    pub fn look_for_disks(&mut self) -> bool {
        let known = std::mem::replace(&mut self.controller, drives::all(&self.queue));
        known.0.len() != self.controller.0.len()
    }

    pub fn adopt(&mut self, opened: Result<Pool, Error>) -> Result<&mut Pool, Error> {
        let pool = self.pool.insert(opened?);
        pool.policy = self.policy.clone();
        self.openings += 1;
        Ok(pool)
    }

    /// This changes whenever the pool's records may have.
    pub fn version(&self) -> (u64, u64) {
        (self.openings, self.pool.as_ref().map_or(0, Pool::commits))
    }

    /// The owner of the volumes that Toolstack `domid` makes.
    pub fn owner(&self, domid: u16) -> Result<Owner> {
        let toolstack = self.xen.info(domid).ok().filter(|vm| vm.class() == Class::Toolstack);
        let toolstack = toolstack
            .with_context(|| format!("domain {domid} is no Toolstack that may use this BlkBack"))?;
        Ok(Owner::named(toolstack.name()))
    }

    /// Returns the counters and the gauges of a Toolstack's devices.
    pub fn rows(&mut self, toolstack: u16) -> Vec<(DeviceId, [u64; column::COUNT])> {
        let row = |(id, counters): (DeviceId, [u64; column::COUNTERS])| {
            let mut row = [0; column::COUNT];
            row[..column::COUNTERS].copy_from_slice(&counters);
            row[column::PAUSED] = self.devices.is_paused(id).into();
            if let (Some(device), Some(pool)) = (self.devices.get(id), &mut self.pool)
                && let Ok(volume) = pool.describe(device.volume)
            {
                (row[column::SIZE_BYTES], row[column::MAPPED_BYTES]) =
                    (volume.bytes, volume.mapped_bytes);
            }
            (id, row)
        };
        self.counters.of(toolstack).map(row).collect()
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
        Ok(Spec {
            volume: backend.required("params")?,
            writable,
            cdrom: backend.optional::<String>("device-type")?.is_some_and(|kind| kind == "cdrom"),
            discard: backend.optional::<u32>(disk::DISCARD)? != Some(0),
            max_iops: backend.optional(disk::MAX_IOPS)?.unwrap_or(0),
            max_bytes_per_second: backend.optional(disk::MAX_BYTES_PER_SECOND)?.unwrap_or(0),
            guard: backend.optional(disk::GUARD)?,
        })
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
        let toolstack = client.owner().unwrap_or(id.domid);
        let (owner, is_toolstack) = (self.owner(toolstack)?, client.class() == Class::Toolstack);
        let pool = self.pool()?;
        let ((key, volume), physical) = (pool.find(owner, &spec.volume)?, pool.sector_size());
        let guard = spec.guard.as_ref().map(|name| Guard::open(pool, owner, name)).transpose()?;
        if guard
            .as_ref()
            .is_some_and(|it| it.size() + self.devices.guarded(toolstack) > GUARDED_RANGES)
        {
            bail!("the read: rules of this Toolstack's guests cover over {GUARDED_RANGES} places");
        }
        if !volume.complete && !is_toolstack {
            bail!(Error::Incomplete(volume.name));
        }
        if volume.read_only && spec.writable {
            bail!(Error::ReadOnly(volume.name));
        }
        // An HVM guest reaches its disk both through its QemuVM and by itself.
        let is_another = |holder| !self.xen.are_one_machine(holder, id.domid);
        if self.devices.claims.rivals(key, spec.writable).any(is_another) {
            bail!(Error::InUse(volume.name));
        }
        let discard = spec.discard && spec.writable && !volume.reserved;
        let bytes = volume.bytes.next_multiple_of(SECTOR);
        let device = Device {
            volume: key,
            access: Access { bytes, writable: spec.writable, discard },
            party: if is_toolstack { Party::Toolstack(id.domid) } else { Party::Guest(id.domid) },
            toolstack,
            limit: Limit::new(spec.max_iops, spec.max_bytes_per_second, self.now()),
            meter: self.counters.open(id, client.owner())?,
            connection: None,
            guard,
        };
        self.devices.add(id, device);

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
        if discard {
            features.extend([
                ("feature-discard", "1".into()),
                ("discard-granularity", BLOCK.to_string()),
            ]);
        }
        Ok(features)
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        // The port first: only a ring that is ours to serve may be written to.
        let port = EventChannel::bind(id.domid, link.port)?;
        let mut ring = Ring::attach(SharedPages::map(id.domid, &[link.ring])?, link.layout, start)?;
        // A rollback may have come between a reply and its event.
        if ring.needs_notification() {
            port.notify()?;
        }
        self.devices.poller.add(&port, id.key())?;
        let device = self.devices.get(id).context("the device is not open")?;
        device.connection = Some(Connection { ring, port });
        self.devices.awake.insert(id);
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        self.devices.set_pause(id, Pause::None);
        if let Some(device) = self.devices.get(id) {
            device.connection = None;
        }
    }

    fn close(&mut self, id: DeviceId) {
        self.devices.remove(id);
    }

    fn forget(&mut self, id: DeviceId) {
        self.counters.forget(id);
        if !self.devices.has_any_of(id.domid) {
            self.turns.forget(Party::Guest(id.domid));
        }
    }
}
