//! Collects what the NetBacks and the Gates have allowed and refused. It is kept in memory, and a
//! guest chooses most of it, so it is bounded for each run and for all together.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use manifest::node::{REPORT_INTERVAL, TRAFFIC};
use manifest::{Direction, Party, Sighting};
use xen_abi::Class;
use xenstore_client::path::home;
use xoar_api::Traffic;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::lifecycle::Record;
use crate::manager::Guests;
use crate::manifests::enforcers;
use crate::services::ServiceVm;
use crate::store::next_event;

/// The lines of one run, and of all.
const MAX_LINES: usize = 500;
const MAX_ALL_LINES: usize = 8000;
/// The runs that have ended, and whose lines are kept.
const MAX_ENDED: usize = 24;
/// How long a reader of the log waits for the latest reports.
const READERS_PATIENCE: Duration = Duration::from_secs(3);

struct Line {
    first_ns: u64,
    last_ns: u64,
    count: u64,
}

/// By the serial number of the run, and then by the vif.
#[derive(Default)]
pub struct Logs(BTreeMap<u64, BTreeMap<(u32, Sighting), Line>>);

impl Logs {
    fn add(&mut self, serial: u64, vif: u32, (sighting, count): (Sighting, u64), now_ns: u64) {
        let (lines, new) =
            (self.0.entry(serial).or_default(), Line { first_ns: now_ns, last_ns: 0, count: 0 });
        let line = lines.entry((vif, sighting)).or_insert(new);
        (line.last_ns, line.count) = (now_ns, line.count.saturating_add(count));
    }

    /// The longest log loses a line first, and of the side that has more, the one that is stalest.
    fn trim(&mut self, is_current: impl Fn(u64) -> bool) {
        let ended = Vec::from_iter(self.0.keys().copied().filter(|serial| !is_current(*serial)));
        ended.iter().rev().skip(MAX_ENDED).for_each(|serial| _ = self.0.remove(serial));
        let mut all: usize = self.0.values().map(BTreeMap::len).sum();
        while let Some(lines) = self.0.values_mut().max_by_key(|lines| lines.len())
            && (all > MAX_ALL_LINES || lines.len() > MAX_LINES)
        {
            let incoming = lines.keys().filter(|(_, it)| it.direction == Direction::In).count();
            let side = if 2 * incoming > lines.len() { Direction::In } else { Direction::Out };
            let of_side = lines.iter().filter(|((_, it), _)| it.direction == side);
            let Some((key, _)) = of_side.min_by_key(|(_, line)| line.last_ns) else { return };
            lines.remove(&key.clone());
            all -= 1;
        }
    }

    fn of(&self, serial: u64) -> Vec<Traffic> {
        let lines = self.0.get(&serial).into_iter().flatten();
        let mut all = Vec::from_iter(lines.map(|((vif, it), line)| Traffic {
            first_ns: line.first_ns,
            last_ns: line.last_ns,
            vif: *vif,
            verdict: it.verdict.name().into(),
            direction: it.direction.name().into(),
            protocol: it.carrier.to_string(),
            peer: (it.peer != Party::Unknown).then(|| it.peer.to_string()),
            port: (it.port != 0).then_some(it.port),
            count: line.count,
        }));
        all.sort_by_key(|line| line.first_ns);
        all
    }
}

/// Moves a run's reports to its log. Returns the first refusal of something that the guest sent.
fn collect(cx: &Context, record: &Record) -> Result<Option<Sighting>> {
    let (store, mut breach) = (&mut cx.store.connect()?, None);
    // It is held throughout, so that no reader misses what another thread has taken.
    let mut logs = cx.traffic.lock();
    for (vif, enforcer) in enforcers(cx, record) {
        let (sightings, now_ns) =
            (enforcer.take_sightings(store)?, cx.host.xen.host()?.wallclock_ns);
        breach =
            breach.or_else(|| sightings.iter().map(|it| &it.0).find(|it| it.is_breach()).cloned());
        sightings
            .into_iter()
            .for_each(|it| logs.add(record.run.domain.serial, vif.devid, it, now_ns));
    }
    let table = cx.registry.table();
    logs.trim(|serial| table.get(serial).is_some());
    Ok(breach)
}

/// Brings a run's log up to date, and says how often the guest has been refused something that it
/// sent. NetBack's part of that number outlasts its rollbacks and the Toolstack's restart. Call it
/// before the guest's domain is destroyed. It needs no lock on the guest's name.
pub fn refusals(cx: &Context, record: &Record, patience: Duration) -> Result<u64> {
    let enforcers = enforcers(cx, record);
    if enforcers.is_empty() {
        return Ok(0);
    }
    collect(cx, record)?;
    let asked = Vec::from_iter(enforcers.iter().map(|(_, enforcer)| enforcer.ask(cx, patience)));
    collect(cx, record)?;
    asked.into_iter().try_fold(0, |sum: u64, count| Ok(sum.saturating_add(count?)))
}

/// Brings a run's log up to date, as far as that can be done soon.
pub fn catch_up(cx: &Context, record: &Record) -> Result<()> {
    match refusals(cx, record, READERS_PATIENCE) {
        Ok(_) | Err(Error::RulesUnanswered(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

impl Guests {
    /// Lists what the manifests of a guest's newest run have judged, also if that has ended lately.
    pub fn network_log(&self, guest: &str) -> Result<Vec<Traffic>> {
        let (cx, serial) = (&self.0, self.latest_run(guest)?);
        let record = cx.registry.table().get(serial).cloned();
        if let Some(record) = record {
            if record.guest.devices.iter().all(|device| device.manifest().is_none()) {
                return Err(Error::NoManifest(record.name().into()));
            }
            cx.host.xen.find(record.run.domain)?.map_or(Ok(()), |_| catch_up(cx, &record))?;
        }
        Ok(cx.traffic.lock().of(serial))
    }

    /// Returns the first line in a run's log that refuses something that the guest has sent.
    pub fn first_breach(&self, serial: u64) -> Option<Sighting> {
        let logs = self.0.traffic.lock();
        let breaches = logs.0.get(&serial)?.iter().filter(|((_, it), _)| it.is_breach());
        breaches.min_by_key(|(_, line)| line.first_ns).map(|((_, it), _)| it.clone())
    }

    /// Collects the reports as they come, until XenStore fails. `on_breach` is told the name of a
    /// guest that has been refused something that it sent. It must not block.
    pub fn follow_traffic(&self, on_breach: impl Fn(&str, &Sighting)) -> Result<Infallible> {
        let (cx, store) = (&self.0, &mut self.0.store.connect()?);
        let is_netback = |vm: &&ServiceVm| vm.class == Class::NetBack && vm.is_delegated;
        for netback in cx.services.all().iter().filter(is_netback) {
            store.watch(&format!("{}/backend/vif", home(netback.domain.id)), TRAFFIC)?;
        }
        loop {
            let (mut due, mut patience) = (BTreeSet::new(), Duration::MAX);
            while let Some(event) = next_event(store, patience)? {
                due.extend(reporters(cx, &event.path));
                patience = if due.is_empty() { patience } else { Duration::ZERO };
            }
            for name in due {
                let Ok(record) = cx.registry.find(&name) else { continue };
                match collect(cx, &record) {
                    Ok(breach) => breach.iter().for_each(|it| on_breach(&name, it)),
                    // Its domain may have gone meanwhile.
                    Err(Error::Store(error)) if error.errno().is_some() => {}
                    Err(error) => return Err(error),
                }
            }
            cx.host.clock.sleep(REPORT_INTERVAL);
        }
    }
}

/// The guests that may have a report, after a change at `path`.
fn reporters(cx: &Context, path: &str) -> Vec<String> {
    let below = path.split_once("/backend/vif").unwrap_or_default().1;
    match Vec::from_iter(below.split('/'))[..] {
        [_, domid, _, _, TRAFFIC] => {
            domid.parse().ok().and_then(|id| cx.changes.lock().guest_of(id)).into_iter().collect()
        }
        // The watch is new, or XenStore has had to merge its events.
        [_] => {
            let table = cx.registry.table();
            let is_confined =
                |it: &&Record| it.guest.devices.iter().any(|it| it.manifest().is_some());
            table.newest().filter(is_confined).map(|record| record.name().into()).collect()
        }
        _ => Vec::new(),
    }
}
