//! The initrds of Linux service VMs, and which drivers go into each.

use std::collections::BTreeSet;
use std::io::Write;

use cpio::NewcBuilder;
use xen_abi::Class;

use crate::file::read_text;
use crate::{Error, Parts};

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const FILE: u32 = 0o100_600;
const DEVICE: u32 = 0o020_600;

/// An uncompressed cpio archive, the same for the same content.
#[derive(Default)]
struct Archive(Vec<u8>);

impl Archive {
    fn add(&mut self, entry: NewcBuilder, content: &[u8]) {
        let mut writer = entry.write(&mut self.0, content.len() as u32);
        writer.write_all(content).and_then(|()| writer.finish()).expect("a Vec takes any bytes");
    }

    fn finish(self) -> Vec<u8> {
        cpio::newc::trailer(self.0).expect("a Vec takes any bytes")
    }
}

fn entry(name: &str, mode: u32) -> NewcBuilder {
    NewcBuilder::new(name).mode(mode)
}

/// `/init` and its drivers, and the names of those. With no `drivers` named, they are all that suit
/// the class.
pub fn program(
    parts: &Parts,
    class: Class,
    init: &[u8],
    drivers: &[&str],
) -> Result<(Vec<u8>, Vec<String>), Error> {
    let mut archive = Archive::default();
    archive.add(entry("init", PROGRAM), init);
    if class == Class::Toolstack {
        let name = vm_settings::GATE_PATH.trim_start_matches('/');
        archive.add(entry(name, FILE), &parts.read("bin/gate")?);
        let name = inspection::PROGRAM.trim_start_matches('/');
        archive.add(entry(name, FILE), &parts.read("bin/inspector")?);
    }
    archive.add(entry("dev", FOLDER), &[]);
    archive.add(entry("dev/console", DEVICE).rdev_major(5).rdev_minor(1), &[]);
    archive.add(entry("dev/null", DEVICE).rdev_major(1).rdev_minor(3), &[]);
    archive.add(entry("modules", FOLDER), &[]);
    let folder = parts.modules(drivers);
    let dependencies = read_text(&parts.path(&format!("{folder}/modules.dep"))?)?;
    let paths = modules(&dependencies, class, drivers)?;
    for path in &paths {
        let module = parts.read(&format!("{folder}/{path}"))?;
        archive.add(entry(&format!("modules/{}.ko", module_name(path)), FILE), &module);
    }
    let qemu = if class == Class::Qemu { parts.read("firmware/qemu.cpio.zst")? } else { vec![] };
    let names = paths.iter().map(|path| module_name(path).replace('-', "_")).collect();
    Ok(([archive.finish(), qemu].concat(), names))
}

/// An archive to append to [`program`]'s. It is apart so that an image's hash is the same on
/// every host.
pub fn settings(json: &str) -> String {
    let mut archive = Archive::default();
    archive.add(entry(vm_settings::PATH.trim_start_matches('/'), FILE), json.as_bytes());
    String::from_utf8(archive.finish()).expect("cpio's headers are ASCII")
}

fn module_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path).trim_end_matches(".ko")
}

fn suits(class: Class, path: &str) -> bool {
    let name = module_name(path);
    let folders: &[&str] = match class {
        Class::Toolstack => return name.starts_with("xen-"),
        Class::Qemu => return name.starts_with("xen-") || name == "macvtap",
        _ if ["macvtap", "macvlan", "tap"].contains(&name) => return false,
        Class::NetBack | Class::Nic => &["net"],
        Class::BlkBack => &["block", "nvme", "ata", "scsi"],
        _ => return false,
    };
    let folder = path.strip_prefix("kernel/drivers/").and_then(|rest| rest.split('/').next());
    name == "virtio_pci" || !name.starts_with("xen-") && folders.contains(&folder.unwrap_or(""))
}

/// The paths of the chosen modules and of those that they need.
fn modules<'a>(list: &'a str, class: Class, drivers: &[&str]) -> Result<BTreeSet<&'a str>, Error> {
    let lines = list.lines().filter_map(|line| line.split_once(':'));
    let is = |path, name: &str| module_name(path).replace('-', "_") == name.replace('-', "_");
    if let Some(name) = drivers.iter().find(|name| !lines.clone().any(|(path, _)| is(path, name))) {
        return Err(Error::NoDriver(name.to_string()));
    }
    let chosen = lines.clone().filter(|(path, _)| match drivers {
        [] => suits(class, path),
        named => named.iter().any(|name| is(path, name)),
    });
    let with_needs = |(path, needs): (&'a str, &'a str)| needs.split_whitespace().chain([path]);
    let mut paths: BTreeSet<_> = chosen.flat_map(with_needs).collect();
    // No controller's driver depends on the one for its disks.
    if paths.iter().any(|path| is(path, "scsi_mod")) {
        paths.extend(lines.filter(|(path, _)| is(path, "sd_mod")).flat_map(with_needs));
    }
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "kernel/drivers/net/xen-netfront.ko:\n\
        kernel/drivers/net/virtio_net.ko: kernel/net/core/failover.ko\n\
        kernel/drivers/net/ethernet/intel/e1000e/e1000e.ko:\n\
        kernel/drivers/nvme/host/nvme.ko:\n";

    fn names(class: Class, drivers: &[&str]) -> Vec<&'static str> {
        modules(LIST, class, drivers).unwrap().into_iter().map(module_name).collect()
    }

    #[test]
    fn a_vm_gets_only_the_drivers_of_its_class() {
        assert_eq!(names(Class::NetBack, &[]), ["e1000e", "virtio_net", "failover"]);
        assert_eq!(names(Class::BlkBack, &[]), ["nvme"]);
        assert_eq!(names(Class::Toolstack, &[]), ["xen-netfront"]);
    }

    #[test]
    fn a_scsi_controller_brings_the_driver_for_its_disks() {
        let list = "a/ahci.ko: a/scsi_mod.ko\na/scsi_mod.ko:\na/sd_mod.ko: a/scsi_mod.ko\n";
        assert!(modules(list, Class::BlkBack, &["ahci"]).unwrap().contains("a/sd_mod.ko"));
    }

    #[test]
    fn named_drivers_take_their_place() {
        assert_eq!(names(Class::NetBack, &["virtio-net"]), ["virtio_net", "failover"]);
        assert!(matches!(modules(LIST, Class::NetBack, &["igb"]), Err(Error::NoDriver(_))));
    }
}
