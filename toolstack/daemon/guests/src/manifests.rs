//! Changes a guest's rules while it runs, and has Xen record them. The caller holds the lock on the
//! guest's name.
//!
//! A change goes to the stored guest, then to the record, then to the audit log, and only then to
//! NetBack and the Gate. So no rule is in force that the log does not have.

use manifest::{BadRule, Change, Manifest, Rules};
use ring::digest::{SHA256, digest};
use xen_abi::sys::XOAR_AUDIT_manifest;
use xoar_api::ChangeRules;
use xoar_config::{Refusal, read_rule, rule_refusal};

use crate::context::Context;
use crate::device::{Bus, Device, Kind};
use crate::enforcer::Enforcer;
use crate::error::{Error, Result};
use crate::gate;
use crate::host::PATIENCE;
use crate::lifecycle::Record;
use crate::manager::Guests;
use crate::services::list;

fn hash(rules: &Rules) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, rules.lines().as_bytes()).as_ref());
    hash
}

/// Has Xen record a vif's manifest, if it has one.
pub fn note(cx: &Context, record: &Record, device: &Device) -> Result<()> {
    let Some(Manifest { name, rules }) = device.manifest() else { return Ok(()) };
    let (id, detail) = (record.run.domain.id, format!("{device}: {name}"));
    Ok(cx.host.xen.note(id, XOAR_AUDIT_manifest, &detail, hash(rules))?)
}

/// Refuses vifs whose manifests do not go together.
pub fn check<'a>(record: &'a Record, more: Option<&'a Device>) -> Result<()> {
    let vifs = record.guest.devices.iter().chain(more).filter(|device| device.bus() == Bus::Vif);
    record.guest.config.check_manifests(vifs.map(Device::manifest)).map_err(Error::BadArgument)
}

/// Gives a vif that is to be attached the rules that its manifest has already.
pub fn complete(record: &Record, vif: &mut xoar_config::Vif) {
    let Some(manifest) = &mut vif.manifest else { return };
    let mut known = record.guest.devices.iter().filter_map(Device::manifest);
    known.find(|it| it.name == manifest.name).into_iter().for_each(|it| manifest.clone_from(it));
}

/// Returns whoever enforces one of the guest's manifests, each with its vif.
pub fn enforcers<'a>(cx: &Context, record: &'a Record) -> Vec<(&'a Device, Enforcer)> {
    let mut all = Vec::new();
    for (device, backend) in record.devices().filter(|(device, _)| device.manifest().is_some()) {
        let qemu = record.run.qemu.iter().filter(|_| record.is_emulated(device.slot()));
        for client in [record.run.domain].into_iter().chain(qemu.map(|qemu| qemu.domain)) {
            all.push((device, Enforcer::netback(cx.ends(client, device, backend).backend_path())));
        }
    }
    all.extend(gate::enforcer(cx, record));
    all
}

/// Makes the change that `request` asks for, and returns the manifest's name once it is in force.
pub fn change(cx: &Context, record: &mut Record, request: &ChangeRules) -> Result<String> {
    cx.require_live(record)?;
    let (name, change) = amend(record, request)?;
    gate::require_room(cx, record)?;
    cx.host.stored.change_rules(record.name(), &name, &change)?;
    cx.registry.save(record)?;
    enforce(cx, record)?;
    gate::tend(cx, record, PATIENCE).map(|()| name)
}

/// Makes that change in the record alone, and returns it with its manifest's name.
pub fn amend(record: &mut Record, request: &ChangeRules) -> Result<(String, Change)> {
    let read = |texts: &[String]| {
        texts.iter().map(|it| read_rule(it)).collect::<std::result::Result<_, _>>()
    };
    let (revoke, allow) = (read(&request.revoke), read(&request.allow));
    let (revoke, allow) = (revoke.map_err(Error::BadArgument)?, allow.map_err(Error::BadArgument)?);
    let change = Change { clear: request.clear, revoke, allow };
    let Manifest { name, rules: old } = find(record, request.manifest.as_deref())?.clone();
    let absent = change.revoke.iter().find(|rule| !old.iter().any(|it| it == *rule));
    let rules =
        absent.map_or_else(|| old.changed(&change), |it| Err(BadRule::Absent(it.to_string())));
    let rules = rules.map_err(|fault| Error::BadArgument(rule_refusal(fault)))?;

    for device in &mut record.guest.devices {
        if let Kind::Vif { manifest: Some(manifest), .. } = &mut device.kind
            && manifest.name == name
        {
            manifest.rules = rules.clone();
        }
    }
    record.run.has_new_rules |= rules != old;
    check(record, None).map(|()| (name, change))
}

fn find<'a>(record: &'a Record, name: Option<&str>) -> Result<&'a Manifest> {
    let (guest, all) = (record.name(), record.guest.devices.iter().filter_map(Device::manifest));
    let known = || list(all.clone().map(|it| it.name.as_str()));
    let mut meant = all.clone().filter(|it| name.is_none_or(|name| name == it.name));
    match (meant.next(), name) {
        (Some(first), _) if meant.all(|other| other.name == first.name) => Ok(first),
        (Some(_), _) => {
            let help = format!("choose one of {} with --manifest", known());
            Err(Error::BadArgument(Refusal::new(format!("{guest} has several manifests"), help)))
        }
        (None, Some(name)) if all.clone().next().is_some() => {
            let device = format!("manifest `{name}`; it has: {}", known());
            Err(Error::NoSuchDevice { guest: guest.into(), device })
        }
        (None, _) => Err(Error::NoManifest(guest.into())),
    }
}

/// Puts the record's rules into force, if they are new.
pub fn enforce(cx: &Context, record: &mut Record) -> Result<()> {
    if !record.run.has_new_rules {
        return Ok(());
    }
    record.guest.devices.iter().try_for_each(|device| note(cx, record, device))?;
    let (enforcers, store) = (enforcers(cx, record), &mut cx.store.connect()?);
    for (device, enforcer) in &enforcers {
        device.manifest().map_or(Ok(()), |manifest| enforcer.set_rules(store, &manifest.rules))?;
    }
    // The Gate comes first, so that NetBack still passes its resets of the revoked connections.
    for (_, enforcer) in enforcers.iter().rev() {
        match enforcer.ask(cx, if enforcer.is_gate() { gate::PATIENCE } else { PATIENCE }) {
            // The guest may have taken it over, and it would go on with the old rules.
            Err(_) if enforcer.is_gate() => gate::stop(cx, record)?,
            answer => _ = answer?,
        }
    }
    record.run.has_new_rules = false;
    cx.registry.save(record)
}

fn describe(record: &Record) -> Vec<xoar_api::Manifest> {
    let mut all = Vec::<xoar_api::Manifest>::new();
    for device in &record.guest.devices {
        let Some(Manifest { name, rules }) = device.manifest() else { continue };
        match all.iter_mut().find(|known| known.name == *name) {
            Some(known) => known.vifs.push(device.devid),
            None => all.push(xoar_api::Manifest {
                name: name.clone(),
                rules: rules.iter().map(ToString::to_string).collect(),
                hash: hex::encode(hash(rules)),
                vifs: vec![device.devid],
            }),
        }
    }
    all
}

impl Guests {
    pub fn manifests(&self, guest: &str) -> Result<Vec<xoar_api::Manifest>> {
        Ok(describe(&self.0.registry.find(guest)?))
    }

    /// Returns once the rules are in force, also for the connections that are open. The guest may
    /// be paused.
    pub fn change_rules(&self, guest: &str, request: &ChangeRules) -> Result<xoar_api::Manifest> {
        self.change(guest, |mut record| {
            let name = change(&self.0, &mut record, request)?;
            describe(&record).into_iter().find(|it| it.name == name).ok_or(Error::GuestEnded)
        })
    }
}
