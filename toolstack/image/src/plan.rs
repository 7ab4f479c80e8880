//! The boot archive: every service VM's image, and the plan by which the Bootstrapper builds them.

use host_plan::{ArchiveWriter, Firmware, Link, Plan, Qemu, Vm};
use xen_abi::{Class, DomId, Policy};
use xoar_config::{Host, Service};

use crate::edition::Edition;
use crate::settings::Context;
use crate::{Error, Image, Options, Parts, devices, keys, movers, program};

const PCIBACK_MIB: u32 = 4;

pub fn archive(
    host: &Host,
    parts: &Parts,
    options: &Options,
    edition: &Edition,
) -> Result<Vec<u8>, Error> {
    let images = host.services.iter().map(|service| Image::of(service, parts));
    let images: Vec<Image> = images.collect::<Result<_, _>>()?;
    let context = Context { host, images: &images, options, edition };
    let mut writer = ArchiveWriter::default();
    let mut vms = Vec::new();
    for (service, image) in host.services.iter().zip(&images) {
        let settings = if image.linux { context.archive(service)?.into() } else { Vec::new() };
        check_fit(service, image, settings.len())?;
        let (policy, policy_ms) = match &service.restart {
            Some(restart) => (restart.policy, restart.milliseconds),
            None => (Policy::None, 0),
        };
        let delegates = domains(host).filter(|(_, other)| service.is_delegated_to(&other.name));
        vms.push(Vm {
            version: service.version.clone(),
            module: (!image.initrd.is_empty()).then(|| writer.add(&image.initrd)),
            settings,
            command_line: image.command_line(service),
            policy,
            policy_ms,
            vcpus: service.vcpus,
            host: service.host,
            max_guests: service.max_guests.unwrap_or(0),
            max_guest_mib: service.max_guest_memory_mib.unwrap_or(0),
            devices: !service.devices.is_empty(),
            delegates: delegates.map(|(domid, _)| domid).collect(),
            ..plain(&service.name, service.class, *service.memory_mib, image, &mut writer)
        });
    }
    let pciback = program::load(parts, Class::PciBack, &parts.path("bin/pciback")?, &[])?;
    vms.push(Vm {
        module: Some(writer.add(&devices::plan(host, &images, parts)?.encode())),
        ..plain(Class::PciBack.name(), Class::PciBack, PCIBACK_MIB, &pciback, &mut writer)
    });
    let guest_context = flask_policy::GUEST_CONTEXT.into();
    let private_context = flask_policy::PRIVATE_CONTEXT.into();
    let firmware = firmware(parts, &mut writer)?;
    let qemu = host.qemu.as_ref().map(|vm| qemu(vm, parts, &mut writer)).transpose()?;
    let toolstacks = domains(host).filter(|(_, vm)| vm.class == Class::Toolstack);
    let movers = movers::plan(&host.name, toolstacks, parts, options, &mut writer)?;
    let plan =
        Plan { vms, links: links(host), guest_context, private_context, firmware, qemu, movers };
    Ok(writer.finish(&plan, &edition.key, keys::random()?))
}

fn firmware(parts: &Parts, to: &mut ArchiveWriter) -> Result<Firmware, Error> {
    let mut add = |name| parts.read(&format!("firmware/{name}")).map(|image| to.add(&image));
    Ok(Firmware {
        shim: add("shim")?,
        grub_pv: add("grub-pv")?,
        grub_pvh: add("grub-pvh")?,
        hvmloader: add("hvmloader")?,
        seabios: add("seabios")?,
        ovmf: add("ovmf")?,
    })
}

fn qemu(vm: &Service, parts: &Parts, to: &mut ArchiveWriter) -> Result<Qemu, Error> {
    let image = Image::of(vm, parts)?;
    if image.initrd.is_empty() {
        return Err(vm.image.span.error("this QemuVM has no ramdisk", "set `ramdisk`").into());
    }
    check_fit(vm, &image, 0)?;
    Ok(Qemu {
        context: flask_policy::context(&vm.name),
        version: vm.version.clone(),
        image_hash: image.hash(),
        kernel: to.add(&image.kernel),
        ramdisk: to.add(&image.initrd),
        command_line: image.command_line(vm),
    })
}

/// A VM with nothing but its class's rights.
fn plain(name: &str, class: Class, memory_mib: u32, image: &Image, to: &mut ArchiveWriter) -> Vm {
    Vm {
        name: name.into(),
        class,
        context: flask_policy::context(name),
        version: env!("CARGO_PKG_VERSION").into(),
        image_hash: image.hash(),
        memory_mib,
        kernel: to.add(&image.kernel),
        module: None,
        settings: Vec::new(),
        command_line: String::new(),
        policy: Policy::None,
        policy_ms: 0,
        vcpus: 1,
        host: false,
        max_guests: 0,
        max_guest_mib: 0,
        devices: false,
        delegates: Vec::new(),
    }
}

/// Catches what could never boot, while there is still a line to point at.
fn check_fit(service: &Service, image: &Image, settings_bytes: usize) -> Result<(), Error> {
    // Linux holds its initrd twice while it unpacks it.
    let copies = if image.linux { 2 } else { 1 };
    let needed =
        (image.kernel.len() + copies * (image.initrd.len() + settings_bytes)).div_ceil(1 << 20);
    if needed <= *service.memory_mib as usize {
        return Ok(());
    }
    let message = format!("the image alone takes {needed} MiB");
    Err(service.memory_mib.span.error(message, "give the VM more memory than that").into())
}

fn domains(host: &Host) -> impl Iterator<Item = (DomId, &Service)> {
    (1..).zip(&host.services)
}

/// The links that no seal and no Toolstack makes. The first VM of a class is the one that serves.
fn links(host: &Host) -> Vec<Link> {
    let all = |class| domains(host).filter(move |(_, vm)| vm.class == class).map(|(id, _)| id);
    let store = all(Class::XenstoreState).zip(all(Class::XenstoreLogic)).take(1);
    let mut links: Vec<Link> =
        store.map(|(client, service)| Link { client, service, service_grants: false }).collect();
    for service in
        [Class::Builder, Class::Console].into_iter().filter_map(|class| all(class).next())
    {
        links.extend(all(Class::Toolstack).map(|client| Link {
            client,
            service,
            service_grants: true,
        }));
    }
    for (service, vm) in domains(host) {
        links.extend(host.nic_vm(vm).map(|nic_vm| Link {
            client: service,
            service: host.domid(nic_vm),
            service_grants: true,
        }));
        let served = |other: &Service| vm.clients.iter().any(|name| **name == *other.name);
        let clients = domains(host).filter(|(_, other)| served(other));
        links.extend(clients.map(|(client, _)| Link { client, service, service_grants: false }));
    }
    links
}
