//! Writes a host with probes in it, and reads what they log.

use std::path::PathBuf;

use system_harness::{Host, repository};

use crate::operations;

/// A host's folder, on top of one of the ready ones.
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn new(base: &str, settings: &str) -> Self {
        let folder = Self(Host::fresh_home());
        let base = repository("configs/hosts").join(base);
        folder.write("host.cfg", &format!("base = {base:?}\n{settings}\n"));
        folder.write("operations", &operations::list());
        folder
    }

    pub fn write(&self, file: &str, text: &str) {
        std::fs::write(self.0.join(file), text).unwrap();
    }

    /// Adds a probe, or puts one in the place of the base's VM of that name.
    pub fn probe(&self, name: &str, class: &str, block: &str, script: &str) {
        let config = format!(
            "name = '{name}'\nclass = '{class}'\nimage = 'privilege-probe'\nmemory = 4\n\
             ramdisk = './operations'\nextra = '{script}'\nserviceVM {{ {block} }}\n"
        );
        self.write(&format!("{name}.cfg"), &config);
    }

    fn names(&self) -> Vec<String> {
        let host = xoar_config::Host::read(&self.0).unwrap_or_else(|error| panic!("{error}")).value;
        host.services.into_iter().map(|vm| vm.name.value).collect()
    }

    /// Puts domain ids in place of each `{NAME}` in the scripts. `{first-guest}` is the id that
    /// follows the service VMs', which PCIBack has left free.
    pub fn resolve(&self) -> u64 {
        let names = self.names();
        let later = ["first-guest", "second-guest", "third-guest"];
        let ids = || names.iter().map(String::as_str).chain(later).zip(1_u64..);
        for file in names.iter().map(String::as_str).chain(["qemu"]) {
            let file = format!("{file}.cfg");
            if let Ok(text) = std::fs::read_to_string(self.0.join(&file)) {
                let fill = |text: String, (name, id): (&str, u64)| {
                    text.replace(&format!("{{{name}}}"), &id.to_string())
                };
                self.write(&file, &ids().fold(text, fill));
            }
        }
        names.len() as u64 + 1
    }
}

/// Waits for a probe to finish, and returns its lines.
pub fn log(host: &Host, name: &str) -> String {
    let prefix = format!("({name}) ");
    host.wait_for_serial(&format!("{prefix}probe done"));
    let serial = host.serial();
    let lines = serial.lines().filter_map(|line| Some(line.split_once(&prefix)?.1));
    lines.map(|line| format!("{line}\n")).collect()
}
