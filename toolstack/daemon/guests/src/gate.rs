//! A guest's Gate: the unikernel that carries out its rules by name. It is built when a rule first
//! needs it, is built anew if it ends, and goes with its vif. It has a guest's rights, and its guest
//! may control it. The caller holds the lock on the guest's name.

use std::time::Duration;

use builder_protocol::Kind::Pvh;
use manifest::node::GATE_FOR;
use serde::{Deserialize, Serialize};
use xen_abi::DomId;
use xenstore_client::Permission;
use xoar_config::GATE_PREFIX;

use crate::context::Context;
use crate::device::{Bus, Device, Kind, Slot, random_mac};
use crate::domain::{Domain, is_live};
use crate::enforcer::Enforcer;
use crate::error::{Error, Result};
use crate::host::{self, Payload};
use crate::lifecycle::{Observed, Record, backoff};
use crate::link;
use crate::room::Room;
use crate::xenbus::Readiness;

pub const MEMORY_MIB: u32 = 16;
/// How long a Gate has to take up new rules.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// One that lasts this long is not in a crash loop.
const LONG_RUN: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gate {
    pub domain: Domain,
    /// The device number of the guest's vif that it serves.
    pub vif: u32,
    /// The host's uptime at its start.
    started_ns: u64,
    /// How many Gates in a row have been replaced soon after their start.
    short_runs: u32,
}

/// How many Gates in a row could not be started, and the host's uptime at the last of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failures {
    count: u32,
    last_ns: u64,
}

pub fn is_needed_by(device: &Device) -> bool {
    device.manifest().is_some_and(|manifest| manifest.rules.has_names())
}

/// The vif that is to have a Gate, with its backend.
fn wanted(record: &Record) -> Option<(&Device, DomId)> {
    let ahead = record.run.spare.as_ref().and_then(|it| Some(Slot(Bus::Vif, it.gated_vif?)));
    record.devices().find(|(device, _)| is_needed_by(device) || Some(device.slot()) == ahead)
}

fn served(record: &Record) -> Option<(&Device, DomId)> {
    record.device(Slot(Bus::Vif, record.run.gate?.vif))
}

/// The host's uptime from which [`tend`] has work, if it has any. Each new Gate is a record in the
/// audit log, so a guest that keeps crashing its own waits longer each time. So does one whose
/// Gate cannot be started.
pub fn due_ns(record: &Record, seen: &Observed) -> Option<u64> {
    let wanted = wanted(record).map(|(vif, _)| vif.devid);
    let Failures { count, last_ns } = record.run.gate_failures;
    let soonest = wanted.map_or(0, |_| last_ns + backoff(count).as_nanos() as u64);
    let Some(gate) = record.run.gate else { return wanted.map(|_| soonest) };
    if served(record).is_none() || wanted.is_some_and(|vif| vif != gate.vif) {
        return Some(soonest);
    }
    let has_ended = !seen.gate.as_ref().is_some_and(is_live);
    has_ended.then(|| soonest.max(gate.started_ns + backoff(gate.short_runs).as_nanos() as u64))
}

/// Removes a Gate that is of no use any more, and starts one if that is needed.
pub fn tend(cx: &Context, record: &mut Record, patience: Duration) -> Result<()> {
    if due_ns(record, &cx.observe(record)?).is_none() {
        return Ok(());
    }
    let old = Vec::from_iter(record.run.gate.map(|gate| gate.domain));
    cx.destroy(&[old, cx.orphans(record.name())?].concat(), patience)?;
    let started = start(cx, record);
    record.run.gate_failures = match started {
        Ok(()) => Failures::default(),
        Err(_) => Failures {
            count: record.run.gate_failures.count.saturating_add(1),
            last_ns: cx.host.xen.host()?.uptime_ns,
        },
    };
    started.and(cx.registry.save(record))?;
    enforcer(cx, record).map_or(Ok(()), |(_, gate)| gate.ask(cx, PATIENCE).map(drop))
}

/// Ends the guest's Gate at once. [`tend`] then replaces it.
pub fn stop(cx: &Context, record: &Record) -> Result<()> {
    match cx.destroy(&Vec::from_iter(record.run.gate.map(|gate| gate.domain)), Duration::ZERO) {
        Err(Error::Zombie(_)) => Ok(()),
        destroyed => destroyed,
    }
}

/// Refuses rules that would need a Gate for which there is no memory.
pub fn require_room(cx: &Context, record: &Record) -> Result<()> {
    if record.run.gate.is_some() || wanted(record).is_none() {
        return Ok(());
    }
    let mut usage = cx.registry.table().reservations.usage_of_others(record.name());
    (usage.guests, usage.memory_mib) = (usage.guests + 1, usage.memory_mib + record.run.memory_mib);
    let room = Room::new(cx.services.toolstack(), &cx.host.xen.host()?);
    room.check(usage, &name(record), MEMORY_MIB.into(), 1)
}

fn name(record: &Record) -> String {
    format!("{GATE_PREFIX}{}", record.name())
}

/// Gives the record a new Gate, or none if it needs none. The caller saves it.
pub fn start(cx: &Context, record: &mut Record) -> Result<()> {
    let domain = wanted(record)
        .map(|(vif, backend)| build(cx, record, vif, backend).map(|it| (it, vif.devid)));
    let domain = domain.transpose().map_err(|error| error.about(name(record)))?;
    let run = &mut record.run;
    let old = run.gate.take();
    run.memory_mib -= old.map_or(0, |_| MEMORY_MIB.into());
    let Some((domain, vif)) = domain else { return Ok(()) };
    let started_ns = cx.host.xen.host()?.uptime_ns;
    let was_short = |old: &Gate| Duration::from_nanos(started_ns - old.started_ns) < LONG_RUN;
    let short_runs = old.filter(was_short).map_or(0, |old| old.short_runs + 1);
    run.gate = Some(Gate { domain, vif, started_ns, short_runs });
    run.memory_mib += u64::from(MEMORY_MIB);
    Ok(())
}

fn build(cx: &Context, record: &Record, vif: &Device, backend: DomId) -> Result<Domain> {
    let Kind::Vif { bridge, mtu, manifest: Some(manifest), .. } = &vif.kind else {
        return Err(Error::NoManifest(record.name().into()));
    };
    let mut words = record.guest.config.gate_network().words(",");
    words.extend(mtu.map(|mtu| format!("mtu={mtu}")));
    let (name, (headroom, traits), mut image) =
        (&name(record), Default::default(), cx.settings.gate_image.to_vec());
    let gate = builder_protocol::Guest {
        name,
        memory_mib: MEMORY_MIB,
        vcpus: 1,
        kind: Pvh,
        headroom,
        traits,
    };
    let payload = Payload {
        kernel_name: name,
        kernel: Some(&mut image),
        ramdisk: None,
        cmdline: &words.join(" "),
    };
    let domain = Domain::from(&cx.host.xen.info(cx.host.builder.build(gate, payload)?)?);
    link::link(cx, domain, backend, &vif.group)?;
    cx.introduce(domain, &[])?;

    let own = Device {
        kind: Kind::vif(random_mac()?, bridge.clone()),
        devid: 0,
        group: vif.group.clone(),
    };
    let ends = cx.ends(domain, &own, backend);
    ends.plug_with(&own, |store| {
        let directory = ends.backend_path();
        store.write(&format!("{directory}/{GATE_FOR}"), record.run.domain.id.to_string())?;
        let rights = [Permission::owner(backend), Permission::both(domain.id)];
        Enforcer::gate(directory, domain).install(store, &manifest.rules, &rights)
    })?;
    ends.wait_until(Readiness::Accepted, host::PATIENCE)?;
    cx.host.xen.unpause(domain.id)?;
    Ok(domain)
}

/// Returns the guest's Gate, with the vif that it serves.
pub fn enforcer<'a>(cx: &Context, record: &'a Record) -> Option<(&'a Device, Enforcer)> {
    let (gate, (vif, backend)) = (record.run.gate?, served(record)?);
    let ends = cx.ends(gate.domain, &Device { devid: 0, ..vif.clone() }, backend);
    Some((vif, Enforcer::gate(ends.backend_path(), gate.domain)))
}
