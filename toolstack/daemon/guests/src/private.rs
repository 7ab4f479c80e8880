//! A guest's private applications: unikernels that keep secrets from it. Each is built from its
//! volumes with the guest, anew if it crashes, and anew on the host that the guest moves to. The
//! caller holds the lock on the guest's name.

use std::time::Duration;

use builder_protocol::Kind;
use private_protocol::meeting::{NOTICES, Notice, OFFER};
use private_protocol::{Bundle, MAX_FILE_BYTES};
use serde::{Deserialize, Serialize};
use xen_abi::{DomId, Info};
use xenstore_client::Permission;
use xenstore_client::path::home;
use xoar_api::ExitReason;
use xoar_config::{Application, Disk, GuestType};

use crate::context::Context;
use crate::device::random;
use crate::domain::{Domain, is_live};
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::host::Payload;
use crate::lifecycle::{Observed, Record, backoff, shutdown_reason};
use crate::store::read_foreign;

/// One that lasts this long is not in a crash loop.
const LONG_RUN: Duration = Duration::from_secs(600);
/// How long a guest that is to suspend has to end a session.
const PARTING: Duration = Duration::from_secs(10);

/// A record has one for each application in its config, in the same order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrivateVm {
    pub domain: Domain,
    /// The volumes of its files and its program, which no guest may have meanwhile.
    pub volumes: Vec<String>,
    /// The host's uptime when it was last started, or when that last failed.
    started_ns: u64,
    /// How many times in a row that was soon after the time before.
    short_runs: u32,
}

pub fn memory_mib(config: &Config) -> u64 {
    config.private.iter().map(|it| u64::from(it.memory_mib)).sum()
}

/// Reserves the volumes of the private files, before any other volume of the guest's is looked for.
pub fn reserve(cx: &Context, config: &Config) -> Result<()> {
    for application in &config.private {
        reserve_files(cx, &config.name, application)
            .map_err(|error| error.about(application.vm_name(&config.name)))?;
    }
    [&config.kernel, &config.ramdisk]
        .into_iter()
        .flatten()
        .try_for_each(|it| require_public(cx, it))
}

/// Closes those volumes of a stored guest's private files that would serve as such now. Its start
/// closes the others, or says what is wrong with them.
pub fn close_files(cx: &Context, config: &Config) -> Result<()> {
    for (_, path) in config.private.iter().flat_map(|application| &application.files) {
        let Ok((volume, backends)) = find_file(cx, path) else { continue };
        let bytes = cx.host.provisioner.look_up(backends[0], &volume)?.1;
        let is_unused =
            cx.registry.table().reservations.users(backends[0], &volume).next().is_none();
        if is_unused && bytes.is_some_and(|bytes| bytes <= MAX_FILE_BYTES) {
            cx.host.volumes.make_private(backends[0], &volume)?;
        }
    }
    Ok(())
}

fn find_file(cx: &Context, path: &str) -> Result<(String, Vec<DomId>)> {
    cx.host.volumes.find_disk(&Disk { target: path.into(), writable: false, ..Disk::default() })
}

/// Refuses a path that could mean a private file's volume, as a kernel, a ramdisk or a base.
pub fn require_public(cx: &Context, path: &str) -> Result<()> {
    let table = cx.registry.table();
    volumes::names_for(path).iter().try_for_each(|name| table.reservations.require_public(name))
}

fn reserve_files(
    cx: &Context,
    guest: &str,
    application: &Application,
) -> Result<Vec<(DomId, String)>> {
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (path, volume) in &application.files {
        let (volume, backends) = find_file(cx, volume).map_err(|it| it.about(path))?;
        bytes += cx.host.provisioner.look_up(backends[0], &volume)?.1.unwrap_or(0);
        if bytes > MAX_FILE_BYTES {
            return Err(Error::PrivateFilesTooLarge(volume));
        }
        found.push(close(cx, guest, (volume, backends))?);
    }
    Ok(found)
}

/// Keeps a volume from every guest, for good.
fn close(
    cx: &Context,
    guest: &str,
    (volume, backends): (String, Vec<DomId>),
) -> Result<(DomId, String)> {
    cx.registry.table().reservations.add_private(guest, &volume, &backends)?;
    cx.host.volumes.make_private(backends[0], &volume)?;
    Ok((backends[0], volume))
}

/// Starts the applications of a guest that XenStore knows. The caller saves the record.
pub fn start(cx: &Context, record: &mut Record) -> Result<()> {
    for application in &record.guest.config.private {
        let (domain, volumes) = launch(cx, record, application)?;
        let started_ns = cx.host.xen.host()?.uptime_ns;
        record.run.private.push(PrivateVm { domain, volumes, started_ns, short_runs: 0 });
    }
    Ok(())
}

/// Each start is a record in the audit log, so one that keeps crashing waits longer each time.
/// One that has powered itself off has done its work.
fn due(vm: &PrivateVm, seen: Option<&Info>) -> Option<u64> {
    let is_done = |info| is_live(info) || shutdown_reason(info) == Some(ExitReason::Poweroff);
    let is_dying = |info: &&Info| info.is(xen_abi::sys::XOAR_STATE_dying);
    let stays = seen.filter(|info| !is_dying(info)).is_some_and(is_done);
    (!stays).then(|| vm.started_ns + backoff(vm.short_runs).as_nanos() as u64)
}

/// The host's uptime from which [`tend`] has work, if it has any.
pub fn due_ns(record: &Record, seen: &Observed) -> Option<u64> {
    record.run.private.iter().zip(&seen.private).filter_map(|(vm, it)| due(vm, it.as_ref())).min()
}

/// Replaces the applications that are due. The guest runs on if that fails.
pub fn tend(cx: &Context, record: &mut Record, seen: &Observed, patience: Duration) -> Result<()> {
    for index in 0..record.run.private.len() {
        let due = due(&record.run.private[index], seen.private[index].as_ref());
        if due.is_some_and(|due| due <= seen.uptime_ns)
            && let Err(error) = replace(cx, record, index, patience)?
        {
            cx.host.observer.log(format_args!("cannot restart {error}"));
        }
    }
    Ok(())
}

/// Starts an application again at once, from what its volumes hold now.
pub fn restart(cx: &Context, record: &mut Record, name: &str, patience: Duration) -> Result<()> {
    cx.require_live(record)?;
    let index = find(record, name)?;
    record.run.private[index].short_runs = 0;
    replace(cx, record, index, patience)?
}

/// The inner error is that of the new start, which the record then has as a short run.
fn replace(
    cx: &Context,
    record: &mut Record,
    index: usize,
    patience: Duration,
) -> Result<Result<()>> {
    let old = record.run.private[index].domain;
    cx.destroy(&[vec![old], cx.orphans(record.name())?].concat(), patience)?;
    let launched = launch(cx, record, &record.guest.config.private[index]);
    let (now_ns, vm) = (cx.host.xen.host()?.uptime_ns, &mut record.run.private[index]);
    let was_short = Duration::from_nanos(now_ns - vm.started_ns) < LONG_RUN;
    (vm.started_ns, vm.short_runs) = (now_ns, if was_short { vm.short_runs + 1 } else { 0 });
    let outcome = launched.map(|launched| (vm.domain, vm.volumes) = launched);
    cx.registry.save(record).map(|()| outcome)
}

/// Returns the place of an application that has been started.
pub fn find(record: &Record, name: &str) -> Result<usize> {
    let mut started = record.guest.config.private.iter().take(record.run.private.len());
    started.position(|application| application.name == name).ok_or_else(|| Error::NoSuchDevice {
        guest: record.name().into(),
        device: format!("private application `{name}`"),
    })
}

fn launch(
    cx: &Context,
    record: &Record,
    application: &Application,
) -> Result<(Domain, Vec<String>)> {
    let (name, guest) = (application.vm_name(record.name()), record.run.domain);
    let steps = || {
        let mut volumes = reserve_files(cx, record.name(), application)?;
        let domain = build(cx, &name, application, guest.id, &volumes)?;
        // Whoever could change the program could read the files. A volume that was named by mistake
        // has not been built, and so stays open.
        volumes.push(close(cx, record.name(), find_file(cx, &application.image)?)?);
        cx.host.xen.link(guest.id, domain.id, "")?;
        cx.introduce(domain, &[(OFFER.into(), Vec::new())])?;
        let mut store = cx.store.connect()?;
        let rights = [Permission::owner(domain.id), Permission::both(guest.id)];
        store.set_permissions(&offer_node(domain), &rights)?;
        announce(cx, record, application, domain)?;
        cx.host.xen.unpause(domain.id)?;
        Result::Ok((domain, volumes.into_iter().map(|(_, volume)| volume).collect()))
    };
    steps().map_err(|error| error.about(&name))
}

fn notice_node(record: &Record, application: &Application) -> String {
    format!("{}/{NOTICES}/{}", home(record.run.domain.id), application.name)
}

fn announce(cx: &Context, record: &Record, application: &Application, vm: Domain) -> Result<()> {
    let notice = Notice { domid: vm.id, start: u128::from_le_bytes(random()?) as u64 };
    Ok(cx.store.connect()?.write(&notice_node(record, application), notice.to_string())?)
}

fn started(record: &Record) -> impl Iterator<Item = (&Application, &PrivateVm)> {
    record.guest.config.private.iter().zip(&record.run.private)
}

/// Has the guest end its sessions before it suspends. One that does not is suspended all the same.
pub fn end_sessions(cx: &Context, record: &Record) -> Result<()> {
    for (application, vm) in started(record) {
        cx.store.connect()?.rm(&notice_node(record, application))?;
        let offer = offer_node(vm.domain);
        cx.store.wait_for(&offer, PARTING, |store| {
            Ok(read_foreign::<String>(store, &offer)?.is_none_or(|it| it.is_empty()).then_some(()))
        })?;
    }
    Ok(())
}

/// Undoes [`end_sessions`] for a guest that stays.
pub fn renew_sessions(cx: &Context, record: &Record) -> Result<()> {
    started(record).try_for_each(|(application, vm)| announce(cx, record, application, vm.domain))
}

fn offer_node(vm: Domain) -> String {
    format!("{}/{OFFER}", home(vm.id))
}

fn build(
    cx: &Context,
    name: &str,
    application: &Application,
    guest: DomId,
    volumes: &[(DomId, String)],
) -> Result<Domain> {
    let read = |(backend, volume): &(DomId, String)| cx.host.provisioner.read(*backend, volume);
    let contents = volumes.iter().map(read).collect::<Result<Vec<_>>>()?;
    let files = application.files.iter().zip(&contents);
    let files = files.map(|((path, _), content)| (path.as_str(), &content[..])).collect();
    let mut bundle = Bundle { guest, routes: application.routes.clone(), files }.encode();

    let memory_mib = application.memory_mib;
    let as_kernel = Config {
        kind: GuestType::Pvh,
        kernel: Some(application.image.clone()),
        memory_mib: Some(memory_mib),
        ..Config::default()
    };
    let users = |backend, volume: &str| {
        Vec::from_iter(cx.registry.table().reservations.users(backend, volume).map(|it| it.1))
    };
    let has_writer = |backend, volume: &str| users(backend, volume).contains(&true);
    let opened = cx.host.volumes.open_boot_files(&as_kernel, true, &has_writer)?;
    let mut image = opened.ok_or(Error::OutOfStep)?;
    let payload = Payload {
        kernel_name: &image.kernel_name,
        kernel: Some(&mut *image.kernel),
        ramdisk: Some(&mut bundle),
        cmdline: &application.extra,
    };
    let (kind, (headroom, traits)) = (Kind::Private, Default::default());
    let vm = builder_protocol::Guest { name, memory_mib, vcpus: 1, kind, headroom, traits };
    let id = cx.host.builder.build(vm, payload)?;
    image.kernel.finish()?;
    Ok(Domain::from(&cx.host.xen.info(id)?))
}
