//! Hands a spare out, with its name, its rules and its disks. All that can be refused is refused
//! while it is still a spare. After that it is either the caller's or destroyed.

use xenstore_client::path::home;
use xoar_api::{Attach, ChangeRules, Created, EventKind, Take};
use xoar_config::{Disk, Refusal, SPARE_PREFIX};

use crate::context::Context;
use crate::device::{Bus, Kind, Slot, free_vdev, made_up_name};
use crate::domain::is_paused;
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::host::PATIENCE;
use crate::lifecycle::{Phase, Record, SpareStage};
use crate::manager::Guests;
use crate::provision::Provision;
use crate::resolve::Wanted;
use crate::spare_version::Version;
use crate::sync::NameGuard;
use crate::{gate, handover, hotplug, link, manifests, spares, steps, view};

impl Guests {
    /// `pattern` is the config of a stored guest.
    pub fn take(&self, pattern: &Config, request: &Take) -> Result<Created> {
        let cx = &self.0;
        cx.require_open()?;
        pattern.check_as_pattern().map_err(Error::BadArgument)?;
        let made_up = || made_up_name(&format!("{}-", pattern.name), 6);
        let name = request.name.clone().map_or_else(made_up, Ok)?;
        Config { name: name.clone(), ..pattern.clone() }.runnable()?;
        if name.starts_with(SPARE_PREFIX) {
            let message = format!("only a spare's name starts with `{SPARE_PREFIX}`");
            return Err(Error::BadArgument(Refusal::new(message, "choose another")));
        }
        let _lock = cx.locks.lock(&[&name]);
        self.require_unused(&name)?;
        // What is attached to a guest is also added to the stored guest of its name.
        if cx.host.stored.contains(&name)? {
            return Err(Error::NameTaken(name));
        }

        let (_spares_lock, spare) = self.choose_spare(pattern)?;
        let (mut record, mut provision) = (spare.clone(), Provision::new(cx));
        record.guest.config.name = name.clone();
        let prepared = prepare(cx, &mut record, pattern, request, &mut provision);
        let handed = prepared.and_then(|disks| hand_out(cx, &mut record, &disks, request.paused));
        if let Err(error) = handed {
            let _ = steps::settle(cx, spare.run.domain.serial, PATIENCE);
            provision.undo(&name);
            [&name, spare.name()].iter().for_each(|name| self.tidy(name));
            return Err(error);
        }
        cx.host.observer.event(EventKind::GuestRenamed, &name, spare.name());
        let is_cold = spare.spare_stage() != Some(SpareStage::Ready);
        let warnings = is_cold.then(|| "no spare was ready, so this guest is still booting".into());
        let guest = view::guest(cx, &cx.require_live(&record)?);
        Ok(Created { guest, warnings: warnings.into_iter().collect() })
    }

    /// Takes the lock on the spare that has come furthest, or on a new one.
    fn choose_spare(&self, pattern: &Config) -> Result<(NameGuard<'_>, Record)> {
        let cx = &self.0;
        let version = Version::of(cx, pattern)?;
        for (_, _, name) in spares::of(cx, &pattern.name, &version) {
            // Whoever takes it first gives it another name.
            let lock = cx.locks.lock(&[&name]);
            let record = cx.registry.table().find(&name).cloned();
            if let Some(record) = record.filter(|record| record.run.phase == Phase::Running)
                && cx.live_domain(&record)?.is_some()
            {
                return Ok((lock, record));
            }
        }
        spares::launch(self, pattern, &version)
    }
}

/// Puts the rules into the record, and reserves the disks. Nothing is saved.
fn prepare(
    cx: &Context,
    record: &mut Record,
    pattern: &Config,
    request: &Take,
    provision: &mut Provision,
) -> Result<Vec<(Wanted, String)>> {
    let vifs = record.guest.devices.iter_mut().filter(|device| device.bus() == Bus::Vif);
    for (device, vif) in vifs.zip(&pattern.vifs) {
        if let Kind::Vif { manifest, .. } = &mut device.kind {
            record.run.has_new_rules |= *manifest != vif.manifest;
            manifest.clone_from(&vif.manifest);
        }
    }
    if !request.allow.is_empty() {
        let (allow, manifest) = (request.allow.clone(), request.manifest.clone());
        manifests::amend(record, &ChangeRules { allow, manifest, ..ChangeRules::default() })?;
    }

    let mut disks = Vec::<(Wanted, String)>::new();
    for text in &request.disks {
        let is_free = |slot| {
            record.device(slot).is_none()
                && record.guest.cd_drive(slot).is_none()
                && disks.iter().all(|(it, _)| it.device.slot() != slot)
        };
        let spec = if text.contains([',', '=']) {
            text.clone()
        } else {
            let devices = record.guest.devices.iter().chain(disks.iter().map(|it| &it.0.device));
            let numbers = devices.filter(|it| it.bus() == Bus::Vbd).map(|it| it.devid);
            let drives = record.guest.config.disks.iter().filter_map(|it| it.number().ok());
            let vdevs = ('a'..='y').map(|letter| format!("xvd{letter}"));
            let vdev = free_vdev(vdevs, &Vec::from_iter(numbers.chain(drives)));
            format!("vdev={},access=rw,target={text}", vdev.ok_or(Error::TooManyDevices)?)
        };
        let disk: Disk = spec.parse().map_err(Error::BadArgument)?;
        disk.runnable()?;
        if !is_free(Slot(Bus::Vbd, disk.number()?)) {
            let (guest, device) = (record.name().into(), format!("disk {}", disk.vdev));
            return Err(Error::DeviceExists { guest, device });
        }
        let wanted = provision.disk(&disk)?;
        link::place(cx, record.name(), &wanted)?;
        disks.push((wanted, spec));
    }
    let volumes = disks.iter().filter_map(|(wanted, _)| wanted.device.volume());
    handover::require_here(cx, record.name(), volumes).map(|()| disks)
}

fn hand_out(
    cx: &Context,
    record: &mut Record,
    disks: &[(Wanted, String)],
    paused: bool,
) -> Result<()> {
    record.run.spare.iter_mut().for_each(|spare| spare.stage = SpareStage::Taking);
    cx.registry.save(record)?;
    let seen = cx.observe(record)?;
    steps::rename_domains(cx, record, &seen)?;
    manifests::enforce(cx, record)?;
    gate::tend(cx, record, PATIENCE)?;
    for (wanted, spec) in disks {
        let request = Attach { spec: spec.clone(), timeout_ms: None, no_wait: true };
        hotplug::attach(cx, record, wanted, &request)?;
    }
    let id = record.run.domain.id;
    cx.store.connect()?.write(&format!("{}/name", home(id)), record.name())?;
    match (seen.guest.as_ref().is_some_and(is_paused), paused) {
        (true, false) => cx.host.xen.unpause(id)?,
        (false, true) => cx.host.xen.pause(id)?,
        _ => {}
    }
    record.run.spare = None;
    cx.registry.save(record)
}
