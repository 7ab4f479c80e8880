//! Replaces a driver VM's image under running guests.
//!
//! Xen keeps the old snapshot until the commit, and goes back to it by itself after a crash or
//! the timeout. So an upgrade is safe also if this Toolstack is rolled back in the middle.

use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};
use xen_abi::{Info, sys, text};
use xenstore_client::path::home;
use xoar_api::{Service, Upgrade};

use super::explain;
use crate::builder::{Image, Source};
use crate::error::{Result, refusal};
use crate::store::Store;
use crate::{Toolstack, kernel};

const DEFAULT_TIMEOUT_MS: u32 = 120_000;
/// Of the kernel and ramdisk together. They wait in this VM's memory, since the BlkBack that
/// holds them may be the VM that stops.
const MAX_IMAGE_BYTES: u64 = 48 << 20;
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// A connection whose next event is a stopped driver VM's word that it serves again.
fn watch_ready(service: &Info) -> Result<Store> {
    let mut store = Store::open()?;
    store.watch(&format!("{}/status/ready", home(service.domid)), "upgrade")?;
    store.wait_event()?;
    Ok(store)
}

impl Toolstack {
    pub fn upgrade_service(&self, name: &str, request: &Upgrade) -> Result<Service> {
        let old = self.find_service(name)?;
        let name = old.name();
        let planned = self.settings.service.services.iter().find(|vm| vm.name == name);
        let Some(local) = planned.and_then(|vm| vm.upgrade.as_ref()) else {
            return Err(refusal!(
                Unsupported,
                "only a NetBack or BlkBack can be upgraded in place; for {name}, boot a new host image"
            ));
        };
        let version = text::field(&request.version).map_err(|_| {
            refusal!(Invalid, "a version has at most {} bytes", sys::XOAR_TAG_SIZE - 1)
        })?;
        let mut builder = self.builder.lock();
        self.require_open()?;
        let mut kernel = self.load_kernel(&request.kernel)?;
        let mut ramdisk = self.load_ramdisk(&request.ramdisk, MAX_IMAGE_BYTES - kernel.size())?;
        let mut hash = Context::new(&SHA256);
        hash.update(&kernel);
        hash.update(&ramdisk);
        let mut upgrade = sys::xen_xoar_upgrade {
            domid: old.domid,
            builder: builder.domid,
            timeout_ms: request.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS),
            version,
            image_hash: [0; _],
        };
        upgrade.image_hash.copy_from_slice(hash.finish().as_ref());
        // The hash names the image on any host, so it leaves this host's settings out.
        ramdisk.resize(ramdisk.len().next_multiple_of(4), 0);
        ramdisk.extend(local.settings_archive.as_bytes());

        self.xen.upgrade(upgrade).map_err(|errno| explain(errno, &old))?;
        let image = Image {
            kernel_name: &request.kernel,
            elf: &mut kernel,
            ramdisk: Some(&mut ramdisk),
            cmdline: request.cmdline.as_deref().unwrap_or(&local.command_line),
        };
        let refilled =
            watch_ready(&old).and_then(|store| builder.refill(old.domid, image).map(|()| store));
        drop((builder, kernel, ramdisk));
        let Err(error) =
            refilled.and_then(|store| self.commit_when_serving(store, &old, upgrade.timeout_ms))
        else {
            return self.service(name);
        };
        if self.xen.info(old.domid)?.is(sys::XOAR_STATE_upgrading) {
            self.xen.rollback(old.domid).map_err(|errno| explain(errno, &old))?;
        }
        Err(error.about(format!("{name} is back at version {}", old.version())))
    }

    fn load_kernel(&self, volume: &str) -> Result<Vec<u8>> {
        let held = self.holders(volume, None)?.remove(0);
        let content = self.read_volume(&held)?;
        kernel::open(volume, &content.disk.file, held.volume.bytes, MAX_IMAGE_BYTES)?
            .into_bytes(MAX_IMAGE_BYTES)
    }

    fn load_ramdisk(&self, volume: &str, limit: u64) -> Result<Vec<u8>> {
        let held = self.holders(volume, None)?.remove(0);
        if held.volume.bytes > limit {
            let mib = MAX_IMAGE_BYTES >> 20;
            return Err(refusal!(
                TooLarge,
                "a driver VM's kernel and ramdisk have at most {mib} MiB"
            ));
        }
        let mut bytes = vec![0; held.volume.bytes as usize];
        self.read_volume(&held)?.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// The new image is up once it has announced itself and Xen has not gone back.
    fn commit_when_serving(&self, mut store: Store, stopped: &Info, timeout_ms: u32) -> Result<()> {
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        while Instant::now() < deadline {
            let announced = store.wait_event_for(LOOK_AGAIN)?.is_some();
            let now = self.xen.info(stopped.domid)?;
            if !now.is(sys::XOAR_STATE_upgrading) {
                break;
            }
            if announced {
                return self.xen.commit(stopped.domid).map_err(|errno| explain(errno, &now));
            }
        }
        Err(refusal!(
            Timeout,
            "the new image crashed or did not come up; see `xoar service logs {}`",
            stopped.name()
        ))
    }
}
