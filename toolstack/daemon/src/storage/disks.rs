//! The disks below the volumes: which there are, their first table, and what BlkBack has repaired.
//! BlkBack is trusted with what it says of them, as text.

use std::collections::BTreeMap;
use std::time::Duration;

use linux_agent::log;
use volumes::protocol::{self, Content, REPAIRED};
use xen_abi::{Class, Info};
use xenstore_client::path::home;
use xoar_api::{Drive, DriveContent, EventKind, InitDisk, VolumeQuery};

use crate::Toolstack;
use crate::error::{Error, Result};
use crate::store::{Store, read_foreign};

const RETRY: Duration = Duration::from_secs(3);

fn describe(backend: &Info, protocol::Drive { identity, content }: protocol::Drive) -> Drive {
    let content = match content {
        Content::Volumes => DriveContent::Volumes,
        Content::Blank => DriveContent::Blank,
        Content::Foreign => DriveContent::Foreign,
        Content::Damaged => DriveContent::Damaged,
        Content::Newer => DriveContent::Newer,
        Content::Unusable => DriveContent::Unusable,
    };
    let protocol::Identity { model, serial, bytes } = identity;
    Drive { backend: backend.name().into(), model, serial, size_bytes: bytes, content }
}

impl Toolstack {
    pub fn drives(&self, query: &VolumeQuery) -> Result<Vec<Drive>> {
        let mut all = Vec::new();
        for backend in self.backends(Class::BlkBack, query.backend.as_deref())? {
            let drives = self.volume_client(&backend)?.drives()?;
            all.extend(drives.into_iter().map(|drive| describe(&backend, drive)));
        }
        Ok(all)
    }

    /// A refusal says which disks there are.
    pub fn init_disk(&self, request: &InitDisk) -> Result<()> {
        let backend = self.first_blkback(request.backend.as_deref())?;
        let mut client = self.change_volumes(&backend)?;
        let error = match client.init(request.erase, request.disk.clone()) {
            Ok(()) => return Ok(()),
            Err(error @ volumes::Error::Timeout(_)) => return Err(error.into()),
            Err(error) => Error::from(error),
        };
        let Ok(drives) = client.drives() else { return Err(error) };
        let drives = drives.into_iter().map(|drive| describe(&backend, drive).to_string());
        Err(error.about(format!("{} has {}", backend.name(), Vec::from_iter(drives).join(" and "))))
    }

    /// Announces each repair of a table, and frees the volumes that were left unfinished.
    pub fn tend_disks(&self) {
        let (mut announced, mut trouble) = (BTreeMap::new(), String::new());
        while let Ok(backends) = self.backends(Class::BlkBack, None) {
            let Err(error) = self.watch_disks(&backends, &mut announced);
            if std::mem::replace(&mut trouble, error.to_string()) != trouble {
                log!("cannot watch the disks: {error}");
            }
            std::thread::sleep(RETRY);
        }
    }

    fn watch_disks(
        &self,
        backends: &[Info],
        announced: &mut BTreeMap<String, String>,
    ) -> Result<std::convert::Infallible> {
        let (mut store, node) =
            (Store::open()?, |it: &Info| format!("{}/{REPAIRED}", home(it.domid)));
        for backend in backends {
            store.watch(&node(backend), backend.name())?;
        }
        loop {
            self.free_unfinished(backends);
            let Some(event) = store.wait_event_for(RETRY)? else { continue };
            if let Some(backend) = backends.iter().find(|backend| backend.name() == event.token)
                && let Some(report) = read_foreign::<String>(&mut store, &node(backend))?
                && announced.insert(event.token, report.clone()).as_ref() != Some(&report)
                && let Some((_, parts)) = report.split_once(':')
            {
                self.announce(EventKind::DiskRepaired, backend.name(), parts);
                // The table may have been unreadable until now.
                super::unfinished::expect_leftovers();
            }
        }
    }
}
