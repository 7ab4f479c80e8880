//! The disks below the volumes: which there are, their first table, and what BlkBack has repaired.
//! BlkBack is trusted with what it says of them, as text.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use linux_agent::log;
use volumes::protocol::{self, CHANGED, Content, REPAIRED};
use xenstore_client::path::home;
use xoar_api::{Drive, DriveContent, EventKind, InitDisk};
use xoar_guests::services::ServiceVm;
use xoar_guests::store::{next_event, read_foreign};

use super::catalog::Catalog;
use super::pools::Pools;
use super::unfinished::Unfinished;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::vm::{Trouble, Vm};

const RETRY: Duration = Duration::from_secs(3);

pub struct Disks {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    unfinished: Arc<Unfinished>,
    pools: Arc<Pools>,
    events: Arc<Events>,
}

impl Disks {
    pub fn new(
        vm: &Arc<Vm>,
        catalog: &Arc<Catalog>,
        unfinished: &Arc<Unfinished>,
        pools: &Arc<Pools>,
        events: &Arc<Events>,
    ) -> Self {
        let (catalog, unfinished) = (catalog.clone(), unfinished.clone());
        Self { vm: vm.clone(), catalog, unfinished, pools: pools.clone(), events: events.clone() }
    }

    pub fn list(&self, backend: Option<&str>) -> Result<Vec<Drive>> {
        let mut all = Vec::new();
        for backend in self.catalog.backends(backend)? {
            let drives = self.catalog.ask(backend.domain.id)?.drives()?;
            all.extend(drives.into_iter().map(|drive| describe(backend, drive)));
        }
        Ok(all)
    }

    /// A refusal says which disks there are.
    pub fn init(&self, request: &InitDisk) -> Result<()> {
        let backend = self.catalog.first_backend(request.backend.as_deref())?;
        let mut client = self.catalog.change(backend.domain.id)?;
        let error = match client.init(request.erase, request.disk.clone()) {
            Ok(()) => return Ok(()),
            Err(error @ volumes::Error::Timeout(_)) => return Err(error.into()),
            Err(error) => Error::from(error),
        };
        let Ok(drives) = client.drives() else { return Err(error) };
        let drives = Vec::from_iter(drives.into_iter().map(|it| describe(backend, it).to_string()));
        Err(error.about(format_args!("{} has {}", backend.name, drives.join(" and "))))
    }

    /// Announces each repair and each warning of a pool, and frees the volumes that were left unfinished.
    pub fn tend(&self) {
        let Ok(backends) = self.catalog.backends(None) else { return };
        let (mut announced, mut trouble) = (BTreeMap::new(), Trouble::default());
        loop {
            let Err(error) = self.watch(&backends, &mut announced);
            trouble.report(format!("cannot watch the disks: {error}"));
            std::thread::sleep(RETRY);
        }
    }

    fn watch(
        &self,
        backends: &[&ServiceVm],
        announced: &mut BTreeMap<String, String>,
    ) -> Result<Infallible> {
        let mut store = self.vm.store().connect()?;
        let node = |backend: &ServiceVm, name| format!("{}/{name}", home(backend.domain.id));
        for backend in backends {
            store.watch(&node(backend, REPAIRED), &backend.name)?;
            store.watch(&node(backend, CHANGED), &backend.name)?;
        }
        let mut seen = BTreeMap::new();
        loop {
            self.unfinished.free_leftovers(backends);
            let Some(event) = next_event(&mut store, RETRY)? else { continue };
            let Some(backend) = backends.iter().find(|it| it.name == event.token) else { continue };
            if event.path.ends_with(CHANGED) {
                let change = read_foreign::<String>(&mut store, &node(backend, CHANGED))?;
                if change.as_ref() != seen.get(&event.token) {
                    match self.pools.review(backend) {
                        Ok(()) => seen.extend(change.map(|change| (event.token, change))),
                        // BlkBack writes the node again after its next rollback.
                        Err(error) => log!("{error}"),
                    }
                }
            } else if let Some(report) =
                read_foreign::<String>(&mut store, &node(backend, REPAIRED))?
                && announced.insert(event.token, report.clone()).as_ref() != Some(&report)
                && let Some((_, parts)) = report.split_once(':')
            {
                self.events.announce(EventKind::DiskRepaired, &backend.name, parts);
                // The table may have been unreadable until this repair.
                self.unfinished.expect_leftovers();
            }
        }
    }
}

fn describe(backend: &ServiceVm, protocol::Drive { identity, content }: protocol::Drive) -> Drive {
    let content = match content {
        Content::Volumes => DriveContent::Volumes,
        Content::Blank => DriveContent::Blank,
        Content::Foreign => DriveContent::Foreign,
        Content::Damaged => DriveContent::Damaged,
        Content::Newer => DriveContent::Newer,
        Content::Unusable => DriveContent::Unusable,
    };
    let protocol::Identity { model, serial, bytes } = identity;
    Drive { backend: backend.name.clone(), model, serial, size_bytes: bytes, content }
}
