//! Begins a transaction, wholly or not at all.

use std::collections::BTreeSet;

use inspection::Task;
use volumes::Guard;
use volumes::protocol::Pair;
use xoar_api::{Created, TransactionState};
use xoar_config::transaction::{self, Access, Member};
use xoar_config::{Format, Source};
use xoar_guests::guest::Config;

use crate::error::{Error, Result};
use crate::host::{Found, Host};
use crate::record::{Disk, MAX_OPEN, Record, require_free};
use crate::{inspect, network, steps};

/// The record is not on the disk yet. `cloned` gets the volumes that `base=` has made.
pub fn plan(
    host: &dyn Host,
    config: &Config,
    cloned: &mut Vec<(String, String)>,
) -> Result<Record> {
    let policy = config.transaction.clone().unwrap_or_default();
    let (mut disks, mut shared) = (Vec::<Disk>::new(), None::<Vec<String>>);
    for disk in filled(config) {
        let found = host.resolve(disk).map_err(|it| it.about(format_args!("disk {}", disk.vdev)));
        let Found { volume, backends, is_new } = found?;
        cloned.extend(is_new.then(|| (backends[0].clone(), volume.clone())));
        let shared = shared.get_or_insert_with(|| backends.clone());
        shared.retain(|backend| backends.contains(backend));
        if shared.is_empty() {
            return Err(Error::TwoBackends(disks[0].vdev.clone(), disk.vdev.clone()));
        } else if let Some(same) =
            disks.iter().find(|it| it.volume == volume && (it.writable || disk.writable))
        {
            return Err(Error::InUse { volume, user: format!("its own disk {}", same.vdev) });
        }
        let is_guarded =
            policy.deny.iter().any(|it| it.access == Access::Read && it.covers(&disk.vdev));
        let (vdev, group) = (disk.vdev.clone(), disk.constraint_group.clone());
        disks.push(Disk { vdev, volume, writable: disk.writable, group, is_guarded });
    }
    let backend = match shared {
        Some(mut backends) => backends.remove(0),
        None if config.nvram().is_some() => return Err(Error::UefiWithoutDisk),
        None if network::vif(config).is_some() => host.first_backend()?,
        None => String::new(),
    };
    Ok(Record {
        id: host.random()?.map(|byte| format!("{byte:02x}")).concat(),
        guest: config.name.clone(),
        state: TransactionState::Preparing,
        backend,
        disks,
        has_nvram: config.nvram().is_some(),
        has_network: network::vif(config).is_some(),
        rules: policy.deny,
        ending: policy.end,
        boot: host.boot()?,
        run: None,
        scan: None,
        recording: None,
        reasons: Vec::new(),
    })
}

fn filled(config: &Config) -> impl Iterator<Item = &xoar_config::Disk> {
    config.disks.iter().filter(|disk| disk.format != Format::Empty)
}

/// From then on, no other guest gets the volumes that it may commit to.
pub fn register(host: &dyn Host, record: &Record) -> Result<()> {
    host.change_records(&mut |records| {
        let open = Vec::from_iter(records.iter().filter(|it| !it.state.is_over()));
        if open.iter().any(|it| it.guest == record.guest) {
            return Err(Error::StillOpen(record.guest.clone()));
        } else if open.len() >= MAX_OPEN {
            return Err(Error::TooMany);
        }
        for disk in &record.disks {
            require_free(records, &record.backend, &disk.volume, None)?;
        }
        records.push(record.clone());
        Ok(())
    })
}

pub fn start(host: &dyn Host, record: &Record, config: &Config, paused: bool) -> Result<Created> {
    make_overlays(host, record, config)?;
    let mut warnings = make_guards(host, record)?;
    let recorder = network::vif(config).map(|vif| network::start_recorder(host, record, vif));
    let (recording, vif) = recorder.transpose()?.unzip();
    warnings.extend((vif.is_none() && !config.vifs.is_empty()).then(|| network::LEFT_OUT.into()));
    let check = config.transaction.as_ref().and_then(|policy| policy.check.as_ref());
    // The scanner comes first, so that the guest never runs if that cannot start.
    let scan = check.map(|text| {
        let created = scanner(record, text).and_then(|scanner| host.create(scanner, false));
        created.map_err(|error| error.about("the scanner"))
    });
    let scan = scan.transpose()?.map(|scanner| scanner.serial);
    let guest =
        host.create(Config { vifs: Vec::from_iter(vif), ..on_overlays(record, config) }, paused)?;
    steps::update(host, &record.id, |record| {
        (record.run, record.scan, record.recording) = (Some(guest.serial), scan, recording);
        record.state = TransactionState::Running;
    })?;
    Ok(Created { guest, warnings })
}

fn make_overlays(host: &dyn Host, record: &Record, config: &Config) -> Result<()> {
    let backend = &record.backend;
    for (disk, asked) in record.disks.iter().zip(filled(config)).filter(|(it, _)| it.writable) {
        let in_use = |user| Error::InUse { volume: disk.volume.clone(), user };
        host.user_of(backend, &disk.volume)?.map_or(Ok(()), |user| Err(in_use(user)))?;
        match steps::await_release(host, backend, &disk.volume)? {
            None => return Err(in_use("a service VM".into())),
            Some(volume) if volume.read_only => return Err(Error::Snapshot(volume.name)),
            Some(_) => host.prepare_to_write(backend, &disk.volume, &asked.target)?,
        }
    }
    let snapshots = record.disks.iter().map(|disk| Pair::new(&disk.volume, &record.before(disk)));
    let clones =
        record.written().map(|disk| Pair::new(&record.before(disk), &record.overlay(disk)));
    let mut clones = Vec::from_iter(clones);
    for name in config.nvram().iter().flat_map(|path| volumes::names_for(path)) {
        if host.find(backend, &name)?.is_some() {
            clones.push(Pair::new(&name, &record.nvram()));
            break;
        }
    }
    for (pairs, read_only) in [(snapshots.collect(), true), (clones, false)] {
        if !pairs.is_empty() {
            host.copy(backend, pairs, read_only)?;
        }
    }
    Ok(())
}

/// Has Inspectors find what the `read:` rules name, and returns the warnings.
fn make_guards(host: &dyn Host, record: &Record) -> Result<Vec<String>> {
    let (mut warnings, mut found) = (Vec::new(), BTreeSet::new());
    for disk in record.disks.iter().filter(|disk| disk.is_guarded) {
        let rules = record.rules_for(disk, Access::Read);
        let report = inspect::run(host, record, disk, &rules, Task::Locate)?;
        if let Some(finding) = report.findings.first() {
            return Err(Error::CannotGuard(inspect::explain(disk, &rules, finding)));
        }
        found.extend(report.found.iter().map(|index| rules[usize::from(*index)].to_string()));
        warnings.extend(report.unread.iter().map(|partition| {
            let place = inspect::place(disk, *partition);
            format!("no read: rule protects {place}, which has no ext2, ext3 or ext4 filesystem")
        }));
        let content = Guard::encode(&report.places);
        host.create_volume(&record.backend, &record.guard(disk), content.len() as u64, &content)?;
    }
    let rules = record.rules.iter().filter(|rule| rule.access == Access::Read);
    match rules.map(ToString::to_string).find(|rule| !found.contains(rule)) {
        Some(rule) => Err(Error::NothingToGuard(rule)),
        None => Ok(warnings),
    }
}

fn on_overlays(record: &Record, config: &Config) -> Config {
    let (mut guest, mut overlays) = (config.clone(), Vec::new());
    let asked = guest.disks.iter_mut().filter(|disk| disk.format != Format::Empty);
    for (asked, disk) in asked.zip(&record.disks) {
        (asked.target, asked.base) = (record.overlay(disk), None);
        (asked.backend, asked.options.guarded) = (Some(record.backend.clone()), disk.is_guarded);
        overlays.push((record.overlay(disk), disk.volume.clone()));
    }
    if let Some(path) = config.nvram() {
        guest.nvram = Some(record.nvram());
        overlays.push((record.nvram(), path));
    }
    guest.transaction.iter_mut().flat_map(|policy| &mut policy.check).for_each(String::clear);
    Config { member: Some(Member { id: record.id.clone(), overlays }), ..guest }
}

/// The scanner gets the guest's disks as they were, read-only and behind its own.
fn scanner(record: &Record, text: &str) -> xoar_guests::Result<Config> {
    let mut scanner = transaction::scanner(&Source::new("tx_check", text), &[])?;
    scanner.name = record.scanner();
    let place = |vdev: &str| {
        let number = xoar_config::Disk::number_of(vdev).unwrap_or_default();
        xoar_config::Disk::place(number).ok_or(number >> 4)
    };
    let taken = Vec::from_iter(scanner.disks.iter().map(|disk| place(&disk.vdev)));
    let free =
        ('a'..='z').map(|letter| format!("xvd{letter}")).filter(|it| !taken.contains(&place(it)));
    for (disk, vdev) in record.disks.iter().zip(free) {
        scanner.disks.push(inspect::attach(record, disk, record.before(disk), &vdev, false));
    }
    scanner.runnable()?;
    Ok(Config { member: Some(Member { id: record.id.clone(), overlays: Vec::new() }), ..scanner })
}
