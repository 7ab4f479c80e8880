//! The room in the BlkBacks' pools, and the events that warn of its end. BlkBack is trusted with
//! the figures.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use volumes::protocol::Space;
use xen_abi::sys;
use xoar_api::{EventKind, Pool};
use xoar_guests::services::ServiceVm;
use xoar_guests::sync::Monitor;

use super::catalog::Catalog;
use super::waiting::Waiting;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::vm::Vm;

/// A warning goes out as a share's use reaches each of these, in percent.
const WARNINGS: [u64; 3] = [80, 90, 95];
/// A warning is repeated only after the use has fallen this far below it.
const SLACK: u64 = 5;
const FULL: u64 = 100;
/// A scrape waits this long for each BlkBack. Prometheus waits 10 s for the scrape.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Pools {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    waiting: Arc<Waiting>,
    events: Arc<Events>,
    /// For each BlkBack, this has the level that was last announced, or 0.
    levels: Monitor<BTreeMap<String, u64>>,
}

impl Pools {
    pub fn new(
        vm: &Arc<Vm>,
        catalog: &Arc<Catalog>,
        waiting: &Arc<Waiting>,
        events: &Arc<Events>,
    ) -> Self {
        let (vm, catalog, waiting) = (vm.clone(), catalog.clone(), waiting.clone());
        Self { vm, catalog, waiting, events: events.clone(), levels: Monitor::default() }
    }

    /// Leaves out each BlkBack that is held, hangs or fails, so that a scrape shows the rest.
    pub fn reachable(&self) -> Vec<Pool> {
        let is_awake = |backend: &&ServiceVm| {
            let info = self.vm.xen().info(backend.domain.id);
            info.is_ok_and(|info| !info.is(sys::XOAR_STATE_held))
                && self.vm.is_store_held().is_ok_and(|is_held| !is_held)
        };
        let backends = self.catalog.backends(None).unwrap_or_default().into_iter().filter(is_awake);
        let ask = |backend: &ServiceVm| {
            let client = self.catalog.ask(backend.domain.id).ok()?;
            describe(backend, client.impatient(SCRAPE_PATIENCE)).ok()
        };
        backends.filter_map(ask).filter(|it| it.size_bytes > 0).collect()
    }

    /// A BlkBack that has no pool yet is listed with no room.
    pub fn list(&self, backend: Option<&str>) -> Result<Vec<Pool>> {
        self.catalog.backends(backend)?.into_iter().map(|backend| self.get(backend)).collect()
    }

    fn get(&self, backend: &ServiceVm) -> Result<Pool> {
        describe(backend, self.catalog.ask(backend.domain.id)?)
    }

    /// Is called when a BlkBack says that its room has changed.
    pub fn review(&self, backend: &ServiceVm) -> Result<()> {
        let pool = self.get(backend)?;
        let kind = next_event(self.levels.lock().entry(backend.name.clone()).or_default(), &pool);
        if let Some(kind) = kind {
            let (percent, mib) = (pool.percent_used(), pool.available_bytes >> 20);
            self.events.announce(
                kind,
                &backend.name,
                format_args!("{percent}% used, {mib} MiB left"),
            );
        }
        let reviewed = self.waiting.review(pool.paused_disks > 0, pool.freeing_bytes > 0);
        self.events.ring();
        reviewed
    }
}

fn describe(backend: &ServiceVm, mut client: volumes::Client) -> Result<Pool> {
    let Space { size, free, share, used, available, freeing, volumes, paused } =
        match client.space() {
            Err(volumes::Error::Blank | volumes::Error::Foreign) => Space::default(),
            other => other.map_err(|error| Error::from(error).about(&backend.name))?,
        };
    Ok(Pool {
        backend: backend.name.clone(),
        size_bytes: size,
        free_bytes: free,
        quota_bytes: share,
        used_bytes: used,
        available_bytes: available,
        freeing_bytes: freeing,
        volumes,
        paused_disks: paused,
    })
}

fn next_event(level: &mut u64, pool: &Pool) -> Option<EventKind> {
    let reached = |percent| WARNINGS.into_iter().rfind(|warning| percent >= *warning).unwrap_or(0);
    let (before, percent) = (*level, pool.percent_used());
    let is_full = pool.paused_disks > 0 || percent == FULL;
    *level = match is_full {
        true => FULL,
        false => reached(percent).max(before.min(reached(percent + SLACK))),
    };
    match *level {
        same if same == before => None,
        FULL => Some(EventKind::PoolFull),
        higher if higher > before => Some(EventKind::PoolFilling),
        lower if lower == 0 || before == FULL => Some(EventKind::PoolHasRoom),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_warning_comes_once_on_the_way_up_and_a_wavering_use_repeats_none() {
        let mut level = 0;
        let uses = [10, 79, 80, 78, 81, 96, 100, 99, 89, 84, 91, 70, 60];
        let events = uses.into_iter().filter_map(|used| {
            let pool = Pool { used_bytes: used, available_bytes: 100 - used, ..Pool::default() };
            next_event(&mut level, &pool).map(|kind| format!("{used} {}", xoar_api::word(kind)))
        });
        let expected = "80 pool_filling, 96 pool_filling, 100 pool_full, 99 pool_has_room, \
                        91 pool_filling, 70 pool_has_room";
        assert_eq!(Vec::from_iter(events).join(", "), expected);
    }
}
