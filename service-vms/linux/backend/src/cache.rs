//! The connected devices, kept in the recovery box so that a restarted backend can serve them
//! before it has read XenStore. Nothing in the box is trusted: a bad one is discarded, a sound one
//! gets the checks that XenStore's values get, and XenStore has the last word.

use std::sync::Arc;

use anyhow::Result;
use linux_agent::{Loaded, PAGE_SIZE, Record, log, recovery_box};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_settings::RestartMode;

/// Enough for 128 vifs with several addresses each, or some 600 disks. With more, restarts are
/// slow ones.
const CAPACITY: usize = 32_000;

pub struct Cache(Option<Record>);

impl Cache {
    /// Makes a recovery box if `mode` is fast. Call it before the snapshot.
    pub fn new(mode: Option<RestartMode>) -> Result<Self> {
        if mode != Some(RestartMode::Fast) {
            return Ok(Self(None));
        }
        Ok(Self::within(Arc::new(recovery_box(Self::PAGES)?)))
    }

    pub const PAGES: usize = Record::size(CAPACITY).div_ceil(PAGE_SIZE);

    /// Uses the first [`Self::PAGES`] of a box that the caller has made.
    pub fn within(pages: Arc<linux_agent::SharedPages>) -> Self {
        Self(Some(Record::new(pages, 0, CAPACITY)))
    }

    pub(crate) fn load<T: DeserializeOwned>(&self) -> Vec<T> {
        let Some(record) = &self.0 else { return Vec::new() };
        let devices = match record.load() {
            Loaded::Empty => Some(Vec::new()),
            Loaded::Corrupt => None,
            Loaded::Valid(bytes) => bytes.validate(|bytes| postcard::from_bytes(&bytes)).ok(),
        };
        devices.unwrap_or_else(|| {
            log!(
                "the recovery box is damaged and was discarded; reading the devices from XenStore"
            );
            record.clear();
            Vec::new()
        })
    }

    pub(crate) fn store<T: Serialize>(&self, devices: impl Iterator<Item = T>) {
        let Some(record) = &self.0 else { return };
        let bytes = postcard::to_allocvec(&devices.collect::<Vec<_>>());
        if !bytes.is_ok_and(|bytes| record.store(&bytes).is_ok()) {
            record.clear();
        }
    }
}
