//! Creates a guest, wholly or not at all. What can be checked is checked before a domain is made.

use builder_protocol::Kind;
use linux_agent::log;
use xen_abi::DomId;
use xenstore_client::path::home;
use xoar_api::{CreateGuest, Created};
use xoar_config::{GuestType, Source};

use super::ledger::{Domain, Phase, Record};
use super::qemu::guest_name;
use crate::Toolstack;
use crate::builder::{Builder, Image};
use crate::devices::{Ends, Readiness, Wanted};
use crate::error::Result;
use crate::kernel::Form;
use crate::storage::Located;
use crate::store::Store;

/// A guest that is to be started.
pub(super) struct Launch {
    /// Without its disks and vifs.
    pub config: xoar_config::Guest,
    pub devices: Vec<Wanted>,
    pub paused: bool,
    pub replaces: Option<u64>,
    pub short_runs: u32,
}

impl Toolstack {
    pub fn create_guest(&self, request: &CreateGuest) -> Result<Created> {
        let source = Source::new("config", &request.config);
        let checked = xoar_config::Guest::parse(&source, &request.overrides)?;
        let warnings = checked.warnings.iter().map(|w| format!("{}; {}", w.message, w.help));
        let mut config = checked.value;
        config.runnable()?;

        let _claim = self.claims.claim(&config.name);
        if self.ledger.lock().find(&config.name).is_some() {
            return Err(super::name_taken(&config.name));
        }
        self.check_room(&config)?;
        let mut devices = Vec::new();
        for disk in std::mem::take(&mut config.disks) {
            devices.push(self.plan_disk(&disk)?);
        }
        for (devid, vif) in (0..).zip(std::mem::take(&mut config.vifs)) {
            devices.push(self.plan_vif(&vif, devid)?);
        }
        let info = self.launch(Launch {
            config,
            devices,
            paused: request.paused,
            replaces: None,
            short_runs: 0,
        })?;
        Ok(Created { guest: self.describe(&info), warnings: warnings.collect() })
    }

    /// The caller holds the claim on the guest's name.
    pub(super) fn launch(&self, launch: Launch) -> Result<xen_abi::Info> {
        let find = |setting: &str, path: &Option<String>| {
            let found = path.as_deref().map(|path| self.holders(path, None));
            let found = found.transpose().map_err(|error| error.about(setting))?;
            Result::Ok(found.map(|mut holders| holders.remove(0)))
        };
        let kernel = find("kernel", &launch.config.kernel)?;
        let ramdisk = find("ramdisk", &launch.config.ramdisk)?;

        let started = self.build_and_link(&launch, kernel.as_ref(), ramdisk.as_ref());
        let started = started.and_then(|record| self.start(record, launch.paused));
        if started.is_err()
            && let Err(error) = self.discard_unfinished(&launch.config.name)
        {
            log!("cannot undo the create of {}: {error}", launch.config.name);
        }
        started
    }

    fn build_and_link(
        &self,
        launch: &Launch,
        kernel: Option<&Located>,
        ramdisk: Option<&Located>,
    ) -> Result<Record> {
        let Launch { config, devices, replaces, short_runs, .. } = launch;
        // Creates take turns from here, so that each one's checks see the guests before it.
        let mut builder = self.builder.lock();
        self.check_room(config)?;
        for wanted in devices {
            let device = self.predict(wanted)?;
            self.ledger.lock().check_sharing(&device)?;
        }
        let qemu = config.pc.as_ref().map(|_| self.build_qemu(&mut builder, config)).transpose()?;
        let domid = self.build(&mut builder, launch, kernel, ramdisk)?;

        let mut record = Record {
            domid,
            serial: self.xen.info(domid)?.serial,
            phase: Phase::Building,
            config: config.clone(),
            replaces: *replaces,
            started_ns: self.xen.host()?.uptime_ns,
            short_runs: *short_runs,
            ..Record::default()
        };
        for wanted in devices {
            self.place(&mut record, wanted)?;
        }
        record.qemu = qemu.map(|qemu| self.link_qemu(&record, qemu)).transpose()?;
        Ok(record)
    }

    fn build(
        &self,
        builder: &mut Builder,
        Launch { config, devices, .. }: &Launch,
        kernel: Option<&Located>,
        ramdisk: Option<&Located>,
    ) -> Result<DomId> {
        let kind = match (config.kind, kernel) {
            (GuestType::Hvm, _) => Kind::Hvm,
            (GuestType::Pvh, Some(_)) => Kind::Pvh,
            (GuestType::Pvh, None) => Kind::PvhGrub,
            (GuestType::Pv, Some(_)) => Kind::Pv,
            (GuestType::Pv, None) => Kind::PvGrub,
        };
        let (memory_mib, vcpus) =
            (self.domain_memory(config, kernel, ramdisk)?, config.vcpu_count());
        let guest = builder_protocol::Guest { name: &config.name, memory_mib, vcpus, kind };
        let Some(kernel) = kernel else {
            let vdevs = devices.iter().filter_map(|wanted| wanted.device.vdev());
            let settings = config.bootloader.then(|| config.grub_script(vdevs));
            return builder.create_from_firmware(guest, &settings.unwrap_or_default());
        };

        let memory = u64::from(memory_mib) << 20;
        // The shim unpacks a PV kernel inside the guest.
        let form = if kind == Kind::Pv { Form::Raw } else { Form::Unpacked };
        let mut elf = self.open_image(kernel, form, memory)?;
        let mut ramdisk =
            ramdisk.map(|located| self.open_image(located, Form::Raw, memory)).transpose()?;
        let image = Image {
            kernel_name: &kernel.volume.name,
            elf: &mut elf,
            ramdisk: ramdisk.as_mut().map(|content| content as _),
            cmdline: config.cmdline.as_deref().unwrap_or(""),
        };
        builder.create(guest, image)
    }

    /// Links a guest to a backend for one more device, and notes that in memory.
    pub(super) fn place(&self, record: &mut Record, wanted: &Wanted) -> Result<()> {
        let _turn = self.placing.lock();
        let predicted = self.predict(wanted)?;
        self.ledger.lock().check_sharing(&predicted)?;
        self.remember_path(&predicted, wanted.path.as_deref())?;
        record.devices.push(self.link(record.domid, wanted)?);
        self.ledger.lock().records.insert(record.serial, record.clone());
        if let Some(device) = record.devices.last()
            && let Some((volume, true)) = device.volume()
        {
            self.images.lock().forget(device.backend, volume);
        }
        Ok(())
    }

    fn start(&self, mut record: Record, paused: bool) -> Result<xen_abi::Info> {
        let mut store = Store::open()?;
        crate::store::introduce(&mut store, record.domid)?;
        self.attach_console(record.serial)?;
        for vcpu in 0..record.config.vcpu_count() {
            store.write(&format!("{}/cpu/{vcpu}/availability", home(record.domid)), "online")?;
        }
        for device in &record.devices {
            let ends = Ends::of(record.domid, device);
            ends.plug(&mut store, &record.presented(device))
                .map_err(|error| error.about(device))?;
        }
        for device in &record.devices {
            let ends = Ends::of(record.domid, device);
            ends.wait_until(Readiness::Accepted).map_err(|error| error.about(device))?;
        }
        if let (Some(qemu), Some(pc)) = (&record.qemu, &record.config.pc) {
            self.start_qemu(&record, qemu, pc)?;
        }
        if !paused {
            record.phase = Phase::Starting;
            self.save(&record)?;
            self.xen.unpause(record.domid)?;
        }
        record.phase = Phase::Running;
        self.save(&record)?;
        Ok(self.xen.info(record.domid)?)
    }

    /// Destroys every domain of that name that never came to run, with its record.
    pub(super) fn discard_unfinished(&self, name: &str) -> Result<()> {
        let mut unfinished = Vec::new();
        for info in self.domains()? {
            let phase = self.ledger.lock().run_with(info.serial).map(|record| record.phase);
            if info.owner() == Some(self.domid)
                && guest_name(&info) == name
                && matches!(phase, None | Some(Phase::Building | Phase::Starting))
            {
                unfinished.push(Domain::from(&info));
            }
        }
        unfinished.iter().try_for_each(|domain| self.forget(domain.serial))?;
        self.destroy_domains(&unfinished)
    }
}
