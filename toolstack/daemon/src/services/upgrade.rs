//! Replaces a driver VM's image under running guests.
//!
//! Xen keeps the old snapshot until the commit, and goes back to it by itself after a crash or
//! the timeout. So an upgrade is safe also if this Toolstack is rolled back in the middle.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};
use xen_abi::{Info, sys, text};
use xenstore_client::{path::home, xenbus::READY};
use xoar_api::{Service, Upgrade};
use xoar_guests::Guests;
use xoar_guests::host::{Image, Payload};
use xoar_guests::store::{Connection, next_event};
use xoar_guests::sync::Monitor;

use super::control::explain;
use super::status;
use crate::builder::Builder;
use crate::error::{Error, Result};
use crate::kernel::image::Elf;
use crate::storage::catalog::Catalog;
use crate::vm::Vm;

const DEFAULT_TIMEOUT_MS: u32 = 120_000;
/// The kernel and the ramdisk together may have this size. They wait in this VM's memory, since
/// the BlkBack that holds them may be the VM that stops.
const MAX_IMAGE_BYTES: u64 = 48 << 20;
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub struct Upgrader {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    builder: Arc<Builder>,
    guests: Arc<Guests>,
    /// This VM has the memory for one image at a time.
    loading: Monitor<()>,
}

impl Upgrader {
    pub fn new(
        vm: &Arc<Vm>,
        catalog: &Arc<Catalog>,
        builder: &Arc<Builder>,
        guests: &Arc<Guests>,
    ) -> Self {
        let (vm, catalog, builder) = (vm.clone(), catalog.clone(), builder.clone());
        Self { vm, catalog, builder, guests: guests.clone(), loading: Monitor::default() }
    }

    pub fn upgrade(&self, name: &str, request: &Upgrade) -> Result<Service> {
        let old = status::find(&self.vm, name)?;
        let name = old.name();
        let planned = self.vm.settings().services.iter().find(|vm| vm.name == name);
        let Some(local) = planned.and_then(|vm| vm.upgrade.as_ref()) else {
            return Err(Error::NotUpgradable(name.into()));
        };
        let version = text::field(&request.version).map_err(|_| Error::VersionTooLong)?;
        let loading = self.loading.lock();
        self.guests.require_open()?;
        let mut kernel = self.load_kernel(&request.kernel)?;
        let mut ramdisk = self.load_ramdisk(&request.ramdisk, MAX_IMAGE_BYTES - kernel.size())?;
        let mut hash = Context::new(&SHA256);
        hash.update(&kernel);
        hash.update(&ramdisk);
        let mut upgrade = sys::xen_xoar_upgrade {
            domid: old.domid,
            builder: self.builder.id(),
            timeout_ms: request.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS),
            version,
            image_hash: [0; _],
        };
        upgrade.image_hash.copy_from_slice(hash.finish().as_ref());
        // The hash names the image on any host, so it leaves this host's settings out.
        ramdisk.resize(ramdisk.len().next_multiple_of(4), 0);
        ramdisk.extend(local.settings_archive.as_bytes());

        // A build that is under way may need the VM that stops here.
        let builder = self.builder.take_turn()?;
        self.vm.xen().upgrade(upgrade).map_err(|errno| explain(errno, &old))?;
        let payload = Payload {
            kernel_name: &request.kernel,
            kernel: Some(&mut kernel),
            ramdisk: Some(&mut ramdisk),
            cmdline: request.cmdline.as_deref().unwrap_or(&local.command_line),
        };
        let refilled = self
            .watch_ready(&old)
            .and_then(|store| builder.refill(old.domid, payload).map(|()| store));
        drop((loading, kernel, ramdisk));
        let Err(error) =
            refilled.and_then(|store| self.commit_when_serving(store, &old, upgrade.timeout_ms))
        else {
            return status::get(&self.vm, name);
        };
        if self.vm.xen().info(old.domid)?.is(sys::XOAR_STATE_upgrading) {
            self.vm.xen().rollback(old.domid).map_err(|errno| explain(errno, &old))?;
        }
        Err(error.about(format!("{name} is back at version {}", old.version())))
    }

    fn load_kernel(&self, volume: &str) -> Result<Vec<u8>> {
        let held = self.catalog.locate(volume, None)?.remove(0);
        let content = self.catalog.read(&held)?;
        Elf::open(volume, content.file(), held.volume.bytes, MAX_IMAGE_BYTES)?
            .into_bytes(MAX_IMAGE_BYTES)
    }

    fn load_ramdisk(&self, volume: &str, limit: u64) -> Result<Vec<u8>> {
        let held = self.catalog.locate(volume, None)?.remove(0);
        if held.volume.bytes > limit {
            return Err(Error::UpgradeTooLarge(MAX_IMAGE_BYTES >> 20));
        }
        let mut bytes = vec![0; held.volume.bytes as usize];
        self.catalog.read(&held)?.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns a connection whose next event is a stopped driver VM's word that it serves again.
    fn watch_ready(&self, service: &Info) -> Result<Connection> {
        let mut store = self.vm.store().connect()?;
        store.watch(&format!("{}/{READY}", home(service.domid)), "upgrade")?;
        store.wait_event()?;
        Ok(store)
    }

    /// The new image is up once it has announced itself and Xen has not gone back.
    fn commit_when_serving(
        &self,
        mut store: Connection,
        stopped: &Info,
        timeout_ms: u32,
    ) -> Result<()> {
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        while Instant::now() < deadline {
            let announced = next_event(&mut store, LOOK_AGAIN)?.is_some();
            let now = self.vm.xen().info(stopped.domid)?;
            if !now.is(sys::XOAR_STATE_upgrading) {
                break;
            }
            if announced {
                return self.vm.xen().commit(stopped.domid).map_err(|errno| explain(errno, &now));
            }
        }
        Err(Error::UpgradeFailed(stopped.name().into()))
    }
}
