//! What each Linux service VM is told about its host.

use serde::Serialize;
use vm_settings::{AuditTarget, BlkBack, NetBack, Nic, Privilege, Settings, Toolstack, Upgrade};
use xen_abi::Class;
use xoar_config::{Host, Service};

use crate::edition::Edition;
use crate::{Authority, Error, Image, Options, audit, initrd, policy};

/// A host, and each of its service VMs' images in the same order.
pub struct Context<'a> {
    pub host: &'a Host,
    pub images: &'a [Image],
    pub options: &'a Options,
    pub edition: &'a Edition,
}

/// How many of its NICs a VM uses.
fn nics(vm: &Service) -> usize {
    if vm.is_bond { vm.devices.len() } else { vm.devices.len().min(1) }
}

impl Context<'_> {
    /// The archive with `vm`'s `/settings.json`.
    pub fn archive(&self, vm: &Service) -> Result<String, Error> {
        Ok(match vm.class {
            Class::NetBack => self.wrap(vm, self.netback(vm)),
            Class::Nic => self.wrap(vm, self.nic(vm)),
            Class::Toolstack => self.wrap(vm, self.toolstack(vm)?),
            Class::BlkBack => self.wrap(vm, self.blkback(vm)),
            // No other class has settings of its own.
            _ => self.wrap(vm, BlkBack::default()),
        })
    }

    fn wrap(&self, vm: &Service, service: impl Serialize) -> String {
        let settings = Settings {
            version: vm_settings::VERSION,
            host: self.host.name.clone(),
            name: vm.name.value.clone(),
            restart: vm.restart.as_ref().map(|restart| restart.mode),
            service,
        };
        initrd::settings(&serde_json::to_string(&settings).expect("plain data always encodes"))
    }

    fn host_toolstack(&self) -> u16 {
        self.host.services.iter().find(|vm| vm.host).map_or(0, |vm| self.host.domid(vm))
    }

    fn netback(&self, vm: &Service) -> NetBack {
        NetBack {
            bridges: vm.bridges.clone(),
            nics: nics(self.host.nic_vm(vm).unwrap_or(vm)),
            nic_vm: self.host.nic_vm(vm).map(|nic_vm| self.host.domid(nic_vm)),
            reservations: self.host.reservations(vm),
            host_toolstack: self.host_toolstack(),
        }
    }

    fn nic(&self, vm: &Service) -> Option<Nic> {
        let netback = self.host.netback_of(vm)?;
        let bridges = netback.bridges.clone();
        Some(Nic { netback: self.host.domid(netback), nics: nics(vm), bridges })
    }

    fn blkback(&self, vm: &Service) -> BlkBack {
        let delegates =
            self.host.of_class(Class::Toolstack).filter(|it| vm.is_delegated_to(&it.name));
        let quotas = delegates.map(|it| (it.name.value.clone(), it.disk_quota)).collect();
        BlkBack { quotas, overcommit: vm.overcommit }
    }

    fn toolstack(&self, vm: &Service) -> Result<Toolstack, Error> {
        let management = vm.management.clone().ok_or_else(|| {
            let help =
                format!("add 'toolstack={},address=...' to management in host.cfg", *vm.name);
            vm.name.span.error("this Toolstack has no address", help)
        })?;
        let shared = |class| class < Class::NetBack;
        let known = self.host.services.iter().zip(self.images).filter(|(other, _)| {
            vm.host
                || shared(other.class)
                || other.is_delegated_to(&vm.name)
                || *other.name == *vm.name
        });
        let earlier =
            self.host.of_class(Class::Toolstack).take_while(|other| *other.name != *vm.name);
        let authority = Authority::create(&self.options.credentials, &self.host.name, &vm.name)?;
        Ok(Toolstack {
            slot: earlier.count() as u8,
            host_toolstack: self.host_toolstack(),
            management,
            tls: authority.server()?,
            clients: authority.clients()?,
            serial_admin: vm.host && self.host.serial_admin,
            audit: if vm.host { self.audit()? } else { None },
            image: self.edition.image.name.clone(),
            updates: self.edition.updates.clone().filter(|_| vm.host),
            services: (known.map(|(vm, image)| self.describe(vm, Some(image))))
                .chain(self.host.qemu.iter().map(|vm| self.describe(vm, None)))
                .collect::<Result<_, _>>()?,
            qemu_mib: self.host.qemu.as_ref().map(|vm| *vm.memory_mib),
        })
    }

    fn describe(&self, vm: &Service, image: Option<&Image>) -> Result<vm_settings::Service, Error> {
        let privileges = flask_policy::privileges(&policy::vm(vm)).into_iter();
        let upgrade = match (vm.class, image) {
            (class, Some(image)) if class.is_driver() => Some(Upgrade {
                command_line: image.command_line(vm),
                settings_archive: self.archive(vm)?,
            }),
            _ => None,
        };
        Ok(vm_settings::Service {
            name: vm.name.value.clone(),
            class: vm.class.name().into(),
            devices: vm.devices.iter().map(|device| device.to_string()).collect(),
            nic_vm: self.host.nic_vm(vm).map(|nic_vm| nic_vm.name.value.clone()),
            delegated_to: vm.delegations.iter().map(|name| name.value.clone()).collect(),
            privileges: privileges
                .map(|p| Privilege { hypercall: p.hypercall.into(), reason: p.reason })
                .collect(),
            upgrade,
        })
    }

    fn audit(&self) -> Result<Option<AuditTarget>, Error> {
        match (&self.options.audit, &self.host.audit) {
            (None, Some(setting)) => Ok(Some(audit::target(setting)?)),
            (given, _) => Ok(given.clone()),
        }
    }
}
