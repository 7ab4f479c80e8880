//! The operations on a Toolstack's guests. A guest is named by its name or its domain id.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use xen_abi::{Class, DomId, Info};
use xenstore_client::path::home;
use xoar_api::{
    Attach, ConsoleType, CreateGuest, Created, Disk, EventKind, Exit, GuestAction, Pin, Schedule,
    SetSchedule, SetSize, Size, Vcpu, Vif, WaitQuery,
};
use xoar_config::{Application, GATE_PREFIX, Source, split_private_name};

use crate::context::{Context, Settings};
use crate::device::{Bus, Device, Slot};
use crate::domain::{Domain, is_paused};
use crate::error::{Error, Result};
use crate::guest::{Config, Guest};
use crate::host::{Host, PATIENCE};
use crate::launch::Launch;
use crate::lifecycle::{Phase, Record};
use crate::provision::{self, Provision};
use crate::services::ServiceVms;
use crate::sync::poll_deadline;
use crate::view::{self, RunConsole};
use crate::{cd, gate, hotplug, manifests, monitor, private, qemu, resolve, shares, steps};

/// All guests of one Toolstack. Any number of threads may use it at once, and operations on
/// different guests wait for each other only while the Builder builds.
pub struct Guests(pub(crate) Arc<Context>);

/// Starting and stopping.
impl Guests {
    /// Reads what an earlier Toolstack of this boot has saved. [`Self::monitor`] then finishes
    /// whatever that one left undone.
    pub fn open(host: Host, services: Arc<ServiceVms>, settings: Settings) -> Result<Self> {
        Context::open(host, services, settings).map(Arc::new).map(Self)
    }

    /// Looks after the guests until `wait` returns false. `wait` is to return when Xen reports a
    /// change to a domain, or after the time that it is given.
    pub fn monitor(&self, wait: impl FnMut(Duration) -> bool) {
        monitor::run(&self.0, wait);
    }

    /// Does in the calling thread all that [`Self::monitor`] would do at this moment.
    pub fn settle(&self) {
        monitor::run_once(&self.0);
    }

    /// While the host is shutting down, no guest starts and no device is attached. This returns
    /// the earlier setting.
    pub fn set_shutting_down(&self, is_shutting_down: bool) -> bool {
        self.0.is_shutting_down.swap(is_shutting_down, Ordering::SeqCst)
    }

    /// Fails while the host is shutting down.
    pub fn require_open(&self) -> Result<()> {
        self.0.require_open()
    }

    /// Asks every guest to shut down, and destroys those that have not done so after `grace`.
    pub fn stop_all(&self, grace: Duration) {
        let (registry, observer) = (&self.0.registry, &self.0.host.observer);
        let names = || registry.table().names();
        self.discard_spares(|_| true);
        for name in names() {
            // A guest that has shut down already needs no asking.
            let _ = self.act(&name, GuestAction::Unpause);
            let _ = self.act(&name, GuestAction::Shutdown);
        }
        let deadline = Instant::now() + grace;
        for serial in names().iter().filter_map(|name| self.latest_run(name).ok()) {
            let stays = |phase| matches!(phase, Phase::Preserved | Phase::BackingOff { .. });
            registry.wait_for(serial, deadline, |table| {
                table.get(serial).is_none_or(|record| stays(record.run.phase)).then_some(())
            });
        }
        for name in names() {
            observer.log(format_args!("destroying {name}, which has not shut down"));
            if let Err(error) = self.destroy(&name) {
                observer.log(format_args!("{name}: {error}"));
            }
        }
    }
}

/// Changes.
impl Guests {
    pub fn create(&self, request: &CreateGuest) -> Result<Created> {
        let (config, warnings) = Self::read(request)?;
        Ok(Created { guest: self.create_from(config, request.paused)?, warnings })
    }

    /// Returns a request's config if it is runnable, and its warnings.
    pub fn read(request: &CreateGuest) -> Result<(Config, Vec<String>)> {
        let checked = Config::parse(&Source::new("config", &request.config), &request.overrides)?;
        let warnings = checked.warnings.iter().map(|it| format!("{}; {}", it.message, it.help));
        let (mut warnings, config) = (Vec::from_iter(warnings), checked.value);
        if config.spares.count > 0 {
            warnings.push(
                "this is the guest itself; `xoar take` hands out a stored guest's spares".into(),
            );
        }
        config.runnable()?;
        Ok((config, warnings))
    }

    /// The config must be runnable.
    pub fn create_from(&self, config: Config, paused: bool) -> Result<xoar_api::Guest> {
        let cx = &self.0;
        let name = config.name.clone();
        let _lock = cx.locks.lock(&[&name]);
        self.require_unused(&name)?;
        let record = Launch::create(cx, config, paused).inspect_err(|_| self.tidy(&name))?;
        Ok(view::guest(cx, &cx.host.xen.info(record.run.domain.id)?))
    }

    /// Returns once the guest's domains are gone. This also takes a QemuVM, whose guest then
    /// counts as crashed, and a Gate or a private application, which is then replaced.
    pub fn destroy(&self, guest: &str) -> Result<()> {
        let cx = &self.0;
        if let Some((guest, name)) = split_private_name(guest) {
            return self
                .change(guest, |mut record| private::restart(cx, &mut record, name, PATIENCE));
        }
        if let Some(guest) = guest.strip_prefix(GATE_PREFIX) {
            return self.with_record(guest, &[], |record| match record.run.gate {
                Some(_) => gate::stop(cx, &record),
                None => Err(Error::NoSuchDevice { guest: guest.into(), device: "Gate".into() }),
            });
        }
        let mut changes = cx.changes.lock();
        changes.refresh(&*cx.host.xen)?;
        let qemu = changes.find_qemu(guest);
        drop(changes);
        if let Some(qemu) = qemu {
            return Ok(cx.host.xen.destroy(qemu.id)?);
        }
        self.with_record(guest, &[], |record| steps::destroy(cx, record))
    }

    /// Pauses or unpauses a guest, or asks it to shut down or reboot and does not wait.
    pub fn act(&self, guest: &str, action: GuestAction) -> Result<()> {
        let (cx, xen) = (&self.0, &self.0.host.xen);
        self.change(guest, |mut record| {
            let info = cx.require_live(&record)?;
            let node = format!("{}/control/shutdown", home(info.domid));
            let ask = |request| Result::Ok(cx.store.connect()?.write(&node, request)?);
            let is_deaf = || qemu::is_deaf(cx, &record);
            match action {
                GuestAction::Shutdown | GuestAction::Reboot if is_paused(&info) => {
                    Err(Error::Paused(guest.into()))
                }
                GuestAction::Shutdown => {
                    ask("poweroff")?;
                    if is_deaf()? { Ok(xen.press_power_button(info.domid)?) } else { Ok(()) }
                }
                GuestAction::Reboot if is_deaf()? => Err(Error::NoPvDrivers(guest.into())),
                GuestAction::Reboot => {
                    let console = record.serial_port().unwrap_or(record.run.domain);
                    record.run.reboot_asked_at = Some(cx.host.console.length(console)?);
                    cx.registry.save(&record)?;
                    ask("reboot")
                }
                // Xen counts pauses, and an operator does not.
                GuestAction::Pause if !is_paused(&info) => Ok(xen.pause(info.domid)?),
                GuestAction::Unpause if is_paused(&info) => Ok(xen.unpause(info.domid)?),
                GuestAction::Pause | GuestAction::Unpause => Ok(()),
            }
        })
    }

    /// Renames the stored guest, then the record, and then the domains. A guest that is stored
    /// and does not run is renamed too.
    pub fn rename(&self, guest: &str, name: &str) -> Result<()> {
        let (cx, stored) = (&self.0, &self.0.host.stored);
        xoar_config::check_name(name).map_err(Error::BadArgument)?;
        if cx.registry.find(guest).is_err() {
            let _lock = cx.locks.lock(&[name]);
            self.require_unused(name)?;
            return match stored.contains(guest) {
                Ok(true) => stored.rename(guest, name),
                _ => Err(Error::NoSuchGuest(guest.into())),
            };
        }
        let apply = |record: &Record| {
            cx.registry.save(record)?;
            steps::rename_domains(cx, record, &cx.observe(record)?)
        };
        self.change_with(guest, &[name], |before| {
            before.require_no_transaction()?;
            self.require_unused(name)?;
            let mut after = before.clone();
            after.guest.config.nvram = before.guest.config.nvram();
            after.guest.config.name = name.into();
            after.guest.config.check_own_name().map_err(Error::BadArgument)?;
            manifests::check(&after, None)?;
            stored.rename(before.name(), name)?;
            if let Err(error) = apply(&after) {
                apply(&before)?;
                return stored.rename(name, before.name()).and(Err(error));
            }
            cx.host.observer.event(EventKind::GuestRenamed, name, before.name());
            Ok(())
        })
    }

    pub fn attach_disk(&self, guest: &str, request: &Attach) -> Result<Disk> {
        let cx = &self.0;
        let disk: xoar_config::Disk = request.spec.parse().map_err(Error::BadArgument)?;
        disk.runnable()?;
        self.change_devices(guest, |record| {
            let mut provision = Provision::new(cx);
            let attached =
                provision.disk(&disk).and_then(|it| hotplug::attach(cx, record, &it, request));
            attached.inspect_err(|_| provision.undo(record.name()))?;
            view::disks(cx, record)?.pop().ok_or(Error::GuestEnded)
        })
    }

    pub fn attach_vif(&self, guest: &str, request: &Attach) -> Result<Vif> {
        let cx = &self.0;
        let mut vif: xoar_config::Vif = request.spec.parse().map_err(Error::BadArgument)?;
        vif.runnable()?;
        self.change_devices(guest, |record| {
            manifests::complete(record, &mut vif);
            let vifs = record.guest.devices.iter().filter(|device| device.bus() == Bus::Vif);
            let devid = vifs.map(|device| device.devid + 1).max().unwrap_or(0);
            hotplug::attach(
                cx,
                record,
                &resolve::vif(&cx.services, &cx.store, &vif, devid)?,
                request,
            )?;
            view::vifs(cx, record)?.pop().ok_or(Error::GuestEnded)
        })
    }

    /// The disk is named by its vdev or its device number. Without `force`, the guest first
    /// writes out what it holds for it.
    pub fn detach_disk(&self, guest: &str, disk: &str, force: bool) -> Result<()> {
        let slot = Slot(Bus::Vbd, xoar_config::Disk::number_of(disk).map_err(Error::BadArgument)?);
        self.detach(guest, format!("disk {disk}"), |device| device.slot() == slot, force)
    }

    /// Puts the volume at `path` into an HVM guest's CD drive, or with none empties the drive.
    pub fn change_cd(&self, guest: &str, drive: &str, path: Option<&str>) -> Result<()> {
        self.change_devices(guest, |record| cd::change(&self.0, record, drive, path))
    }

    /// Makes the guest's next restart take the config of the stored guest of its name.
    pub fn mark_outdated(&self, guest: &str) -> Result<()> {
        self.change(guest, |mut record| {
            record.run.is_outdated = true;
            self.0.registry.save(&record)
        })
    }

    /// The vif is named by its device number or its MAC address.
    pub fn detach_vif(&self, guest: &str, vif: &str) -> Result<()> {
        let is_meant = |device: &Device| {
            device
                .mac()
                .is_some_and(|mac| vif.parse() == Ok(device.devid) || vif.parse() == Ok(mac))
        };
        self.detach(guest, format!("vif {vif}"), is_meant, true)
    }

    /// Returns once Xen has made the change and the guest has been told of it.
    pub fn set_size(&self, guest: &str, request: SetSize) -> Result<Size> {
        self.change_shares(guest, |record| shares::set_size(&self.0, record, request))
    }

    pub fn set_schedule(&self, guest: &str, request: SetSchedule) -> Result<Schedule> {
        self.change_shares(guest, |record| {
            shares::set_schedule(&self.0, record, request)?;
            view::schedule(&self.0, record)
        })
    }

    pub fn pin(&self, guest: &str, request: &Pin) -> Result<()> {
        self.change_shares(guest, |record| shares::pin(&self.0, record, request))
    }

    /// Calls `work` with a guest's QemuVM, which the Toolstack does not destroy meanwhile.
    pub fn with_qemu<R>(&self, guest: &str, work: impl FnOnce(Domain) -> R) -> Result<R> {
        self.change(guest, |record| {
            self.0.require_live(&record)?;
            Ok(work(record.run.qemu.ok_or(Error::NoScreen)?.domain))
        })
    }

    fn detach(
        &self,
        guest: &str,
        device: String,
        is_meant: impl Fn(&Device) -> bool,
        force: bool,
    ) -> Result<()> {
        self.change_devices(guest, |record| {
            let found = record.devices().find(|(device, _)| is_meant(device));
            let (device, backend) =
                found.ok_or(Error::NoSuchDevice { guest: guest.into(), device })?;
            let device = device.clone();
            hotplug::detach(&self.0, record, (&device, backend), force)?;
            record.run.gate.map_or(Ok(()), |_| gate::tend(&self.0, record, PATIENCE))
        })
    }

    fn change_devices<R>(
        &self,
        guest: &str,
        work: impl FnOnce(&mut Record) -> Result<R>,
    ) -> Result<R> {
        self.change(guest, |mut record| {
            record.require_no_transaction()?;
            steps::finish_hotplug(&self.0, &mut record)?;
            work(&mut record)
        })
    }

    fn change_shares<R>(
        &self,
        guest: &str,
        work: impl FnOnce(&mut Record) -> Result<R>,
    ) -> Result<R> {
        self.change(guest, |mut record| {
            steps::finish_adjusting(&self.0, &mut record)?;
            work(&mut record)
        })
    }

    pub(crate) fn change<R>(
        &self,
        guest: &str,
        work: impl FnOnce(Record) -> Result<R>,
    ) -> Result<R> {
        self.change_with(guest, &[], work)
    }

    fn change_with<R>(
        &self,
        guest: &str,
        other_names: &[&str],
        work: impl FnOnce(Record) -> Result<R>,
    ) -> Result<R> {
        self.with_record(guest, other_names, |record| {
            self.require_still(guest).and_then(|()| work(record))
        })
    }

    /// Fails while a guest of that name is being moved, or is a spare.
    pub fn require_still(&self, guest: &str) -> Result<()> {
        match self.0.registry.table().find(guest) {
            Some(it) if it.run.moving.is_some() => Err(Error::Moving(it.name().into())),
            Some(it) if it.run.spare.is_some() => Err(Error::IsSpare(it.name().into())),
            _ => Ok(()),
        }
    }

    /// Locks a guest's name and `other_names`, and calls `work` with the guest's newest run.
    pub(crate) fn with_record<R>(
        &self,
        guest: &str,
        other_names: &[&str],
        work: impl FnOnce(Record) -> Result<R>,
    ) -> Result<R> {
        let cx = &self.0;
        loop {
            let name = cx.registry.find(guest)?.guest.config.name;
            let names = [&[name.as_str()], other_names].concat();
            let (_lock, record) = (cx.locks.lock(&names), cx.registry.find(guest)?);
            // A guest that is named by its id may have been renamed during the wait.
            if record.name() != name {
                continue;
            }
            // If the run that this one replaces outlived it, that run would restart once more.
            let settled =
                record.run.replaces.map_or(Ok(()), |old| steps::settle(cx, old, PATIENCE));
            let outcome = settled.and_then(|()| work(record));
            return outcome.inspect_err(|_| names.iter().for_each(|name| self.tidy(name)));
        }
    }

    /// After an error, this frees what was reserved in vain and leaves the rest to the monitor.
    pub(crate) fn tidy(&self, name: &str) {
        self.0.registry.table().reset_reservations(name);
        self.0.changes.lock().look_now(name);
    }

    pub(crate) fn require_unused(&self, name: &str) -> Result<()> {
        self.0.registry.table().find(name).map_or(Ok(()), |_| Err(Error::NameTaken(name.into())))
    }
}

/// Questions.
impl Guests {
    /// Lists what Xen says this Toolstack owns, so also a domain that is half built or half gone.
    pub fn list(&self) -> Result<Vec<xoar_api::Guest>> {
        let cx = &self.0;
        let is_own = |it: &&Info| it.owner() == Some(cx.toolstack()) && it.class() == Class::Guest;
        let is_own = |it: &&Info| is_own(it) && !it.name().starts_with(GATE_PREFIX);
        Ok(cx.host.xen.list()?.iter().filter(is_own).map(|info| view::guest(cx, info)).collect())
    }

    pub fn describe(&self, guest: &str) -> Result<xoar_api::Guest> {
        let info = self.0.host.xen.find(self.0.registry.find(guest)?.run.domain)?;
        info.map(|info| view::guest(&self.0, &info)).ok_or_else(|| Error::NoSuchGuest(guest.into()))
    }

    /// Returns what a guest is, apart from its run on this host.
    pub fn get(&self, guest: &str) -> Option<Guest> {
        self.0.registry.find(guest).ok().map(|record| record.guest)
    }

    pub fn domain(&self, guest: &str) -> Option<Domain> {
        self.0.registry.table().find(guest).map(|record| record.run.domain)
    }

    pub fn vcpus(&self, guest: &str) -> Result<Vec<Vcpu>> {
        view::vcpus(&self.0, &self.0.registry.find(guest)?)
    }

    pub fn size(&self, guest: &str) -> Result<Size> {
        view::size(&self.0, &self.0.registry.find(guest)?)
    }

    pub fn schedule(&self, guest: &str) -> Result<Schedule> {
        view::schedule(&self.0, &self.0.registry.find(guest)?)
    }

    pub fn disks(&self, guest: &str) -> Result<Vec<Disk>> {
        view::disks(&self.0, &self.0.registry.find(guest)?)
    }

    pub fn vifs(&self, guest: &str) -> Result<Vec<Vif>> {
        view::vifs(&self.0, &self.0.registry.find(guest)?)
    }

    /// Writes a config with the devices, backends and MAC addresses that the guest has at present.
    pub fn config(&self, guest: &str) -> Result<String> {
        let mut record = self.0.registry.find(guest)?;
        provision::read_secrets(&self.0, &mut record)?;
        Ok(view::config(&self.0, record))
    }

    pub fn config_without_secrets(&self, guest: &str) -> Result<String> {
        Ok(view::config(&self.0, self.0.registry.find(guest)?))
    }

    /// Lists the devices of all guests.
    pub fn frontends(&self) -> Vec<crate::Frontends> {
        self.0.registry.table().newest().flat_map(crate::frontends::of).collect()
    }

    /// Names the guests that have a volume as a disk.
    pub fn users_of(&self, backend: DomId, volume: &str) -> Vec<String> {
        let table = self.0.registry.table();
        table.reservations.users(backend, volume).map(|(guest, _)| guest.into()).collect()
    }

    /// Returns the serial number of a guest's newest run, also if that has ended lately.
    pub fn latest_run(&self, guest: &str) -> Result<u64> {
        self.0.registry.table().find_run(guest).ok_or_else(|| Error::NoSuchGuest(guest.into()))
    }

    /// Keeps the private files of a config that has been stored from every guest.
    pub fn close_private_files(&self, config: &Config) -> Result<()> {
        private::close_files(&self.0, config)
    }

    /// Lists the private applications in the configs of all guests.
    pub fn private_applications(&self) -> Vec<Application> {
        self.0.registry.table().newest().flat_map(|it| it.guest.config.private.clone()).collect()
    }

    /// Returns the serial number of the VM with a name such as `private/web/keys`, if it is one.
    pub fn private_run(&self, vm: &str) -> Option<Result<u64>> {
        let (guest, name) = split_private_name(vm)?;
        let serial = |it: Record| Ok(it.run.private[private::find(&it, name)?].domain.serial);
        Some(self.0.registry.find(guest).and_then(serial))
    }

    pub fn previous_run(&self, guest: &str) -> Result<u64> {
        self.latest_run(guest)?;
        let previous = self.0.registry.table().find_previous_run(guest);
        previous.ok_or_else(|| Error::NoPreviousRun(guest.into()))
    }

    /// The default console is the serial port of a guest that has one.
    pub fn console(&self, run: u64, kind: Option<ConsoleType>) -> Result<RunConsole> {
        view::console(&self.0, run, kind)
    }

    /// Returns `None` if the run has not ended by the end of the wait.
    pub fn wait_for_exit(&self, guest: &str, query: WaitQuery) -> Result<Option<Exit>> {
        let serial = query.serial.map_or_else(|| self.latest_run(guest), Ok)?;
        let exit = self.0.registry.wait_for(serial, poll_deadline(query.wait_ms), |table| {
            let exit = table.exits.get(serial).cloned();
            match table.get(serial) {
                Some(record) if record.run.phase != Phase::Preserved => None,
                Some(_) => exit.map(Ok),
                None => Some(exit.ok_or_else(|| Error::NoSuchGuest(guest.into()))),
            }
        });
        exit.transpose()
    }
}
