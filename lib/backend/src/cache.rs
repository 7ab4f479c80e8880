//! The connected devices, kept in the recovery box so that a restarted backend can serve them
//! before it has read XenStore. Nothing in the box is trusted: a bad one is discarded, a sound one
//! gets the checks that XenStore's values get, and XenStore has the last word.
//!
//! The devices are spread over the box's pages by their ids, so a change rewrites one page however
//! many there are. The devices of a page that overflows are left to XenStore.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use linux_agent::{Loaded, PAGE_SIZE, Record, SharedPages, log, recovery_box};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_settings::RestartMode;

use crate::driver::DeviceId;

/// The bytes that one page holds.
const CAPACITY: usize = (PAGE_SIZE - Record::size(0)) / 8 * 4;
/// That leaves each device room for several addresses, or for the longest name of a volume.
const DEVICES_PER_PAGE: usize = 12;

struct Page {
    record: Record,
    /// Each is encoded.
    devices: BTreeMap<DeviceId, Vec<u8>>,
}

impl Page {
    /// Stores the devices as postcard stores a list: their number, and then each.
    fn flush(&self) {
        let mut bytes = encode(&self.devices.len());
        self.devices.values().for_each(|device| bytes.extend_from_slice(device));
        if self.record.store(&bytes).is_err() {
            self.record.clear();
        }
    }
}

/// The types of a device always serialise, and a page with one that did not would be discarded.
fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).unwrap_or_default()
}

/// It has no pages if restarts are slow ones.
pub struct Cache(Vec<Page>);

impl Cache {
    /// The size of a box for a backend with few devices.
    pub const PAGES: usize = 16;

    /// Makes a recovery box for that many devices if `mode` is fast. Call it before the snapshot.
    pub fn new(mode: Option<RestartMode>, devices: usize) -> Result<Self> {
        if mode != Some(RestartMode::Fast) {
            return Ok(Self(Vec::new()));
        }
        Ok(Self::within(Arc::new(recovery_box(devices.div_ceil(DEVICES_PER_PAGE))?)))
    }

    /// Uses a box that the caller has made.
    pub fn within(pages: Arc<SharedPages>) -> Self {
        let record = |offset| Record::new(pages.clone(), offset, CAPACITY);
        let records = (0..pages.size()).step_by(PAGE_SIZE).map(record);
        Self(records.map(|record| Page { record, devices: BTreeMap::new() }).collect())
    }

    /// What the box holds. Damage to one page discards all.
    pub(crate) fn load<T: DeserializeOwned>(&self) -> Vec<T> {
        let pages = self.0.iter().map(|page| match page.record.load() {
            Loaded::Empty => Some(Vec::new()),
            Loaded::Corrupt => None,
            Loaded::Valid(bytes) => bytes.validate(|bytes| postcard::from_bytes(&bytes)).ok(),
        });
        let Some(pages) = pages.collect::<Option<Vec<Vec<T>>>>() else {
            log!(
                "the recovery box is damaged and was discarded; reading the devices from XenStore"
            );
            return Vec::new();
        };
        pages.into_iter().flatten().collect()
    }

    fn page_of(&mut self, id: DeviceId) -> Option<&mut Page> {
        let index = (usize::from(id.domid) + id.number as usize).checked_rem(self.0.len())?;
        self.0.get_mut(index)
    }

    /// Writes the whole box, with these devices and no others.
    pub(crate) fn fill<T: Serialize>(&mut self, devices: impl Iterator<Item = (DeviceId, T)>) {
        for (id, device) in devices {
            self.page_of(id).map(|page| page.devices.insert(id, encode(&device)));
        }
        self.0.iter().for_each(Page::flush);
    }

    /// Adds, replaces or removes one device.
    pub(crate) fn set(&mut self, id: DeviceId, device: Option<impl Serialize>) {
        let Some(page) = self.page_of(id) else { return };
        match device {
            Some(device) => page.devices.insert(id, encode(&device)),
            None => page.devices.remove(&id),
        };
        page.flush();
    }
}
