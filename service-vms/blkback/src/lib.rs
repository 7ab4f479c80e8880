//! BlkBack: the driver VM that has a disk controller. It serves volumes of one of its
//! disks to guests' block frontends, and makes and removes volumes for Toolstacks.
//!
//! Trusts Xen, XenStore-State and its disk. Everything after the snapshot runs again after each
//! rollback, and finds its state on the disk, on the rings and in XenStore.

mod activity;
mod batch;
pub mod blkif;
mod claims;
mod devices;
mod disk;
mod drives;
mod queue;
mod requests;
mod ring;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use backend::{Broken, Bus, Cache, DeviceId};
use linux_agent::log;
use volumes::protocol::REPAIRED;
use xenstore_client::{Client, xenbus};

use batch::Batch;
use devices::{Devices, Storage};
use requests::Requests;

/// How many steps the devices' handshakes may take ahead of a volume request.
const HEAD_START: u32 = 32;
/// The poller's key for XenStore.
const STORE: u64 = u64::MAX;

pub struct BlkBack {
    batch: Batch,
    storage: Storage,
}

impl BlkBack {
    /// Does all that can be done before the snapshot. It reads nothing from the disk.
    pub fn new() -> Result<Self> {
        Ok(Self { storage: Storage::new(drives::wait()?)?, batch: Batch::new()? })
    }

    pub fn serve(self, cache: Cache, restarts: u64) -> Result<Infallible> {
        let Self { mut batch, mut storage } = self;
        match storage.take_table() {
            Ok(table) => storage.table = Some(table),
            Err(error) if restarts == 0 => log!("{error}"),
            Err(_) => {}
        }
        let mut bus = Bus::start(cache, &mut storage);
        let (mut store, mut requests) = (Client::open()?, Requests::new());
        storage.devices.poller.add(&store, STORE)?;
        let mut activity = activity::Questions::default();
        let (mut announced, mut lead) = (false, 0);
        loop {
            let served = storage.disk.as_mut().map(|disk| batch.serve(disk, &mut storage.devices));
            for id in served.transpose()?.unwrap_or_default() {
                bus.fail(&mut storage, id, &Broken.into());
            }
            activity.answer(&mut store, &mut storage.devices);
            bus.step(&mut store, &mut storage)?;
            lead += 1;
            // Before the bus has recovered, a volume in use would seem free. While it is busy, one
            // that was just given up may seem in use, but no frontend can keep the requests out.
            if bus.has_recovered() && (!bus.is_busy() || lead > HEAD_START) {
                lead = 0;
                if !announced {
                    announced = store.write(xenbus::READY, restarts.to_string()).is_ok();
                }
                requests.step(&mut store, &mut storage)?;
                if !storage.repairs.is_empty() {
                    let report = format!("{restarts}:{}", storage.repairs.join(" and "));
                    if store.write(REPAIRED, report).is_ok() {
                        storage.repairs.clear();
                    }
                }
            }
            let busy = bus.is_busy() || requests.is_busy() || store.has_events();
            if wait(&mut storage.devices, busy)? || store.has_events() {
                while let Some(event) = store.poll_event()? {
                    bus.notice(&event);
                    requests.notice(&event);
                    activity.notice(&event);
                }
            }
        }
    }
}

/// Sleeps until there is work, and says whether XenStore has sent events.
fn wait(devices: &mut Devices, busy: bool) -> Result<bool> {
    let ready =
        devices.poller.wait((busy || !devices.awake.is_empty()).then_some(Duration::ZERO))?;
    for id in ready.iter().copied().filter_map(DeviceId::from_key) {
        devices.connection(id).map(|(_, connection)| connection.port.clear()).transpose()?;
        devices.awake.insert(id);
    }
    Ok(ready.contains(&STORE))
}
