//! What a spare was made from: its pattern's config, and the content of the volumes that it names.
//! A spare of another version is never handed out.

use std::hash::{DefaultHasher, Hash, Hasher};

use ring::digest::{SHA256, digest};

use crate::context::Context;
use crate::error::Result;
use crate::guest::Config;
use crate::records;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Version {
    pub text: String,
    /// A guest that can write to one of the volumes, and that volume. No spare stays current then.
    pub writer: Option<(String, String)>,
}

pub fn config_hash(pattern: &Config) -> String {
    let mut pattern = pattern.clone();
    pattern.spares.count = 0;
    hex::encode(&digest(&SHA256, &records::json(&pattern)).as_ref()[..8])
}

impl Version {
    pub fn of(cx: &Context, pattern: &Config) -> Result<Self> {
        Self::with_hash(cx, pattern, &config_hash(pattern))
    }

    pub fn with_hash(cx: &Context, pattern: &Config, config_hash: &str) -> Result<Self> {
        let disks = pattern.disks.iter().filter(|disk| !disk.target.is_empty());
        let disks = disks.map(|it| (it.base.as_ref().unwrap_or(&it.target), it.backend.as_deref()));
        let files = pattern.kernel.iter().chain(&pattern.ramdisk).map(|path| (path, None));
        let (mut hasher, mut writer) = (DefaultHasher::new(), None);
        for (path, backend) in disks.chain(files) {
            for edition in cx.host.volumes.editions(path, backend)? {
                let table = cx.registry.table();
                let mut users = table.reservations.users(edition.backend, &edition.volume);
                let found = users.find(|(_, writes)| *writes);
                writer = writer.or(found.map(|(guest, _)| (guest.into(), edition.volume.clone())));
                edition.hash(&mut hasher);
            }
        }
        writer.hash(&mut hasher);
        Ok(Self { text: format!("{config_hash}-{:x}", hasher.finish()), writer })
    }
}
