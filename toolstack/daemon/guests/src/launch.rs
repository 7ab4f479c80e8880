//! Starts a run of a guest, wholly or not at all. All that can be checked is checked before a
//! domain is made. `lifecycle.rs` lists the steps.

use builder_protocol::{Headroom, Kind, Request, Traits};
use xen_abi::DomId;
use xoar_api::MoveState;
use xoar_config::{Disk, Format, GuestType};

use crate::arrival::Arrival;
use crate::context::Context;
use crate::device::{Bus, Device, Slot, Usage, random_uuid};
use crate::domain::Domain;
use crate::error::{Error, Result};
use crate::guest::{Config, Guest};
use crate::host::{BootFiles, PATIENCE, Payload};
use crate::lifecycle::{Moving, Phase, Record, Run, Spare};
use crate::provision::Provision;
use crate::resolve::{self, Wanted};
use crate::room::Room;
use crate::shim::DomainSize;
use crate::xenbus::Readiness;
use crate::{cd, gate, handover, link, manifests, private, qemu, shares, shim};

/// A run that is to be started. The caller holds the lock on the guest's name.
pub struct Launch<'a> {
    cx: &'a Context,
    config: Config,
    devices: Vec<Wanted>,
    provision: Provision<'a>,
    paused: bool,
    /// The run that this one is a restart of.
    replaces: Option<&'a Run>,
    spare: Option<Box<Spare>>,
}

impl<'a> Launch<'a> {
    /// Launches a guest from its config.
    pub fn create(cx: &'a Context, config: Config, paused: bool) -> Result<Record> {
        Self { paused, ..Self::new(cx, config) }.run()
    }

    pub fn spare(cx: &'a Context, config: Config, spare: Spare) -> Result<Record> {
        Self { spare: Some(spare.into()), ..Self::new(cx, config) }.run()
    }

    fn new(cx: &'a Context, config: Config) -> Self {
        let (devices, paused, replaces, spare) = Default::default();
        Self { cx, config, devices, provision: Provision::new(cx), paused, replaces, spare }
    }

    /// Launches the next run of a guest whose domains are gone. Its devices keep their backends,
    /// unless it has been given a new config.
    pub fn restart(cx: &'a Context, old: &'a Record) -> Result<Record> {
        let replaces = Some(&old.run);
        if old.run.is_outdated
            && let Some(config) = cx.host.stored.config(old.name())?
        {
            // A volume may have moved to another vdev, where the old run would stand in its way.
            cx.registry.table().reservations.release(old.name());
            return Self { replaces, ..Self::new(cx, config) }.run();
        }
        let devices = Vec::from_iter(old.devices().map(|(device, backend)| Wanted {
            device: device.clone(),
            candidates: vec![backend],
            path: None,
        }));
        Self { devices, replaces, ..Self::new(cx, old.guest.config.clone()) }.run()
    }

    /// Makes the record and the empty domain of a guest that a Mover is to fill.
    pub fn arrive(cx: &'a Context, config: Config, arrival: &Arrival) -> Result<Record> {
        Self::new(cx, config).run_with(|launch| launch.prepare_for(arrival))
    }

    fn run(self) -> Result<Record> {
        self.run_with(Self::take_steps)
    }

    fn run_with(mut self, steps: impl FnOnce(&mut Self) -> Result<Record>) -> Result<Record> {
        if self.config.transaction.is_some() && self.config.member.is_none() {
            return Err(Error::OutsideTransaction(self.config.name));
        }
        let launched = steps(&mut self);
        if launched.is_err()
            && let Err(error) = self.undo()
        {
            let name = &self.config.name;
            self.cx.host.observer.log(format_args!("cannot undo the create of {name}: {error}"));
        }
        launched.inspect_err(|_| self.provision.undo(&self.config.name))
    }

    fn take_steps(&mut self) -> Result<Record> {
        let cx = self.cx;
        let qemu_mib = qemu::memory_mib(cx, &self.config)?;
        self.reserve_memory(self.config.memory(), qemu_mib)?;
        private::reserve(cx, &self.config)?;
        self.resolve_devices()?;
        let backends = self.place_devices()?;
        let name = &self.config.name;

        let has_writer = |backend, volume: &str| {
            cx.registry.table().reservations.users(backend, volume).next().is_some_and(|it| it.1)
        };
        let files = cx.host.volumes.open_boot_files(&self.config, false, &has_writer)?;
        let size = shim::domain_size(&self.config, files.as_ref())?;
        let (domain_mib, shim_mib) = (size.memory_mib, size.memory_mib - self.config.memory());
        if shim_mib > 0 {
            let about = format_args!("with {shim_mib} MiB for the PV shim");
            self.reserve_memory(domain_mib, qemu_mib).map_err(|error| error.about(about))?;
        }

        // A launch that a restart of the Toolstack has cut short may have left a domain.
        cx.host.builder.abort_stale_build()?;
        cx.destroy(&cx.orphans(name)?, PATIENCE)?;
        let qemu = qemu_mib.map(|mib| qemu::build(cx, &self.config, mib)).transpose()?;
        let domain = self.build(size, files)?;
        let mut record = self.new_record(domain, total_mib(domain_mib, qemu_mib), shim_mib)?;
        self.equip(&mut record, backends)?;
        record.run.qemu = qemu.map(|qemu| qemu::link(cx, &record, qemu, |_| true)).transpose()?;
        plug(cx, &record, |_| true)?;
        private::start(cx, &mut record)?;
        qemu::start(cx, &record)?;

        if !self.paused {
            cx.registry.save(&record)?;
            cx.host.xen.unpause(domain.id)?;
        }
        record.run.phase = Phase::Running;
        cx.registry.save(&record).map(|()| record)
    }

    fn prepare_for(&mut self, arrival: &Arrival) -> Result<Record> {
        let (cx, layout) = (self.cx, arrival.layout);
        let memory_mib = self.config.memory().saturating_add(layout.extra_mib);
        let qemu_mib = qemu::memory_mib(cx, &self.config)?;
        self.reserve_memory(memory_mib, qemu_mib)?;
        if !arrival.awaits_disks {
            private::reserve(cx, &self.config)?;
        }
        self.provision.awaits_volumes = arrival.awaits_disks;
        let is_coming = |disk: &mut Disk| arrival.awaits_disks && disk.format != Format::Empty;
        for disk in self.config.disks.extract_if(.., is_coming) {
            self.devices.push(resolve::coming_disk(&cx.services, &disk)?);
        }
        self.resolve_devices()?;
        let vifs = self.devices.iter_mut().filter(|wanted| wanted.device.bus() == Bus::Vif);
        vifs.zip(&layout.vifs).for_each(|(wanted, devid)| wanted.device.devid = *devid);
        let backends = self.place_devices()?;

        cx.destroy(&cx.orphans(&self.config.name)?, PATIENCE)?;
        let seen_mib = layout.seen_mib.max(self.config.memory());
        let size = DomainSize { memory_mib, headroom_mib: seen_mib - self.config.memory() };
        let qemu = qemu_mib.map(|mib| qemu::build(cx, &self.config, mib)).transpose()?;
        let kind = if qemu.is_some() { Kind::Hvm } else { Kind::Pvh };
        let request = Request::HandOver(self.domain(size, kind)?, arrival.mover);
        let domain = Domain::from(&cx.host.xen.info(cx.host.builder.build_for_move(request)?)?);
        let mut record =
            self.new_record(domain, total_mib(memory_mib, qemu_mib), layout.extra_mib)?;
        let moving = Some(Moving { id: arrival.id.into(), state: MoveState::Receiving });
        let (phase, is_outdated) = (Phase::Arriving, arrival.is_outdated);
        record.run = Run { phase, seen_mib, moving, is_outdated, ..record.run };
        self.equip(&mut record, backends)?;
        if let Some(qemu) = qemu {
            let was_emulated = |Slot(bus, number)| match bus {
                Bus::Vbd => layout.emulated_disks.contains(&number),
                Bus::Vif => layout.emulated_vifs.contains(&number),
            };
            record.run.qemu = Some(qemu::link(cx, &record, qemu, was_emulated)?);
            cx.introduce(qemu, &[])?;
            cx.host.xen.unpause(qemu.id)?;
        }
        cx.registry.save(&record).map(|()| record)
    }

    /// Returns the backend of each device, also of those that it adds.
    fn place_devices(&mut self) -> Result<Vec<DomId>> {
        let (cx, name) = (self.cx, &self.config.name);
        handover::require_here(cx, name, self.devices.iter().filter_map(|it| it.device.volume()))?;
        let placed = self.devices.iter().map(|wanted| link::place(cx, name, wanted));
        let mut backends = placed.collect::<Result<Vec<_>>>()?;
        self.provision.complete(&mut self.config, &mut self.devices, &mut backends)?;
        for (wanted, backend) in self.devices.iter().zip(&backends) {
            let admit = |volume| cx.host.volumes.admit(&self.config, *backend, volume);
            wanted.device.volume().map_or(Ok(()), admit)?;
        }
        self.config.uuid = Some(self.config.uuid.map_or_else(random_uuid, Ok)?);
        Ok(backends)
    }

    /// Gives a new domain its schedule, its links and its Gate.
    fn equip(&self, record: &mut Record, backends: Vec<DomId>) -> Result<()> {
        let (cx, domain) = (self.cx, record.run.domain);
        shares::start(cx, domain.id, &self.config)?;
        for (wanted, backend) in self.devices.iter().zip(backends) {
            let backend = link::link_device(cx, &self.config.name, domain, wanted, backend)?;
            record.add_device(&wanted.device, backend);
            manifests::note(cx, record, &wanted.device)?;
        }
        gate::start(cx, record)
    }

    fn reserve_memory(&self, domain_mib: u32, qemu_mib: Option<u32>) -> Result<()> {
        let (cx, name, asked_mib) = (self.cx, &self.config.name, total_mib(domain_mib, qemu_mib));
        cx.require_open()?;
        let vifs = self.config.vifs.iter().flat_map(|vif| &vif.manifest);
        let mut all = vifs.chain(self.devices.iter().flat_map(|it| it.device.manifest()));
        let has_gate = all.any(|manifest| manifest.rules.has_names());
        let asked_mib = asked_mib + if has_gate { gate::MEMORY_MIB.into() } else { 0 };
        let asked_mib = asked_mib + private::memory_mib(&self.config);
        let room = Room::new(cx.services.toolstack(), &cx.host.xen.host()?);
        let reservations = &mut cx.registry.table().reservations;
        room.check(
            reservations.usage_of_others(name),
            name,
            asked_mib,
            self.config.max_vcpu_count(),
        )?;
        reservations.set_memory(name, asked_mib);
        Ok(())
    }

    /// Takes the disks and vifs out of the config, but for its CD drives. That of a restart has
    /// nothing else left.
    fn resolve_devices(&mut self) -> Result<()> {
        let Context { services, store, .. } = self.cx;
        for disk in self.config.disks.extract_if(.., |disk| disk.format != Format::Empty) {
            self.devices.push(self.provision.disk(&disk)?);
        }
        cd::add_drives(&mut self.config, &self.devices);
        for (devid, vif) in (0..).zip(std::mem::take(&mut self.config.vifs)) {
            self.devices.push(resolve::vif(services, store, &vif, devid)?);
        }
        Ok(())
    }

    fn build(&self, size: DomainSize, files: Option<BootFiles>) -> Result<Domain> {
        let (config, builder) = (&self.config, &self.cx.host.builder);
        let kind = match (config.kind, &files) {
            (GuestType::Hvm, _) if config.nvram().is_some() => Kind::HvmUefi,
            (GuestType::Hvm, _) => Kind::Hvm,
            (GuestType::Pvh, Some(_)) => Kind::Pvh,
            (GuestType::Pvh, None) => Kind::PvhGrub,
            (GuestType::Pv, Some(_)) => Kind::Pv,
            (GuestType::Pv, None) => Kind::PvGrub,
        };
        let domain = self.domain(size, kind)?;
        let id: DomId = match files {
            Some(BootFiles { kernel_name, mut kernel, mut ramdisk, .. }) => {
                let payload = Payload {
                    kernel_name: &kernel_name,
                    kernel: Some(&mut *kernel),
                    ramdisk: ramdisk.as_mut().map(|ramdisk| &mut **ramdisk as _),
                    cmdline: config.cmdline.as_deref().unwrap_or_default(),
                };
                let id = builder.build(domain, payload)?;
                kernel.finish()?;
                ramdisk.as_mut().map_or(Ok(()), |ramdisk| ramdisk.finish())?;
                id
            }
            None => {
                let asked = self.devices.iter().filter(|it| it.device.usage() == Usage::Asked);
                let vdevs = asked.filter_map(|wanted| wanted.device.vdev());
                let script =
                    if config.bootloader { config.grub_script(vdevs) } else { String::new() };
                builder.build(domain, Payload { cmdline: &script, ..Payload::default() })?
            }
        };
        Ok(Domain::from(&self.cx.host.xen.info(id)?))
    }

    fn domain(&self, size: DomainSize, kind: Kind) -> Result<builder_protocol::Guest<'_>> {
        let config = &self.config;
        let (name, memory_mib, vcpus) = (&config.name, size.memory_mib, config.max_vcpu_count());
        let headroom =
            Headroom { memory_mib: size.headroom_mib, vcpus: vcpus - config.vcpu_count() };
        Ok(builder_protocol::Guest {
            name,
            memory_mib,
            vcpus,
            kind,
            headroom,
            traits: self.traits()?,
        })
    }

    fn traits(&self) -> Result<Traits> {
        let Config { uuid, pc, clock, .. } = &self.config;
        // Only a zone's offset depends on the date.
        let now_ns = if clock.zone.is_some() { self.cx.host.xen.host()?.wallclock_ns } else { 0 };
        Ok(Traits {
            uuid: uuid.unwrap_or_default().into_bytes(),
            viridian: pc.as_ref().map_or(0, |pc| pc.viridian),
            time_offset: clock.offset_at((now_ns / 1_000_000_000) as i64),
        })
    }

    fn new_record(&self, domain: Domain, memory_mib: u64, shim_mib: u32) -> Result<Record> {
        let run = Run {
            domain,
            phase: Phase::Starting,
            backends: Vec::new(),
            memory_mib: memory_mib + private::memory_mib(&self.config),
            shim_mib,
            seen_mib: self.config.max_memory(),
            started_ns: self.cx.host.xen.host()?.uptime_ns,
            qemu: None,
            gate: None,
            gate_failures: Default::default(),
            private: Vec::new(),
            has_new_rules: false,
            refusals: None,
            hotplug: None,
            adjusting: None,
            replaces: self.replaces.map(|old| old.domain.serial),
            short_runs: self.replaces.map_or(0, |old| old.short_runs),
            reboot_asked_at: None,
            is_outdated: false,
            moving: None,
            may_suspend: false,
            spare: self.spare.clone(),
        };
        Ok(Record { guest: Guest { config: self.config.clone(), devices: Vec::new() }, run })
    }

    /// Erases the new run's record if it has one, which makes orphans of its domains. XenStore
    /// removes their nodes, and Xen their links.
    fn undo(&self) -> Result<()> {
        let (cx, name) = (self.cx, &self.config.name);
        let newest = cx.registry.table().runs(name).next_back().cloned();
        if let Some(record) = newest.filter(|record| record.run.phase == Phase::Starting) {
            cx.registry.forget(&record)?;
        }
        cx.destroy(&cx.orphans(name)?, PATIENCE)
    }
}

/// Fills the guest's home in XenStore, and waits until the backends have accepted the devices
/// that are `wanted`.
pub fn plug(cx: &Context, record: &Record, wanted: impl Fn(&Device) -> bool) -> Result<()> {
    let domain = record.run.domain;
    let firmware = record.guest.config.pc.iter().flat_map(qemu::firmware_nodes);
    let nodes =
        shares::nodes(record).chain(firmware.map(|(node, value)| (node.into(), value.into())));
    cx.introduce(domain, &Vec::from_iter(nodes.map(|(node, value)| (node, value.into()))))?;
    let devices =
        || record.devices().filter(|it| wanted(it.0) && qemu::guest_has_frontend(record, it.0));
    for (device, backend) in devices() {
        let plugged = cx.ends(domain, device, backend).plug(&qemu::guests_frontend(record, device));
        plugged.map_err(|error| error.about(device))?;
    }
    for (device, backend) in devices() {
        let accepted = cx.ends(domain, device, backend).wait_until(Readiness::Accepted, PATIENCE);
        accepted.map_err(|error| error.about(device))?;
    }
    Ok(())
}

fn total_mib(domain_mib: u32, qemu_mib: Option<u32>) -> u64 {
    u64::from(domain_mib) + u64::from(qemu_mib.unwrap_or(0))
}
