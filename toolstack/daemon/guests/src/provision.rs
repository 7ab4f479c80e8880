//! The volumes that a launch makes for its guest: clones of `base=`, the UEFI variables, and the
//! seed for cloud-init. The first two stay, unless that launch fails. The seed goes with the guest.
//!
//! A seed is reserved before it is made, so one that no guest has reserved is a leftover.

use cloud_seed::Instance;
use vm_settings::qemu::NVRAM_BYTES;
use xen_abi::{Class, DomId};
use xoar_config::{Cloud, Disk, Secrets};

use crate::context::Context;
use crate::device::{Device, Kind, NVRAM_DEVID, SEED_PREFIX, Usage, VOLUME_DIGITS};
use crate::device::{free_vdev, is_temporary, made_up_name};
use crate::error::{Error, Result};
use crate::guest::Config;
use crate::lifecycle::Record;
use crate::resolve::{self, Wanted};
use crate::{link, private};

/// Remembers what it has made. The caller holds the lock on the guest's name.
pub struct Provision<'a> {
    cx: &'a Context,
    made: Vec<(DomId, String)>,
    /// Whether the guest is migrating here, and brings its UEFI variables along.
    pub awaits_volumes: bool,
}

impl<'a> Provision<'a> {
    pub fn new(cx: &'a Context) -> Self {
        Self { cx, made: Vec::new(), awaits_volumes: false }
    }

    /// Resolves a disk, and first clones its volume if need be.
    pub fn disk(&mut self, disk: &Disk) -> Result<Wanted> {
        let host = &self.cx.host;
        if let Some(base) = &disk.base {
            private::require_public(self.cx, base)?;
            let cloned = host.provisioner.clone_base(disk, base);
            self.made.extend(cloned.map_err(|it| it.about(format_args!("disk {}", disk.vdev)))?);
        }
        resolve::disk(&*host.volumes, disk)
    }

    /// Adds the UEFI variables and the seed, if the guest needs and lacks them, to its `devices`
    /// and their `backends`. It takes the secrets out of the config.
    pub fn complete(
        &mut self,
        config: &mut Config,
        devices: &mut Vec<Wanted>,
        backends: &mut Vec<DomId>,
    ) -> Result<()> {
        let lacks = |usage| devices.iter().all(|wanted| wanted.device.usage() != usage);
        let nvram = config.nvram().filter(|_| lacks(Usage::Nvram));
        let cloud = config.cloud.as_ref().filter(|_| lacks(Usage::Seed));
        if nvram.is_none() && cloud.is_none() {
            return Ok(());
        }
        // Beside the guest's first disk they make it depend on no other BlkBack.
        let disks = devices.iter().zip(&*backends).filter(|(it, _)| it.device.volume().is_some());
        let home = match disks.min_by_key(|(wanted, _)| !wanted.device.is_writable_disk()) {
            Some((wanted, backend)) => (*backend, wanted.device.group.clone()),
            None => (self.cx.services.backends(Class::BlkBack, None)?[0].domain.id, String::new()),
        };
        let mut added = Vec::new();
        if let Some(path) = nvram {
            added.push(self.nvram(config, &path, &home).map_err(|it| it.about("nvram"))?);
        }
        if let Some(cloud) = cloud {
            let seed = self.seed(config, cloud, devices, &home);
            added.push(seed.map_err(|error| error.about("the seed for cloud-init"))?);
        }
        backends.extend(added.iter().map(|_| home.0));
        devices.extend(added);
        config.cloud.iter_mut().for_each(|cloud| cloud.secrets = Secrets::default());
        Ok(())
    }

    fn nvram(&mut self, config: &Config, path: &str, home: &(DomId, String)) -> Result<Wanted> {
        let (volume, size) = self.cx.host.provisioner.look_up(home.0, path)?;
        // OVMF would overwrite the start of any other volume.
        if size.is_some_and(|size| size != NVRAM_BYTES) {
            return Err(Error::NotNvram(volume));
        }
        let wanted = self.reserve(config, Kind::disk("nvram", &volume, true), NVRAM_DEVID, home)?;
        if size.is_none() && !self.awaits_volumes {
            self.create(home.0, volume, &vec![0; NVRAM_BYTES as usize])?;
        }
        Ok(wanted)
    }

    fn seed(
        &mut self,
        config: &Config,
        cloud: &Cloud,
        devices: &[Wanted],
        home: &(DomId, String),
    ) -> Result<Wanted> {
        let devices = Vec::from_iter(devices.iter().map(|wanted| &wanted.device));
        let root = devices.iter().find(|it| it.is_writable_disk()).and_then(|it| it.volume());
        let root = root.map(|volume| config.volume_behind(volume));
        let vifs = devices.iter().filter_map(|device| match &device.kind {
            Kind::Vif { mac, ip, .. } => Some((*mac, &ip[..])),
            Kind::Disk { .. } => None,
        });
        let instance = Instance { name: &config.name, root, cloud, vifs: vifs.collect() };
        let content = instance.seed().map_err(Error::Seed)?;

        let volume = made_up_name(SEED_PREFIX, VOLUME_DIGITS)?;
        let (vdev, is_cd) = seed_vdev(config, &devices).ok_or(Error::TooManyDevices)?;
        let mut kind = Kind::disk(&vdev, &volume, false);
        if let Kind::Disk { cdrom, .. } = &mut kind {
            *cdrom = is_cd;
        }
        let wanted = self.reserve(config, kind, Disk::number_of(&vdev)?, home)?;
        self.create(home.0, volume, &content).map(|()| wanted)
    }

    fn reserve(
        &self,
        config: &Config,
        kind: Kind,
        devid: u32,
        (backend, group): &(DomId, String),
    ) -> Result<Wanted> {
        let device = Device { kind, devid, group: group.clone() };
        let wanted = Wanted { device, candidates: vec![*backend], path: None };
        link::place(self.cx, &config.name, &wanted).map(|_| wanted)
    }

    fn create(&mut self, backend: DomId, volume: String, content: &[u8]) -> Result<()> {
        self.cx.host.provisioner.create(backend, &volume, content)?;
        self.made.push((backend, volume));
        Ok(())
    }

    /// Deletes what it has made, unless the guest has it after all.
    pub fn undo(&self, name: &str) {
        self.cx.registry.table().reset_reservations(name);
        for (backend, volume) in &self.made {
            let is_used = self.cx.registry.table().reservations.users(*backend, volume).count() > 0;
            if !is_used {
                self.cx.host.provisioner.discard(*backend, volume);
            }
        }
    }
}

/// Returns a vdev that is free, and whether it is a CD drive. A PC with no PV devices needs one.
fn seed_vdev(config: &Config, devices: &[&Device]) -> Option<(String, bool)> {
    let drives = config.disks.iter().filter_map(|drive| drive.number().ok());
    let disks = devices.iter().filter(|it| it.volume().is_some()).map(|it| it.devid);
    let taken = Vec::from_iter(disks.chain(drives));
    let is_cd = config.pc.as_ref().is_some_and(|pc| !pc.platform_pci);
    let vdevs: Vec<String> = match is_cd {
        true => ["hdd", "hdc", "hdb", "sdg", "sdf", "sde", "sdd"].map(String::from).into(),
        false => {
            ["xvdz".into()].into_iter().chain(('a'..='z').map(|it| format!("xvdz{it}"))).collect()
        }
    };
    free_vdev(vdevs, &taken).map(|vdev| (vdev, is_cd))
}

fn seed_of(record: &Record) -> Option<(DomId, &str)> {
    let (device, backend) = record.devices().find(|(device, _)| device.usage() == Usage::Seed)?;
    Some((backend, device.volume()?))
}

/// Puts the guest's secrets back into its config.
pub fn read_secrets(cx: &Context, record: &mut Record) -> Result<()> {
    let Some((backend, volume)) = seed_of(record) else { return Ok(()) };
    let secrets = cloud_seed::secrets(&cx.host.provisioner.read(backend, volume)?);
    record.guest.config.cloud.get_or_insert_default().secrets = secrets.map_err(Error::Seed)?;
    Ok(())
}

/// Deletes the temporary volumes of a run that is over, but for those that the next run has.
pub fn discard_temporary(cx: &Context, record: &Record) {
    let of = |record: &Record| {
        let volumes = record.devices().filter_map(|(it, backend)| Some((backend, it.volume()?)));
        Vec::from_iter(volumes.filter(|it| is_temporary(it.1)).map(|it| (it.0, it.1.to_owned())))
    };
    let kept = cx.registry.table().successor(record).map(of).unwrap_or_default();
    for (backend, volume) in of(record).into_iter().filter(|it| !kept.contains(it)) {
        cx.host.provisioner.discard(backend, &volume);
    }
}
