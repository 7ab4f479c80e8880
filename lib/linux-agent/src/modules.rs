//! Loads the kernel modules below `/modules`, which come from the initrd and are trusted.
//!
//! A driver VM loads only the drivers that match its devices; any other VM loads all.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::endian::LittleEndian;

const FOLDER: &str = "/modules";

struct Module {
    image: Vec<u8>,
    aliases: Vec<String>,
    dependencies: Vec<String>,
}

/// The modules that are not loaded yet, by name.
#[derive(Default)]
struct Modules(BTreeMap<String, Module>);

pub fn load() -> Result<()> {
    if !Path::new(FOLDER).exists() {
        return Ok(());
    }
    let mut modules = Modules::default();
    modules.read(Path::new(FOLDER))?;
    // The files take memory for as long as they exist.
    fs::remove_dir_all(FOLDER)?;

    let has_devices = !aliases_on("pci").is_empty();
    loop {
        // A driver can reveal another device: virtio_pci does so for virtio_net.
        let devices = [aliases_on("pci"), aliases_on("virtio")].concat();
        let wanted = modules.0.iter().find(|(_, module)| !has_devices || module.drives(&devices));
        let Some((name, _)) = wanted else { return Ok(()) };
        modules.insert(&name.clone())?;
    }
}

impl Modules {
    fn read(&mut self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                self.read(&path)?;
            } else if let Some(name) =
                path.file_name().and_then(|n| n.to_str()?.strip_suffix(".ko"))
            {
                let module = Module::parse(fs::read(&path)?)
                    .with_context(|| format!("{} is no kernel module", path.display()))?;
                self.0.insert(name.replace('-', "_"), module);
            }
        }
        Ok(())
    }

    fn insert(&mut self, name: &str) -> Result<()> {
        let Some(module) = self.0.remove(name) else { return Ok(()) };
        for dependency in &module.dependencies {
            self.insert(dependency)?;
        }
        rustix::system::init_module(&module.image, c"")
            .with_context(|| format!("cannot load the module {name}"))?;
        // A controller finds its disks later, when the other modules are gone.
        if name == "scsi_mod" { self.insert("sd_mod") } else { Ok(()) }
    }
}

impl Module {
    fn parse(image: Vec<u8>) -> Option<Self> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(&image).ok()?;
        let (info, _) = file.section_data(&file.section_header_by_name(".modinfo").ok()??).ok()?;
        let info = String::from_utf8_lossy(info);
        let values = |key| info.split('\0').filter_map(move |entry| entry.strip_prefix(key));
        let aliases = values("alias=").map(str::to_owned).collect();
        let dependencies = values("depends=")
            .flat_map(|names| names.split(','))
            .map(|name| name.replace('-', "_"))
            .collect();
        Some(Self { image, aliases, dependencies })
    }

    fn drives(&self, devices: &[String]) -> bool {
        self.aliases.iter().any(|alias| devices.iter().any(|device| matches(alias, device)))
    }
}

fn aliases_on(bus: &str) -> Vec<String> {
    let devices = fs::read_dir(format!("/sys/bus/{bus}/devices")).into_iter().flatten().flatten();
    devices
        .filter_map(|device| fs::read_to_string(device.path().join("modalias")).ok())
        .map(|alias| alias.trim_end().to_owned())
        .collect()
}

/// `*` is the only wildcard in the aliases of PCI and virtio drivers.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    let Some(rest) = text.strip_prefix(head) else { return false };
    (0..=rest.len()).any(|skipped| rest.get(skipped..).is_some_and(|rest| matches(tail, rest)))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_driver_matches_by_ids_or_by_class() {
        let nvme = "pci:v00001B36d00000010sv00001AF4sd00001100bc01sc08i02";
        assert!(matches("pci:v*d*sv*sd*bc01sc08i02*", nvme));
        assert!(matches("pci:v00001B36d00000010sv*sd*bc*sc*i*", nvme));
        // Only the subsystem's vendor is virtio's.
        assert!(!matches("pci:v00001AF4d*sv*sd*bc*sc*i*", nvme));
    }
}
