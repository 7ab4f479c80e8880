//! BlkBack: the `/init` of the driver VM that has a disk controller. It serves volumes of that
//! disk to guests' block frontends, and makes and removes volumes for Toolstacks.
//!
//! Trusts Xen, XenStore-State and its disk. Everything after the snapshot runs again after each
//! rollback, and finds its state on the disk, on the rings and in XenStore.

mod batch;
mod blkif;
mod devices;
mod disk;
mod queue;
mod requests;
#[cfg(feature = "scramble-box")]
mod scramble;

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use backend::{Broken, Bus};
use linux_agent::log;
use vm_settings::{BlkBack, Settings};
use xenstore_client::{Client, Xenbus};

use batch::Batch;
use devices::{Devices, Storage};
use disk::Disk;
use requests::Requests;

fn main() {
    linux_agent::run(serve)
}

fn serve(settings: Settings<BlkBack>) -> Result<Infallible> {
    let disk = Disk::find()?;
    let (mut batch, mut storage) = (Batch::new(disk.clone())?, Storage::new(disk)?);
    #[cfg(not(feature = "scramble-box"))]
    let (cache, restarts) = (backend::Cache::new(settings.restart)?, linux_agent::snapshot()?);
    #[cfg(feature = "scramble-box")]
    let (cache, restarts) = scramble::snapshot(settings.restart)?;

    match storage.take_table() {
        Ok(table) => storage.table = Some(table),
        Err(error) if restarts == 0 => log!("{error}"),
        Err(_) => {}
    }
    let mut bus = Bus::start(cache, &mut storage);
    let (mut store, mut requests) = (Client::open()?, Requests::new());
    let mut announced = false;
    loop {
        for id in batch.serve(&mut storage.devices)? {
            bus.fail(&mut storage, id, &Broken.into());
        }
        bus.step(&mut store, &mut storage)?;
        // Until then, a volume in use would seem free.
        if bus.has_recovered() {
            if !announced {
                announced = store.write("status/ready", restarts.to_string()).is_ok();
            }
            requests.step(&mut store, &mut storage)?;
        }
        let busy = bus.is_busy() || requests.is_busy() || store.has_events();
        if wait(&store, &mut storage.devices, busy)? {
            while let Some(event) = store.poll_event()? {
                bus.notice(&event);
                requests.notice(&event);
            }
        }
    }
}

/// Sleeps until there is work, and says whether XenStore has events.
fn wait(store: &Client<Xenbus>, devices: &mut Devices, mut busy: bool) -> Result<bool> {
    let connections: Vec<_> = devices.connected().map(|(.., connection)| &*connection).collect();
    for connection in &connections {
        busy |= connection.ring.arm(1) != Ok(false);
    }
    let ports = connections.iter().map(|connection| connection.port.as_fd());
    let files: Vec<_> = ports.chain([store.as_fd()]).collect();
    let ready = linux_agent::wait(&files, busy.then_some(Duration::ZERO))?;
    for (connection, _) in connections.iter().zip(&ready).filter(|(_, ready)| **ready) {
        connection.port.clear()?;
    }
    Ok(store.has_events() || ready[connections.len()])
}
