//! Keeps the volume of the updates, on the first BlkBack of the host's Toolstack, and notes each
//! change to it in the audit log. It trusts its settings and the boot medium's report.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use host_update::Error::{ForeignVolume, NotOnTrial, OnTrial};
use host_update::{Formats, Head, Image, Label, PublicKey, Reason, Report, Running};
use host_update::{Slots, Status, VOLUME_BYTES, Volume};
use linux_agent::log;
use volumes::UPDATES;
use xen_abi::sys;
use xoar_api::body::Body;
use xoar_api::{ErrorKind, Fault, HostImage, PowerAction, RunningImage, Update, UpdateQuery};
use xoar_guests::sync::Monitor;

use super::describe;
use super::error::Error::{Busy, NoMedium};
use super::trial::Trial;
use crate::error::{Error, Result};
use crate::power::{DEFAULT_GRACE, Power};
use crate::state::volume::RETRY;
use crate::storage::catalog::Catalog;
use crate::vm::{Trouble, Vm};

pub struct Images {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    /// Only the host's Toolstack has this, and only if a boot medium has started the host.
    boot: Option<Boot>,
    trial: Trial,
    /// Is locked while the disk is read or written. It is `None` until there is a volume.
    volume: Monitor<Option<Volume>>,
    /// Is a copy for those who must not wait. It is `None` until the disk has been read.
    slots: Monitor<Option<Slots>>,
    receiving: Mutex<()>,
}

struct Boot {
    id: String,
    report: Report,
    running: Running,
    trial_length: Duration,
    key: PublicKey,
    label: Label,
}

impl Images {
    pub fn new(vm: &Arc<Vm>, catalog: &Arc<Catalog>) -> Result<Self> {
        let report = Report::parse(&std::fs::read_to_string("/proc/cmdline")?);
        let id = hex::encode(vm.xen().host()?.boot_id);
        let boot = report.zip(vm.settings().updates.clone()).map(|(report, settings)| {
            let name = vm.settings().image.clone();
            let image = Image { name, formats: Formats(settings.formats) };
            Boot {
                id,
                report,
                running: Running { host: vm.host_name().into(), image },
                trial_length: Duration::from_secs(settings.trial_s.into()),
                key: PublicKey { modulus: settings.modulus, exponent: settings.exponent },
                label: Label::new(&settings.label_token),
            }
        });
        let on_trial = boot.as_ref().filter(|boot| boot.report.is_trial);
        let trial = Trial::new(vm, on_trial.map(|boot| boot.trial_length))?;
        let (volume, slots, receiving) = Default::default();
        Ok(Self { vm: vm.clone(), catalog: catalog.clone(), boot, trial, volume, slots, receiving })
    }

    fn boot(&self) -> Result<&Boot> {
        self.vm.require_host_controls("see or change the host's images")?;
        Ok(self.boot.as_ref().ok_or(NoMedium)?)
    }

    /// Never waits for the disk.
    pub fn running(&self) -> RunningImage {
        let slots = self.slots.lock();
        let latest = slots.as_ref().and_then(|slots| slots.all().next());
        RunningImage {
            name: self.vm.settings().image.clone(),
            medium: self.boot.as_ref().map(|boot| boot.report.medium.name.clone()),
            trial_left_s: self.trial.left().map(|left| left.as_secs()),
            given_up: latest.and_then(|(_, image, status)| describe::given_up(image, status)),
        }
    }

    pub fn list(&self) -> Result<Vec<HostImage>> {
        let boot = self.boot()?;
        if self.slots.lock().is_none() {
            self.open(&mut self.volume.lock(), false)?;
        }
        Ok(describe::images(self.slots.lock().get_or_insert_default(), &boot.report))
    }

    pub fn receive(&self, query: UpdateQuery, mut body: Body) -> Result<Update> {
        let boot = self.boot()?;
        let _receiving = self.receiving.try_lock().map_err(|_| Busy)?;
        let head = Head::read(&mut body.bytes, &boot.key)?;
        boot.running.admit(head.manifest(), query.convert)?;
        if self.trial.left().is_some() {
            return Err(OnTrial(boot.running.image.name.clone()).into());
        }
        self.with_volume(true, |volume| match query.check {
            true => Ok(()),
            false => volume.store(&head, body.bytes, boot.report.slot),
        })?;
        Ok(Update { image: head.manifest().image.name.clone(), trial_s: head.manifest().trial_s })
    }

    /// Makes the running update the one that the host boots. It can be repeated.
    pub fn confirm(&self, name: &str) -> Result<()> {
        if name != self.boot()?.running.image.name || !self.end_trial(Status::Good)? {
            return Err(NotOnTrial(name.into()).into());
        }
        self.trial.pass()
    }

    /// Keeps an update from booting again. If it is the one that runs, it runs on until then.
    pub fn withdraw(&self, name: &str) -> Result<()> {
        let Boot { running, report, .. } = self.boot()?;
        let withdraw = |slots: &mut Slots| {
            slots.withdraw(name)?;
            // A trial always ends in its fallback, so nothing is gained by refusing that.
            match self.trial.left() {
                Some(_) => Ok(()),
                None => running.admit_successor(slots.next().unwrap_or(&report.medium)),
            }
        };
        let done = self.with_volume(false, |volume| volume.change(withdraw))?;
        Ok(done.ok_or_else(|| host_update::Error::NoSuchUpdate(name.into()))?)
    }

    /// Reads the volume as soon as the disk answers, so that this boot's outcome is written down.
    pub fn settle(&self) {
        let mut trouble = Trouble::default();
        while self.boot.is_some() {
            let Err(error) = self.open(&mut self.volume.lock(), false) else { return };
            trouble.report(format!("cannot read the host's updates: {error}"));
            std::thread::sleep(RETRY);
        }
    }

    /// Reboots the host in order if its trial runs out. Should that stall, Xen resets it.
    pub fn enforce_trial(&self, power: &Arc<Power>) {
        let Some(boot) = self.boot.as_ref().filter(|_| self.trial.runs_out()) else { return };
        if let Err(error) = self.end_trial(Status::GivenUp(Reason::Unconfirmed)) {
            log!("cannot write down the end of the trial: {error}");
        }
        if self.slots.lock().as_ref().is_some_and(|slots| boot.is_confirmed(slots)) {
            return;
        }
        log!("xoar: image {} is not confirmed, so the host falls back", boot.running.image.name);
        let grace_ms = Some(DEFAULT_GRACE.min(boot.trial_length / 4).as_millis() as u64);
        match power.begin(xoar_api::Power { action: PowerAction::Reboot, grace_ms, force: true }) {
            Ok(reboot) => reboot(),
            Err(error) => log!("cannot reboot the host in order: {error}"),
        }
    }

    /// Says whether the running update has that status afterwards.
    fn end_trial(&self, verdict: Status) -> Result<bool> {
        let Some(slot) = self.boot()?.report.slot else { return Ok(false) };
        let end = |volume: &mut Volume| volume.change(|slots| Ok(slots.end_trial(slot, verdict)));
        Ok(self.with_volume(false, end)? == Some(true))
    }

    /// Returns `None` if there is no volume, and `create` is not set.
    fn with_volume<R>(
        &self,
        create: bool,
        work: impl FnOnce(&mut Volume) -> std::result::Result<R, host_update::Error>,
    ) -> Result<Option<R>> {
        let mut volume = self.volume.lock();
        self.open(&mut volume, create)?;
        let Some(volume) = volume.as_mut() else { return Ok(None) };
        let before = volume.slots().clone();
        let outcome = work(volume);
        self.publish(&before, volume.slots());
        Ok(Some(outcome?))
    }

    /// Opens the volume unless it is open. The slots are known afterwards.
    fn open(&self, volume: &mut Option<Volume>, create: bool) -> Result<()> {
        let boot = self.boot()?;
        let mut open = || {
            if volume.is_some() || !self.exists()? && !create {
                return Ok(());
            }
            let disk = self.catalog.attach_or_create(UPDATES, VOLUME_BYTES)?;
            let mut opened = Volume::open(disk.file().try_clone()?, boot.label.clone())?;
            let before = opened.slots().clone();
            opened.change(|slots| {
                slots.settle(&boot.id, &boot.report, &boot.running.image);
                Ok(())
            })?;
            // This Toolstack may have been restarted between the two steps of a confirmation.
            if boot.is_confirmed(opened.slots()) {
                self.trial.pass()?;
            }
            self.publish(&before, volume.insert(opened).slots());
            // While it is attached, BlkBack lets nobody delete it or write to it.
            disk.keep_attached();
            Result::Ok(())
        };
        open().map_err(|error| error.about(format_args!("volume {UPDATES}")))?;
        self.slots.lock().get_or_insert_default();
        Ok(())
    }

    fn exists(&self) -> Result<bool> {
        let backend = self.catalog.first_backend(None);
        match backend.and_then(|backend| self.catalog.find(backend.domain.id, UPDATES)) {
            Ok(Some(found)) if found.bytes != VOLUME_BYTES => Err(Error::from(ForeignVolume)),
            Ok(found) => Ok(found.is_some_and(|found| found.complete)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Records each update that has arrived or has been given up. Xen records the other steps.
    fn publish(&self, before: &Slots, now: &Slots) {
        for (_, image, status) in now.all().filter(|it| !before.all().any(|old| old == *it)) {
            let news = match status {
                Status::New => format!("{} received", image.name),
                Status::GivenUp(_) => format!("{} given up: {}", image.name, status.word()),
                Status::Tried | Status::Started | Status::Good => continue,
            };
            log!("xoar: image {news}");
            if let Err(errno) = self.vm.xen().audit_note(sys::XOAR_AUDIT_update, &news) {
                log!("audit: Xen did not add a record: {errno}");
            }
        }
        *self.slots.lock() = Some(now.clone());
    }
}

impl Boot {
    fn is_confirmed(&self, slots: &Slots) -> bool {
        self.report.slot.and_then(|slot| slots.status(slot)) == Some(Status::Good)
    }
}
