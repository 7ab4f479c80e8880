//! Keeps booted, paused copies of stored guests ready to be taken.
//!
//! Each spare boots by itself, on clones of its pattern's disks and with no rule in its manifests.
//! So it shares no memory, no random numbers and no address with another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xen_abi::sys;
use xoar_api::{ExitReason, SparePool, word};
use xoar_config::SPARE_PREFIX;

use crate::context::Context;
use crate::device::{SCRATCH_PREFIX, VOLUME_DIGITS, made_up_name};
use crate::domain::is_paused;
use crate::error::Result;
use crate::guest::Config;
use crate::launch::Launch;
use crate::lifecycle::{Record, Spare, SpareStage, backoff};
use crate::manager::Guests;
use crate::spare_version::{Version, config_hash};
use crate::steps;
use crate::sync::{Monitor, NameGuard};

/// So many spares of one pattern boot at a time.
const MAX_BOOTING: usize = 2;
/// A missing spare is replaced this much later, so that its boot does not slow the one just taken.
const REFILL_DELAY: Duration = Duration::from_secs(2);
/// A guest is idle if it sleeps, and has used less than a tenth of a CPU for this long.
const IDLE_TIME: Duration = Duration::from_secs(2);
const LONGEST_BOOT: Duration = Duration::from_secs(600);

/// Holds only what may be forgotten at a restart of the Toolstack.
#[derive(Default)]
pub struct Keeper {
    /// The key is the pattern's name.
    pools: Monitor<BTreeMap<String, Upkeep>>,
}

#[derive(Clone, Default)]
struct Upkeep {
    /// The pattern, with its hash.
    config: Option<(Arc<Config>, String)>,
    version: Version,
    /// For the serial number of each spare that boots, a recent uptime and its CPU time then.
    booting: BTreeMap<u64, (u64, u64)>,
    refill_at: Option<Instant>,
    /// How many spares in a row have failed, and why the last one has.
    failures: u32,
    error: Option<String>,
}

/// A spare's stage, serial number and name.
type Found = (SpareStage, u64, String);

/// Returns the spares of that version of a pattern, with the one to take next first.
pub fn of(cx: &Context, pattern: &str, version: &Version) -> Vec<Found> {
    let table = cx.registry.table();
    let mut found = Vec::from_iter(table.spares().filter_map(|record| {
        let spare = record.run.spare.as_ref().filter(|_| record.run.phase.runs())?;
        (spare.pattern == pattern && spare.version == version.text)
            .then(|| (spare.stage, record.run.domain.serial, record.name().to_owned()))
    }));
    found.sort();
    found
}

/// Starts a spare, and returns it with the lock on its name.
pub fn launch<'a>(
    guests: &'a Guests,
    pattern: &Config,
    version: &Version,
) -> Result<(NameGuard<'a>, Record)> {
    let (cx, mut config) = (&guests.0, pattern.clone());
    let scratch = || made_up_name(SCRATCH_PREFIX, VOLUME_DIGITS);
    config.name = made_up_name(&format!("{SPARE_PREFIX}{}+", pattern.name), 8)?;
    (config.uuid, config.spares) = Default::default();
    config.nvram = config.nvram().map(|_| scratch()).transpose()?;
    for disk in config.disks.iter_mut().filter(|disk| disk.writable || disk.base.is_some()) {
        let target = std::mem::replace(&mut disk.target, scratch()?);
        disk.base.get_or_insert(target);
    }
    let mut gated_vif = None;
    for (devid, vif) in (0..).zip(&mut config.vifs) {
        let rules = vif.manifest.as_mut().map(|manifest| std::mem::take(&mut manifest.rules));
        gated_vif = gated_vif.or(rules.is_some_and(|it| it.has_names()).then_some(devid));
        vif.mac = None;
    }
    let (name, stage) = (config.name.clone(), SpareStage::Booting);
    let spare =
        Spare { pattern: pattern.name.clone(), version: version.text.clone(), gated_vif, stage };
    let lock = cx.locks.lock(&[&name]);
    guests.require_unused(&name)?;
    let record = Launch::spare(cx, config, spare).inspect_err(|_| guests.tidy(&name))?;
    Ok((lock, record))
}

impl Guests {
    /// Destroys the spares for which `is_meant` is true. The monitor finishes what this cannot.
    pub(crate) fn discard_spares(&self, is_meant: impl Fn(&Record) -> bool) {
        let table = self.0.registry.table();
        let meant =
            Vec::from_iter(table.spares().filter(|it| is_meant(it)).map(|it| it.name().to_owned()));
        drop(table);
        for name in meant {
            // One that has been taken meanwhile has another name.
            let _ = self.with_record(&name, &[], |record| steps::destroy(&self.0, record));
        }
    }

    /// Destroys the spares of a stored guest, so that new ones are booted.
    pub fn renew_spares(&self, pattern: &str) {
        self.discard_spares(|it| it.run.spare.as_ref().is_some_and(|it| it.pattern == pattern));
    }
}

impl Keeper {
    /// Takes the steps that are due for these patterns, and destroys every other spare. It is to be
    /// called about once a second.
    pub fn tend(&self, guests: &Guests, patterns: &[Config]) {
        let (mut old, mut new, mut kept) = (self.pools.lock().clone(), Vec::new(), Vec::new());
        for pattern in patterns {
            let mut upkeep = old.remove(&pattern.name).unwrap_or_default();
            let is_known = upkeep.follow(&guests.0, pattern);
            let mut spares = of(&guests.0, &pattern.name, &upkeep.version);
            spares.truncate(pattern.spares.count as usize);
            kept.extend(spares.iter().map(|it| it.1));
            new.push((pattern, upkeep, is_known.map(|()| spares)));
        }
        // `take` holds the lock on a spare that it has started for itself.
        let is_free = |record: &Record| guests.0.locks.try_lock(record.name()).is_some();
        guests.discard_spares(|it| !kept.contains(&it.run.domain.serial) && is_free(it));
        let tended = new.into_iter().map(|(pattern, mut upkeep, spares)| {
            let outcome = spares.and_then(|spares| {
                upkeep.watch(guests, pattern, &spares)?;
                upkeep.refill(guests, pattern, &spares)
            });
            if let Err(error) = outcome {
                upkeep.fail(&guests.0, pattern, error.to_string());
            }
            (pattern.name.clone(), upkeep)
        });
        let tended = tended.collect();
        *self.pools.lock() = tended;
    }

    pub fn describe(&self, guests: &Guests, pattern: &Config) -> SparePool {
        let name = pattern.name.clone();
        let (spares, error) = match Version::of(&guests.0, pattern) {
            Err(error) => (Vec::new(), Some(error.to_string())),
            Ok(Version { writer: Some((guest, volume)), .. }) => {
                (Vec::new(), Some(format!("none is kept while {guest} can write to `{volume}`")))
            }
            Ok(version) => {
                let upkeep = self.pools.lock().get(&name).cloned();
                let error = upkeep.filter(|it| it.version == version).and_then(|it| it.error);
                (of(&guests.0, &name, &version), error)
            }
        };
        let count = |stage| spares.iter().filter(|it| it.0 == stage).count() as u32;
        let (ready, booting) = (count(SpareStage::Ready), count(SpareStage::Booting));
        SparePool { name, wanted: pattern.spares.count, ready, booting, error }
    }
}

impl Upkeep {
    /// Starts afresh if the pattern or one of its volumes has changed. If the volumes cannot be
    /// looked up, the spares of the last version stay.
    fn follow(&mut self, cx: &Context, pattern: &Config) -> Result<()> {
        let known = self.config.take().filter(|(config, _)| **config == *pattern);
        let config = known.unwrap_or_else(|| (Arc::new(pattern.clone()), config_hash(pattern)));
        let version = Version::with_hash(cx, pattern, &self.config.insert(config).1)?;
        if version != self.version {
            *self = Self { config: self.config.take(), version, ..Self::default() };
        }
        Ok(())
    }

    fn fail(&mut self, cx: &Context, pattern: &Config, why: String) {
        if self.error.as_ref() != Some(&why) {
            cx.host.observer.log(format_args!("a spare of {}: {why}", pattern.name));
        }
        self.failures = self.failures.saturating_add(1);
        self.refill_at = Some(cx.host.clock.now() + REFILL_DELAY + backoff(self.failures));
        self.error = Some(why);
    }

    /// Pauses the spares that have booted, and notes those that have ended instead.
    fn watch(&mut self, guests: &Guests, pattern: &Config, spares: &[Found]) -> Result<()> {
        let (cx, mut before) = (&guests.0, std::mem::take(&mut self.booting));
        for (_, serial, name) in spares.iter().filter(|it| it.0 == SpareStage::Booting) {
            self.booting.insert(*serial, before.remove(serial).unwrap_or_default());
            let Some(_lock) = cx.locks.try_lock(name) else { continue };
            let record = cx.registry.table().find(name).cloned();
            record.map_or(Ok(()), |record| self.pause_if_booted(cx, pattern, record))?;
        }
        for (serial, sample) in before {
            let table = cx.registry.table();
            let (exit, record) = (table.exits.get(serial).cloned(), table.get(serial));
            if record.is_some_and(|it| it.run.spare.is_some() && !it.run.phase.runs()) {
                self.booting.insert(serial, sample);
            }
            drop(table);
            let has_failed = |it: &xoar_api::Exit| {
                it.reason != ExitReason::Destroyed && it.name.starts_with(SPARE_PREFIX)
            };
            if let Some(exit) = exit.filter(has_failed) {
                let (name, why) = (exit.name, exit.boot_error.unwrap_or(word(exit.reason)));
                self.fail(
                    cx,
                    pattern,
                    format!("it ended as it booted ({why}); see `xoar logs {name}`"),
                );
            }
        }
        Ok(())
    }

    fn pause_if_booted(
        &mut self,
        cx: &Context,
        pattern: &Config,
        mut record: Record,
    ) -> Result<()> {
        let Some(info) = cx.live_domain(&record)? else { return Ok(()) };
        let now = cx.host.xen.host()?.uptime_ns;
        let is_overdue = Duration::from_nanos(now - record.run.started_ns) > LONGEST_BOOT;
        let (since, cpu_ns) = self.booting.entry(info.serial).or_default();
        let has_booted = match &pattern.spares.ready {
            Some(text) => {
                let output =
                    cx.host.console.history(record.serial_port().unwrap_or(record.run.domain))?;
                output.windows(text.len()).any(|it| it == text.as_bytes())
            }
            None if Duration::from_nanos(now - *since) < IDLE_TIME => false,
            None => {
                let is_quiet = *since > 0 && info.cpu_ns - *cpu_ns < (now - *since) / 10;
                (*since, *cpu_ns) = (now, info.cpu_ns);
                is_overdue || (is_quiet && info.is(sys::XOAR_STATE_blocked))
            }
        };
        if !has_booted && is_overdue {
            let minutes = LONGEST_BOOT.as_secs() / 60;
            self.fail(
                cx,
                pattern,
                format!("it has not printed `spare_ready` in {minutes} minutes"),
            );
            return steps::destroy(cx, record);
        } else if !has_booted && !is_paused(&info) {
            return Ok(());
        }
        if !is_paused(&info) {
            cx.host.xen.pause(info.domid)?;
        }
        record.run.spare.iter_mut().for_each(|spare| spare.stage = SpareStage::Ready);
        (self.failures, self.error) = (0, None);
        cx.registry.save(&record)
    }

    fn refill(&mut self, guests: &Guests, pattern: &Config, spares: &[Found]) -> Result<()> {
        let (cx, is_full) = (&guests.0, spares.len() >= pattern.spares.count as usize);
        let now = cx.host.clock.now();
        if is_full || self.version.writer.is_some() || cx.require_open().is_err() {
            self.refill_at = None;
        } else if now >= *self.refill_at.get_or_insert(now + REFILL_DELAY)
            && spares.iter().filter(|it| it.0 == SpareStage::Booting).count() < MAX_BOOTING
        {
            let (_, record) = launch(guests, pattern, &self.version)?;
            self.booting.insert(record.run.domain.serial, Default::default());
        }
        Ok(())
    }
}
