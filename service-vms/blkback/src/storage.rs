//! Holds the pool, and decides which frontend gets which of its volumes.
//! Trusts Xen for who owns a domain, and no Toolstack with a volume of another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use backend::{Counters, DeviceId, Driver, Nodes, Start};
use linux_agent::{EventChannel, Privcmd, SharedPages, vcpus};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use volumes::protocol::{column, disk};
use volumes::{BLOCK, Controller, Error, Guard, MAX_GUARDED, Owner, Policy, Pool};
use xen_abi::{Class, DOMID_SELF, Xen};

use crate::blkif::{Access, MAX_SEGMENTS, SECTOR};
use crate::devices::{Connection, Device, Devices, MAX_RINGS, Waker};
use crate::disk::Disk;
use crate::drives;
use crate::limit::Limit;
use crate::queue::Queue;
use crate::ring::{Layout, Ring};
use crate::rota::Rota;
use crate::turns::Party;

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
    /// Each is the grant of a ring, and its port.
    rings: Vec<(u32, u32)>,
    layout: Layout,
}

/// The disks, their volumes and their users.
pub struct Storage {
    pub xen: Xen<Privcmd>,
    queue: Arc<Mutex<Queue>>,
    pub controller: Controller<Disk>,
    policy: Policy,
    /// `None` until it has been opened, and while the disks have none.
    pub pool: Option<Pool>,
    /// This counts how often the pool has been opened.
    openings: u64,
    pub devices: Devices,
    pub counters: Counters<{ column::COUNTERS }>,
    pub rota: Rota,
    /// A frontend may have this many rings. It follows the vCPUs, which no upgrade changes.
    max_rings: usize,
    started: Instant,
}

impl Storage {
    pub fn new(settings: &vm_settings::BlkBack, wakers: Vec<Arc<Waker>>) -> Result<Self> {
        let quotas = settings.quotas.iter().map(|(name, quota)| (Owner::named(name), *quota));
        let (queue, xen) = (Arc::new(Queue::new()?.into()), Privcmd::open()?);
        Ok(Self {
            max_rings: MAX_RINGS.min(xen.info(DOMID_SELF)?.vcpus.into()),
            xen,
            controller: drives::wait(&queue)?,
            queue,
            policy: Policy { quotas: quotas.collect(), overcommit: settings.overcommit },
            pool: None,
            openings: 0,
            rota: Rota::new(wakers.len()),
            devices: Devices::new(wakers),
            counters: Counters::default(),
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

    fn check_rings(&self, count: usize) -> Result<()> {
        let most = self.max_rings;
        ensure!(
            (1..=most).contains(&count),
            "the frontend has {count} queues, and may have 1 to {most}"
        );
        Ok(())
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
        let count = match self.max_rings {
            1 => 1,
            _ => frontend.optional("multi-queue-num-queues")?.unwrap_or(1),
        };
        self.check_rings(count)?;
        let ring = |index| {
            let folder = if count == 1 { String::new() } else { format!("queue-{index}/") };
            let mut node = |name| frontend.required(&format!("{folder}{name}"));
            Ok((node("ring-ref")?, node("event-channel")?))
        };
        Ok(Link { rings: (0..count).map(ring).collect::<Result<_>>()?, layout })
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
            connections: Vec::new(),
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
        let queues = Some(self.max_rings).filter(|count| *count > 1);
        features.extend(queues.map(|count| ("multi-queue-max-queues", count.to_string())));
        if discard {
            features.extend([
                ("feature-discard", "1".into()),
                ("discard-granularity", BLOCK.to_string()),
            ]);
        }
        Ok(features)
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        self.check_rings(link.rings.len())?;
        let mut connections = Vec::new();
        for (&(grant, port), lane) in link.rings.iter().zip(self.devices.next_lanes()) {
            if self.max_rings > 1 {
                vcpus::steer_new_ports(lane)?;
            }
            // The port first: only a ring that is ours to serve may be written to.
            let port = EventChannel::bind(id.domid, port)?;
            let mut ring = Ring::attach(SharedPages::map(id.domid, &[grant])?, link.layout, start)?;
            // A rollback may have come between a reply and its event.
            if ring.needs_notification() {
                port.notify()?;
            }
            connections.push(Connection { ring, port: port.into(), lane });
        }
        self.devices.connect(id, connections)
    }

    fn disconnect(&mut self, id: DeviceId) {
        self.devices.disconnect(id);
    }

    fn close(&mut self, id: DeviceId) {
        self.devices.remove(id);
    }

    fn forget(&mut self, id: DeviceId) {
        self.counters.forget(id);
        if !self.devices.has_any_of(id.domid) {
            self.rota.forget(Party::Guest(id.domid));
        }
    }
}
