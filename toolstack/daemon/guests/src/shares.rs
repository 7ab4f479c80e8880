//! Changes the memory, the vCPUs and the schedule of a guest that exists. The caller holds the lock
//! on the guest's name.
//!
//! The change is first saved in [`Run::adjusting`]. Xen then takes it or refuses it, and the guest
//! is told. Only then does it become the guest's config, which its next run starts from. The guest
//! is not waited for, since Xen holds it to its share whatever it does.
//!
//! [`Run::adjusting`]: crate::lifecycle::Run::adjusting

use serde::{Deserialize, Serialize};
use xen_abi::{DomId, Errno, PAGE_SIZE};
use xenstore_client::path::home;
use xoar_api::{Pin, SetSchedule, SetSize};
use xoar_config::{Refusal, Schedule};

use crate::context::Context;
use crate::domain::mib;
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::lifecycle::Record;
use crate::{qemu, view};

const PAGES_PER_MIB: u32 = (1 << 20) / PAGE_SIZE as u32;

/// The settings that can change while a guest runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shares {
    memory_mib: u32,
    max_memory_mib: u32,
    vcpus: u32,
    schedule: Schedule,
}

impl Shares {
    fn of(config: &Config) -> Self {
        Self {
            memory_mib: config.memory(),
            max_memory_mib: config.max_memory(),
            vcpus: config.vcpu_count(),
            schedule: config.schedule.clone(),
        }
    }

    /// A guest that shrinks keeps its former size as its limit, so that it can grow again.
    fn applied_to(self, config: &Config) -> Config {
        let above = |most, size| (most != size).then_some(most);
        Config {
            memory_mib: Some(self.memory_mib),
            max_memory_mib: above(self.max_memory_mib, self.memory_mib),
            vcpus: Some(self.vcpus),
            max_vcpus: above(config.max_vcpu_count(), self.vcpus),
            schedule: self.schedule,
            ..config.clone()
        }
    }
}

pub fn set_size(cx: &Context, record: &mut Record, request: SetSize) -> Result<xoar_api::Size> {
    let old = Shares::of(&record.guest.config);
    let wanted = Shares {
        memory_mib: request.memory_mib.unwrap_or(old.memory_mib),
        max_memory_mib: request.max_memory_mib.unwrap_or(old.max_memory_mib),
        vcpus: request.vcpus.unwrap_or(old.vcpus),
        schedule: old.schedule,
    };
    let (guest, seen_mib) = (record.name().to_owned(), record.run.seen_mib);
    if wanted.memory_mib > seen_mib {
        return Err(Error::CannotGrow { guest, seen_mib });
    }
    let mut warnings = Vec::new();
    if request.max_memory_mib.is_some_and(|mib| mib > seen_mib) {
        warnings.push(format!("{guest} can grow beyond {seen_mib} MiB only after a reboot"));
    }
    if wanted.vcpus < old.vcpus && record.run.qemu.is_some() {
        warnings.push(format!(
            "an HVM guest gives up vCPUs only at a reboot; until then {guest} gets the time of {}",
            wanted.vcpus
        ));
    }
    adjust(cx, record, wanted)?;
    Ok(xoar_api::Size { warnings, ..view::size(cx, record)? })
}

pub fn set_schedule(cx: &Context, record: &mut Record, request: SetSchedule) -> Result<()> {
    let mut wanted = Shares::of(&record.guest.config);
    let Schedule { weight, cap, .. } = &mut wanted.schedule;
    (*weight, *cap) = (request.weight.unwrap_or(*weight), request.cap.unwrap_or(*cap));
    adjust(cx, record, wanted)
}

pub fn pin(cx: &Context, record: &mut Record, request: &Pin) -> Result<()> {
    let (mut wanted, count) =
        (Shares::of(&record.guest.config), record.guest.config.max_vcpu_count());
    if let Some(vcpu) = request.vcpu.filter(|vcpu| *vcpu >= count) {
        let message = format!("{} has no vCPU {vcpu}", record.name());
        return Err(Error::BadArgument(Refusal::new(
            message,
            format!("its last is {}", count - 1),
        )));
    }
    let Schedule { cpus, cpus_soft, .. } = &mut wanted.schedule;
    for (affinity, text) in [(cpus, &request.hard), (cpus_soft, &request.soft)] {
        if let Some(text) = text {
            affinity.pin(request.vcpu, text.parse().map_err(Error::BadArgument)?, count);
        }
    }
    adjust(cx, record, wanted)
}

fn adjust(cx: &Context, record: &mut Record, wanted: Shares) -> Result<()> {
    cx.require_live(record)?;
    wanted.clone().applied_to(&record.guest.config).check_shares().map_err(Error::BadArgument)?;
    record.run.adjusting = Some(wanted.into());
    cx.registry.save(record)?;
    finish(cx, record)?
}

/// Takes the change in the record to its end. After the outer error it has to be tried again. The
/// inner one says that Xen has refused it, or that it is made and the guest could not be told.
pub fn finish(cx: &Context, record: &mut Record) -> Result<Result<()>> {
    let Some(wanted) = record.run.adjusting.take() else { return Ok(Ok(())) };
    let mut changed = record.clone();
    changed.guest.config = wanted.applied_to(&record.guest.config);
    let [old_mib, new_mib] = [&*record, &changed].map(|it| u64::from(it.guest.config.memory()));
    changed.run.memory_mib = changed.run.memory_mib + new_mib - old_mib;

    // A domain that is gone may have left its id to another.
    if cx.live_domain(record)?.is_none() {
        return cx.registry.save(record).map(|()| Err(Error::ShutDown(record.name().into())));
    }
    // Only the first call that changes anything can be refused, so there is nothing to undo.
    match enforce(cx, &record.guest.config, &changed) {
        Err(error @ Error::Xen(_)) => return Err(error),
        Err(refusal) => return cx.registry.save(record).map(|()| Err(refusal)),
        Ok(()) => {}
    }
    // A guest can make the writes to its home, or to its QemuVM's, fail for good.
    let told = match tell(cx, &record.guest.config, &changed) {
        Err(Error::Store(error)) if error.errno().is_none() => return Err(error.into()),
        Err(error @ Error::Xen(_)) => return Err(error),
        told => {
            told.map_err(|error| error.about("the change is made, but the guest has not heard"))
        }
    };
    *record = changed;
    cx.registry.save(record).map(|()| told)
}

fn enforce(cx: &Context, old: &Config, record: &Record) -> Result<()> {
    let (new, id) = (&record.guest.config, record.run.domain.id);
    if new.memory() != old.memory() {
        let (guest, asked_mib, own) = (new.name.clone(), new.memory(), cx.services.toolstack());
        let pages = (asked_mib + record.run.shim_mib) * PAGES_PER_MIB;
        cx.host.xen.resize(id, pages).map_err(|errno| match errno {
            Errno::EDQUOT => {
                let limit_mib = mib(own.identity.max_guest_pages.into());
                Error::GrowthLimit { guest, asked_mib, toolstack: own.name().into(), limit_mib }
            }
            Errno::ENOMEM => Error::NoMemoryToGrow { guest, asked_mib },
            Errno::ERANGE => Error::CannotShrink { guest, asked_mib },
            errno => errno.into(),
        })?;
    }
    if (&new.schedule, new.enforced_cap()) != (&old.schedule, old.enforced_cap()) {
        schedule(cx, id, new)?;
    }
    Ok(())
}

/// Gives a new domain its schedule. Xen's defaults are those of a config.
pub fn start(cx: &Context, id: DomId, config: &Config) -> Result<()> {
    let is_default = config.schedule == Schedule::default() && config.enforced_cap() == 0;
    if is_default { Ok(()) } else { schedule(cx, id, config) }
}

fn schedule(cx: &Context, domid: DomId, config: &Config) -> Result<()> {
    let Schedule { weight, cpus, cpus_soft, .. } = &config.schedule;
    (0..config.max_vcpu_count()).try_for_each(|vcpu| {
        let schedule = xen_abi::Schedule {
            domid,
            vcpu: vcpu as u16,
            weight: *weight as u16,
            cap: config.enforced_cap() as u16,
            hard: cpus.of(vcpu).0,
            soft: cpus_soft.of(vcpu).0,
        };
        cx.host.xen.set_schedule(schedule).map_err(|errno| match errno {
            Errno::ENODEV => Error::NoSuchCpu(cpus.of(vcpu).to_string()),
            errno => errno.into(),
        })
    })
}

fn tell(cx: &Context, old: &Config, record: &Record) -> Result<()> {
    let (new, mut nodes) = (&record.guest.config, Vec::new());
    if new.memory() != old.memory() {
        nodes.extend(memory_nodes(record));
    }
    let [from, to] = [old, new].map(Config::vcpu_count);
    nodes.extend((from.min(to)..from.max(to)).map(|vcpu| vcpu_node(new, vcpu)));
    let mut store = cx.store.connect()?;
    for (node, value) in nodes {
        store.write(&format!("{}/{node}", home(record.run.domain.id)), value)?;
    }
    if to > from { qemu::plug_vcpus(cx, record) } else { Ok(()) }
}

/// Returns what a new domain finds in its home. One that has all that it sees needs no target.
pub fn nodes(record: &Record) -> impl Iterator<Item = (String, String)> {
    let config = &record.guest.config;
    let memory = (config.memory() < record.run.seen_mib).then(|| memory_nodes(record));
    let vcpus = (0..config.max_vcpu_count()).map(|vcpu| vcpu_node(config, vcpu));
    vcpus.chain(memory.into_iter().flatten())
}

/// A balloon driver gives back the difference between the two. It watches only the second.
fn memory_nodes(record: &Record) -> [(String, String); 2] {
    [("memory/static-max", record.run.seen_mib), ("memory/target", record.guest.config.memory())]
        .map(|(node, mib)| (node.into(), (u64::from(mib) << 10).to_string()))
}

fn vcpu_node(config: &Config, vcpu: u32) -> (String, String) {
    let state = if vcpu < config.vcpu_count() { "online" } else { "offline" };
    (format!("cpu/{vcpu}/availability"), state.into())
}
